/* The primitives of scalar.c in NEON, which every AArch64 CPU has. */
#include "call.h"

#ifdef HAS_NEON_PATH
#include <arm_neon.h>

typedef int32x4_t vec;
enum { LANES = 4, BYTE_LANES = 16 };

INLINE float32x4_t floats(vec x) { return vreinterpretq_f32_s32(x); }
INLINE vec bits(float32x4_t x) { return vreinterpretq_s32_f32(x); }
INLINE vec splat_f32(float x) { return bits(vdupq_n_f32(x)); }
INLINE vec splat(int32_t x) { return vdupq_n_s32(x); }
INLINE vec swap_lanes(vec x, int distance) { return distance == 2 ? vextq_s32(x, x, 2) : vrev64q_s32(x); }

INLINE int8x8_t load_four_bytes(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return vreinterpret_s8_s32(vdup_n_s32(word));
}

INLINE vec load(const void *from) { return vreinterpretq_s32_u8(vld1q_u8(from)); }
INLINE vec load_i8(const void *from) { return vmovl_s16(vget_low_s16(vmovl_s8(load_four_bytes(from)))); }
INLINE vec load_u8(const void *from) { return vandq_s32(load_i8(from), splat(0xFF)); }
INLINE vec load_i16(const void *from) { return vmovl_s16(vreinterpret_s16_u8(vld1_u8(from))); }
INLINE vec load_f16(const void *from) { return bits(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)))); }
INLINE void store(void *to, vec x) { vst1q_u8(to, vreinterpretq_u8_s32(x)); }
INLINE void store_past_cache(void *to, vec x) { store(to, x); }
INLINE void finish_stores(void) {}
INLINE void store_16(void *to, vec x) { vst1_u8(to, vreinterpret_u8_s16(vmovn_s32(x))); }
INLINE void store_f16(void *to, vec x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(floats(x)))); }

INLINE void store_8(void *to, vec x) {
    uint8x8_t low_bytes = vqtbl1_u8(vreinterpretq_u8_s32(x), vcreate_u8(0x0C080400));
    int32_t word = vget_lane_s32(vreinterpret_s32_u8(low_bytes), 0);
    memcpy(to, &word, sizeof word);
}

INLINE void store_8_of_four(void *to, const vec *x) {
    int16x8_t first = vmovn_high_s32(vmovn_s32(x[0]), x[1]), second = vmovn_high_s32(vmovn_s32(x[2]), x[3]);
    vst1q_s8(to, vmovn_high_s16(vmovn_s16(first), second));
}

INLINE void store_16_of_two(void *to, const vec *x) {
    vst1q_u8(to, vreinterpretq_u8_s16(vmovn_high_s32(vmovn_s32(x[0]), x[1])));
}

INLINE vec bit_and(vec a, vec b) { return vandq_s32(a, b); }
INLINE vec bit_or(vec a, vec b) { return vorrq_s32(a, b); }
INLINE vec bit_clear(vec x, vec mask) { return vbicq_s32(x, mask); }

/* GCC treats the signed intrinsics as C arithmetic, which must not overflow, so these use the unsigned ones. */
INLINE uint32x4_t words(vec x) { return vreinterpretq_u32_s32(x); }
INLINE vec add_i32(vec a, vec b) { return vreinterpretq_s32_u32(vaddq_u32(words(a), words(b))); }
INLINE vec sub_i32(vec a, vec b) { return vreinterpretq_s32_u32(vsubq_u32(words(a), words(b))); }
INLINE vec mul_i32(vec a, vec b) { return vreinterpretq_s32_u32(vmulq_u32(words(a), words(b))); }
INLINE vec pair_products(vec a, vec b) {
    int16x8_t left = vreinterpretq_s16_s32(a), right = vreinterpretq_s16_s32(b);
    return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}
INLINE vec min_i32(vec a, vec b) { return vminq_s32(a, b); }
INLINE vec max_i32(vec a, vec b) { return vmaxq_s32(a, b); }
INLINE vec greater_i32(vec a, vec b) { return vreinterpretq_s32_u32(vcgtq_s32(a, b)); }
INLINE vec equal_i32(vec a, vec b) { return vreinterpretq_s32_u32(vceqq_s32(a, b)); }
INLINE vec shift_left(vec x, vec count) { return vshlq_s32(x, count); }
INLINE vec shift_floor(vec x, vec count) { return vshlq_s32(x, vnegq_s32(count)); }
INLINE vec shift_ties_up(vec x, vec count) { return vrshlq_s32(x, vnegq_s32(count)); }
INLINE vec high_multiply_floor(vec a, vec b) { return vqdmulhq_s32(a, b); }
INLINE vec high_multiply_ties_up(vec a, vec b) { return vqrdmulhq_s32(a, b); }

INLINE vec add_f32(vec a, vec b) { return bits(vaddq_f32(floats(a), floats(b))); }
INLINE vec sub_f32(vec a, vec b) { return bits(vsubq_f32(floats(a), floats(b))); }
INLINE vec mul_f32(vec a, vec b) { return bits(vmulq_f32(floats(a), floats(b))); }
INLINE vec div_f32(vec a, vec b) { return bits(vdivq_f32(floats(a), floats(b))); }
INLINE vec sqrt_f32(vec x) { return bits(vsqrtq_f32(floats(x))); }
/* NEON's own minimum and maximum treat NaN differently. */
INLINE vec min_f32(vec a, vec b) { return vbslq_s32(vcltq_f32(floats(a), floats(b)), a, b); }
INLINE vec max_f32(vec a, vec b) { return vbslq_s32(vcgtq_f32(floats(a), floats(b)), a, b); }
INLINE vec is_nan(vec x) { return vreinterpretq_s32_u32(vmvnq_u32(vceqq_f32(floats(x), floats(x)))); }

INLINE vec to_f32(vec x) { return bits(vcvtq_f32_s32(x)); }
INLINE vec truncate_to_i32(vec x) { return vcvtq_s32_f32(floats(x)); }
INLINE vec round_even_to_i32(vec x) { return vcvtnq_s32_f32(floats(x)); }

typedef struct {
    float64x2_t first, second;
} real_vec;

INLINE real_vec load_f64(const double *from) { return (real_vec){vld1q_f64(from), vld1q_f64(from + 2)}; }
INLINE real_vec longs_to_f64(int64x2_t a, int64x2_t b) { return (real_vec){vcvtq_f64_s64(a), vcvtq_f64_s64(b)}; }

INLINE real_vec load_i32_as_f64(const void *from) {
    vec x = load(from);
    return longs_to_f64(vmovl_s32(vget_low_s32(x)), vmovl_high_s32(x));
}

INLINE real_vec load_i64_as_f64(const void *from) {
    vec first = load(from), second = load((const char *)from + sizeof(vec));
    return longs_to_f64(vreinterpretq_s64_s32(first), vreinterpretq_s64_s32(second));
}

INLINE real_vec add_f64(real_vec a, real_vec b) {
    return (real_vec){vaddq_f64(a.first, b.first), vaddq_f64(a.second, b.second)};
}

INLINE real_vec mul_f64(real_vec a, real_vec b) {
    return (real_vec){vmulq_f64(a.first, b.first), vmulq_f64(a.second, b.second)};
}

INLINE vec truncate_f64(real_vec x) {
    return min_i32(vqmovn_high_s64(vqmovn_s64(vcvtq_s64_f64(x.first)), vcvtq_s64_f64(x.second)), splat(1 << 30));
}

INLINE vec round_f64(real_vec x) { return truncate_f64((real_vec){vrndiq_f64(x.first), vrndiq_f64(x.second)}); }

INLINE float32x2_t rsqrt_half(float32x2_t x) {
    return vcvt_f32_f64(vdivq_f64(vdupq_n_f64(1), vsqrtq_f64(vcvt_f64_f32(x))));
}

INLINE vec rsqrt_in_f64(vec x) {
    return bits(vcombine_f32(rsqrt_half(vget_low_f32(floats(x))), rsqrt_half(vget_high_f32(floats(x)))));
}

/* A table instruction looks up 64 entries, and leaves the lanes with a larger index alone. */
INLINE void look_up_bytes(const uint8_t *from, uint8_t *to, const uint8_t *table) {
    uint8x16_t index = vld1q_u8(from), found = vdupq_n_u8(0);
    for (int start = 0; start < 256; start += 64) {
        found = vqtbx4q_u8(found, vld1q_u8_x4(table + start), index);
        index = vsubq_u8(index, vdupq_n_u8(64));
    }
    vst1q_u8(to, found);
}

#define PATH_KERNELS neon_kernels
#include "kernels.h"
#endif
