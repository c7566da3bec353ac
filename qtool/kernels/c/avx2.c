/* The primitives of scalar.c in AVX2. Only this file's functions use it, so the module loads on any x86-64 CPU. */
#include "call.h"

#ifdef HAS_X86_PATHS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

typedef __m256i vec;
enum { LANES = 8, BYTE_LANES = 32 };

INLINE __m256 floats(vec x) { return _mm256_castsi256_ps(x); }
INLINE vec bits(__m256 x) { return _mm256_castps_si256(x); }
INLINE vec splat_f32(float x) { return bits(_mm256_set1_ps(x)); }
INLINE vec splat(int32_t x) { return _mm256_set1_epi32(x); }
INLINE vec swap_lanes(vec x, int distance) {
    return distance == 4 ? _mm256_permute2x128_si256(x, x, 1)
         : distance == 2 ? _mm256_shuffle_epi32(x, _MM_SHUFFLE(1, 0, 3, 2))
                         : _mm256_shuffle_epi32(x, _MM_SHUFFLE(2, 3, 0, 1));
}

INLINE vec load(const void *from) { return _mm256_loadu_si256(from); }
INLINE vec load_i8(const void *from) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE vec load_u8(const void *from) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vec load_i16(const void *from) { return _mm256_cvtepi16_epi32(_mm_loadu_si128(from)); }
INLINE vec load_f16(const void *from) { return bits(_mm256_cvtph_ps(_mm_loadu_si128(from))); }
INLINE void store(void *to, vec x) { _mm256_storeu_si256(to, x); }
INLINE void store_past_cache(void *to, vec x) { _mm256_stream_si256(to, x); }
INLINE void finish_stores(void) { _mm_sfence(); }
INLINE void store_f16(void *to, vec x) { _mm_storeu_si128(to, _mm256_cvtps_ph(floats(x), _MM_FROUND_TO_NEAREST_INT)); }

INLINE void store_8(void *to, vec x) {
    x = _mm256_shuffle_epi8(x, splat(0x0C080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}

INLINE void store_8_of_four(void *to, const vec *x) {
    vec low[4];
    for (int v = 0; v < 4; v++) low[v] = _mm256_and_si256(x[v], splat(0xFF));
    vec bytes = _mm256_packus_epi16(_mm256_packus_epi32(low[0], low[1]), _mm256_packus_epi32(low[2], low[3]));
    store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE void store_16(void *to, vec x) {
    x = _mm256_shuffle_epi8(x, _mm256_set1_epi64x(0x0D0C090805040100));
    _mm_storeu_si128(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(x, _MM_SHUFFLE(0, 0, 2, 0))));
}

INLINE void store_16_of_two(void *to, const vec *x) {
    store(to, _mm256_permute4x64_epi64(_mm256_packs_epi32(x[0], x[1]), _MM_SHUFFLE(3, 1, 2, 0)));
}

INLINE vec bit_and(vec a, vec b) { return _mm256_and_si256(a, b); }
INLINE vec bit_or(vec a, vec b) { return _mm256_or_si256(a, b); }
INLINE vec bit_clear(vec x, vec mask) { return _mm256_andnot_si256(mask, x); }

INLINE vec add_i32(vec a, vec b) { return _mm256_add_epi32(a, b); }
INLINE vec sub_i32(vec a, vec b) { return _mm256_sub_epi32(a, b); }
INLINE vec mul_i32(vec a, vec b) { return _mm256_mullo_epi32(a, b); }
INLINE vec pair_products(vec a, vec b) { return _mm256_madd_epi16(a, b); }
INLINE vec min_i32(vec a, vec b) { return _mm256_min_epi32(a, b); }
INLINE vec max_i32(vec a, vec b) { return _mm256_max_epi32(a, b); }
INLINE vec greater_i32(vec a, vec b) { return _mm256_cmpgt_epi32(a, b); }
INLINE vec equal_i32(vec a, vec b) { return _mm256_cmpeq_epi32(a, b); }
INLINE vec shift_left(vec x, vec count) { return _mm256_sllv_epi32(x, count); }
INLINE vec shift_floor(vec x, vec count) { return _mm256_srav_epi32(x, count); }

/* Adds the last bit shifted out. A logical shift by -1 gives zero, as a count of 0 needs. */
INLINE vec shift_ties_up(vec x, vec count) {
    return add_i32(shift_floor(x, count), bit_and(_mm256_srlv_epi32(x, sub_i32(count, splat(1))), splat(1)));
}

/* Bits 31 to 62 of a * b + addend. AVX2 multiplies only the even lanes to 64 bits, so the odd ones move down. */
INLINE vec high_multiply(vec a, vec b, int64_t addend) {
    vec even = _mm256_mul_epi32(a, b), odd = _mm256_mul_epi32(swap_lanes(a, 1), swap_lanes(b, 1));
    even = _mm256_add_epi64(even, _mm256_set1_epi64x(addend));
    odd = _mm256_add_epi64(odd, _mm256_set1_epi64x(addend));
    return _mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xAA);
}

INLINE vec high_multiply_floor(vec a, vec b) { return high_multiply(a, b, 0); }
INLINE vec high_multiply_ties_up(vec a, vec b) { return high_multiply(a, b, 1 << 30); }

INLINE vec add_f32(vec a, vec b) { return bits(_mm256_add_ps(floats(a), floats(b))); }
INLINE vec sub_f32(vec a, vec b) { return bits(_mm256_sub_ps(floats(a), floats(b))); }
INLINE vec mul_f32(vec a, vec b) { return bits(_mm256_mul_ps(floats(a), floats(b))); }
INLINE vec div_f32(vec a, vec b) { return bits(_mm256_div_ps(floats(a), floats(b))); }
INLINE vec sqrt_f32(vec x) { return bits(_mm256_sqrt_ps(floats(x))); }
INLINE vec min_f32(vec a, vec b) { return bits(_mm256_min_ps(floats(a), floats(b))); }
INLINE vec max_f32(vec a, vec b) { return bits(_mm256_max_ps(floats(a), floats(b))); }
INLINE vec is_nan(vec x) { return bits(_mm256_cmp_ps(floats(x), floats(x), _CMP_UNORD_Q)); }

INLINE vec to_f32(vec x) { return bits(_mm256_cvtepi32_ps(x)); }
INLINE vec truncate_to_i32(vec x) { return _mm256_cvttps_epi32(floats(x)); }
INLINE vec round_even_to_i32(vec x) { return _mm256_cvtps_epi32(floats(x)); }

typedef struct {
    __m256d first, second;
} real_vec;

INLINE real_vec load_f64(const double *from) { return (real_vec){_mm256_loadu_pd(from), _mm256_loadu_pd(from + 4)}; }

INLINE real_vec load_i32_as_f64(const void *from) {
    const __m128i *halves = from;
    return (real_vec){_mm256_cvtepi32_pd(_mm_loadu_si128(halves)), _mm256_cvtepi32_pd(_mm_loadu_si128(halves + 1))};
}

/* AVX2 can neither limit nor convert int64. But limiting the high word is enough, and adding an integer below 2^51 to
 * the bits of 1.5 * 2^52 adds its value. */
INLINE __m256d longs_to_f64(vec x) {
    x = max_i32(x, _mm256_set1_epi64x(-((int64_t)3 << 49) + 0x80000000));
    x = min_i32(x, _mm256_set1_epi64x(((int64_t)3 << 49) + 0x7FFFFFFF));
    __m256d anchor = _mm256_set1_pd(0x1.8p52);
    return _mm256_sub_pd(_mm256_castsi256_pd(_mm256_add_epi64(x, _mm256_castpd_si256(anchor))), anchor);
}

INLINE real_vec load_i64_as_f64(const void *from) {
    return (real_vec){longs_to_f64(load(from)), longs_to_f64(load((const char *)from + sizeof(vec)))};
}

INLINE real_vec add_f64(real_vec a, real_vec b) {
    return (real_vec){_mm256_add_pd(a.first, b.first), _mm256_add_pd(a.second, b.second)};
}

INLINE real_vec mul_f64(real_vec a, real_vec b) {
    return (real_vec){_mm256_mul_pd(a.first, b.first), _mm256_mul_pd(a.second, b.second)};
}

/* A conversion that overflows gives INT32_MIN, so only the top needs a limit. */
INLINE __m256d below_top(__m256d x) { return _mm256_min_pd(x, _mm256_set1_pd(0x1p30)); }

INLINE vec truncate_f64(real_vec x) {
    return _mm256_setr_m128i(_mm256_cvttpd_epi32(below_top(x.first)), _mm256_cvttpd_epi32(below_top(x.second)));
}

INLINE vec round_f64(real_vec x) {
    return _mm256_setr_m128i(_mm256_cvtpd_epi32(below_top(x.first)), _mm256_cvtpd_epi32(below_top(x.second)));
}

INLINE __m128 rsqrt_half(__m128 x) {
    return _mm256_cvtpd_ps(_mm256_div_pd(_mm256_set1_pd(1), _mm256_sqrt_pd(_mm256_cvtps_pd(x))));
}

INLINE vec rsqrt_in_f64(vec x) {
    __m128 low = _mm256_castps256_ps128(floats(x)), high = _mm256_extractf128_ps(floats(x), 1);
    return bits(_mm256_setr_m128(rsqrt_half(low), rsqrt_half(high)));
}

/* A byte shuffle looks up 16 entries, and gives zero for an index with its top bit set. */
INLINE void look_up_bytes(const uint8_t *from, uint8_t *to, const uint8_t *table) {
    vec index = load(from), found = _mm256_setzero_si256();
    for (int start = 0; start < 256; start += 16) {
        vec entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + start)));
        found = bit_or(found, _mm256_shuffle_epi8(entries, _mm256_adds_epu8(index, _mm256_set1_epi8(0x70))));
        index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    store(to, found);
}

#define PATH_KERNELS avx2_kernels
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
