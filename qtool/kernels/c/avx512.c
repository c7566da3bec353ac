/* The primitives of scalar.c in AVX-512, as every Xeon since Skylake has it. Only this file's functions use it. */
#include "call.h"

#ifdef HAS_X86_PATHS
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq")
#endif

typedef __m512i vec;
enum { LANES = 16, BYTE_LANES = 64 };

INLINE __m512 floats(vec x) { return _mm512_castsi512_ps(x); }
INLINE vec bits(__m512 x) { return _mm512_castps_si512(x); }
INLINE vec splat_f32(float x) { return bits(_mm512_set1_ps(x)); }
INLINE vec splat(int32_t x) { return _mm512_set1_epi32(x); }
INLINE vec joined(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }
INLINE vec swap_lanes(vec x, int distance) {
    return distance == 8 ? _mm512_shuffle_i32x4(x, x, _MM_SHUFFLE(1, 0, 3, 2))
         : distance == 4 ? _mm512_shuffle_i32x4(x, x, _MM_SHUFFLE(2, 3, 0, 1))
         : distance == 2 ? _mm512_shuffle_epi32(x, _MM_PERM_BADC)
                         : _mm512_shuffle_epi32(x, _MM_PERM_CDAB);
}

INLINE vec load(const void *from) { return _mm512_loadu_si512(from); }
INLINE vec load_i8(const void *from) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vec load_u8(const void *from) { return _mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vec load_i16(const void *from) { return _mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }
INLINE vec load_f16(const void *from) { return bits(_mm512_cvtph_ps(_mm256_loadu_si256(from))); }
INLINE void store(void *to, vec x) { _mm512_storeu_si512(to, x); }
INLINE void store_past_cache(void *to, vec x) { _mm512_stream_si512(to, x); }
INLINE void finish_stores(void) { _mm_sfence(); }
INLINE void store_f16(void *to, vec x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(floats(x), _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_8(void *to, vec x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8(x)); }
INLINE void store_16(void *to, vec x) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16(x)); }

/* Packing takes fewer shuffles than narrowing each vector, and works within each quarter of the register. */
INLINE void store_8_of_four(void *to, const vec *x) {
    vec low[4], order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (int v = 0; v < 4; v++) low[v] = _mm512_and_si512(x[v], splat(0xFF));
    vec bytes = _mm512_packus_epi16(_mm512_packus_epi32(low[0], low[1]), _mm512_packus_epi32(low[2], low[3]));
    store(to, _mm512_permutexvar_epi32(order, bytes));
}

INLINE void store_16_of_two(void *to, const vec *x) {
    store(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(x[0], x[1])));
}

INLINE vec bit_and(vec a, vec b) { return _mm512_and_si512(a, b); }
INLINE vec bit_or(vec a, vec b) { return _mm512_or_si512(a, b); }
INLINE vec bit_clear(vec x, vec mask) { return _mm512_andnot_si512(mask, x); }

INLINE vec add_i32(vec a, vec b) { return _mm512_add_epi32(a, b); }
INLINE vec sub_i32(vec a, vec b) { return _mm512_sub_epi32(a, b); }
INLINE vec mul_i32(vec a, vec b) { return _mm512_mullo_epi32(a, b); }
INLINE vec pair_products(vec a, vec b) { return _mm512_madd_epi16(a, b); }
INLINE vec min_i32(vec a, vec b) { return _mm512_min_epi32(a, b); }
INLINE vec max_i32(vec a, vec b) { return _mm512_max_epi32(a, b); }
INLINE vec greater_i32(vec a, vec b) { return _mm512_movm_epi32(_mm512_cmpgt_epi32_mask(a, b)); }
INLINE vec equal_i32(vec a, vec b) { return _mm512_movm_epi32(_mm512_cmpeq_epi32_mask(a, b)); }
INLINE vec shift_left(vec x, vec count) { return _mm512_sllv_epi32(x, count); }
INLINE vec shift_floor(vec x, vec count) { return _mm512_srav_epi32(x, count); }

/* This and the next work as in avx2.c. */
INLINE vec shift_ties_up(vec x, vec count) {
    return add_i32(shift_floor(x, count), bit_and(_mm512_srlv_epi32(x, sub_i32(count, splat(1))), splat(1)));
}

INLINE vec high_multiply(vec a, vec b, int64_t addend) {
    vec even = _mm512_add_epi64(_mm512_mul_epi32(a, b), _mm512_set1_epi64(addend));
    vec odd = _mm512_add_epi64(_mm512_mul_epi32(swap_lanes(a, 1), swap_lanes(b, 1)), _mm512_set1_epi64(addend));
    return _mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 31), _mm512_add_epi64(odd, odd));
}

INLINE vec high_multiply_floor(vec a, vec b) { return high_multiply(a, b, 0); }
INLINE vec high_multiply_ties_up(vec a, vec b) { return high_multiply(a, b, 1 << 30); }

INLINE vec add_f32(vec a, vec b) { return bits(_mm512_add_ps(floats(a), floats(b))); }
INLINE vec sub_f32(vec a, vec b) { return bits(_mm512_sub_ps(floats(a), floats(b))); }
INLINE vec mul_f32(vec a, vec b) { return bits(_mm512_mul_ps(floats(a), floats(b))); }
INLINE vec div_f32(vec a, vec b) { return bits(_mm512_div_ps(floats(a), floats(b))); }
INLINE vec sqrt_f32(vec x) { return bits(_mm512_sqrt_ps(floats(x))); }
INLINE vec min_f32(vec a, vec b) { return bits(_mm512_min_ps(floats(a), floats(b))); }
INLINE vec max_f32(vec a, vec b) { return bits(_mm512_max_ps(floats(a), floats(b))); }
INLINE vec is_nan(vec x) { return _mm512_movm_epi32(_mm512_cmp_ps_mask(floats(x), floats(x), _CMP_UNORD_Q)); }

INLINE vec to_f32(vec x) { return bits(_mm512_cvtepi32_ps(x)); }
INLINE vec truncate_to_i32(vec x) { return _mm512_cvttps_epi32(floats(x)); }
INLINE vec round_even_to_i32(vec x) { return _mm512_cvtps_epi32(floats(x)); }

typedef struct {
    __m512d first, second;
} real_vec;

INLINE real_vec load_f64(const double *from) { return (real_vec){_mm512_loadu_pd(from), _mm512_loadu_pd(from + 8)}; }

INLINE real_vec load_i32_as_f64(const void *from) {
    const __m256i *halves = from;
    return (real_vec){_mm512_cvtepi32_pd(_mm256_loadu_si256(halves)), _mm512_cvtepi32_pd(_mm256_loadu_si256(halves + 1))};
}

/* Beyond this limit every output saturates, and below it the conversion is exact. */
INLINE __m512d longs_to_f64(vec x) {
    vec limit = _mm512_set1_epi64((int64_t)3 << 49);
    return _mm512_cvtepi64_pd(_mm512_max_epi64(_mm512_min_epi64(x, limit), _mm512_sub_epi64(splat(0), limit)));
}

INLINE real_vec load_i64_as_f64(const void *from) {
    return (real_vec){longs_to_f64(load(from)), longs_to_f64(load((const char *)from + sizeof(vec)))};
}

INLINE real_vec add_f64(real_vec a, real_vec b) {
    return (real_vec){_mm512_add_pd(a.first, b.first), _mm512_add_pd(a.second, b.second)};
}

INLINE real_vec mul_f64(real_vec a, real_vec b) {
    return (real_vec){_mm512_mul_pd(a.first, b.first), _mm512_mul_pd(a.second, b.second)};
}

/* A conversion that overflows gives INT32_MIN, so only the top needs a limit. */
INLINE __m512d below_top(__m512d x) { return _mm512_min_pd(x, _mm512_set1_pd(0x1p30)); }

INLINE vec truncate_f64(real_vec x) {
    return joined(_mm512_cvttpd_epi32(below_top(x.first)), _mm512_cvttpd_epi32(below_top(x.second)));
}

INLINE vec round_f64(real_vec x) {
    return joined(_mm512_cvtpd_epi32(below_top(x.first)), _mm512_cvtpd_epi32(below_top(x.second)));
}

INLINE __m256i rsqrt_half(__m256i x) {
    __m512d root = _mm512_sqrt_pd(_mm512_cvtps_pd(_mm256_castsi256_ps(x)));
    return _mm256_castps_si256(_mm512_cvtpd_ps(_mm512_div_pd(_mm512_set1_pd(1), root)));
}

INLINE vec rsqrt_in_f64(vec x) {
    return joined(rsqrt_half(_mm512_castsi512_si256(x)), rsqrt_half(_mm512_extracti64x4_epi64(x, 1)));
}

/* A byte shuffle looks up 16 entries by an index's low four bits. A mask picks the lanes whose high bits match. */
INLINE void look_up_bytes(const uint8_t *from, uint8_t *to, const uint8_t *table) {
    vec index = load(from), low = bit_and(index, splat(0x0F0F0F0F)), high = bit_clear(index, low), found = index;
    for (int start = 0; start < 256; start += 16) {
        vec entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(table + start)));
        found = _mm512_mask_shuffle_epi8(found, _mm512_cmpeq_epi8_mask(high, _mm512_set1_epi8((char)start)), entries, low);
    }
    store(to, found);
}

#define PATH_KERNELS avx512_kernels
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
