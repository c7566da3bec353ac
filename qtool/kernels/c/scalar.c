/* The plain C path, with vectors of one lane. It defines what each primitive means on every path.
 *
 * A `vec` holds 32-bit lanes, which each primitive reads as its name says. A comparison gives all ones or zero.
 */
#include "call.h"

typedef int32_t vec;
enum { LANES = 1, BYTE_LANES = 1 };

INLINE float as_float(vec bits) { float x; memcpy(&x, &bits, sizeof x); return x; }
INLINE vec splat_f32(float x) { vec bits; memcpy(&bits, &x, sizeof x); return bits; }
INLINE vec splat(int32_t x) { return x; }
/* Lane i takes the value of lane i ^ distance. */
INLINE vec swap_lanes(vec x, int distance) { return x; }

INLINE vec load(const void *from) { vec x; memcpy(&x, from, sizeof x); return x; }
INLINE vec load_i8(const void *from) { return *(const int8_t *)from; }
INLINE vec load_u8(const void *from) { return *(const uint8_t *)from; }
INLINE vec load_i16(const void *from) { int16_t x; memcpy(&x, from, sizeof x); return x; }
INLINE void store(void *to, vec x) { memcpy(to, &x, sizeof x); }
/* To an address aligned as a `vec`. Other threads may see it only after `finish_stores`. */
INLINE void store_past_cache(void *to, vec x) { store(to, x); }
INLINE void finish_stores(void) {}
/* The narrow stores keep each lane's low bits. */
INLINE void store_8(void *to, vec x) { *(uint8_t *)to = (uint8_t)x; }
INLINE void store_8_of_four(void *to, const vec *x) { for (int v = 0; v < 4; v++) store_8((char *)to + v, x[v]); }
INLINE void store_16(void *to, vec x) { uint16_t low = (uint16_t)x; memcpy(to, &low, sizeof low); }
/* The lanes must fit int16. */
INLINE void store_16_of_two(void *to, const vec *x) { store_16(to, x[0]), store_16((char *)to + 2, x[1]); }

INLINE vec load_f16(const void *from) {
    vec half = load_i16(from), size = half & 0x7FFF;
    vec wide = size >= 0x7C00 ? size << 13 | 0x7F800000
             : size >= 0x0400 ? (size << 13) + ((127 - 15) << 23)
                              : splat_f32((float)size * 0x1p-24f);
    return wide | (half & INT32_MIN);
}

/* To nearest even. A NaN keeps its leading bits and turns quiet. */
INLINE void store_f16(void *to, vec x) {
    vec size = x & INT32_MAX, half;
    if (size > 0x7F800000) half = 0x7E00 | (size >> 13 & 0x3FF);
    else if (as_float(size) >= 65520.0f) half = 0x7C00;
    else if (as_float(size) < 0x1p-14f) half = splat_f32(as_float(size) + 0.5f) - splat_f32(0.5f); /* In 2^-24. */
    else half = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    store_16(to, half | (x >> 16 & 0x8000));
}

INLINE vec bit_and(vec a, vec b) { return a & b; }
INLINE vec bit_or(vec a, vec b) { return a | b; }
INLINE vec bit_clear(vec x, vec mask) { return x & ~mask; }

/* Integer arithmetic wraps. Shift counts are 0 to 31. */
INLINE vec add_i32(vec a, vec b) { return (vec)((uint32_t)a + (uint32_t)b); }
INLINE vec sub_i32(vec a, vec b) { return (vec)((uint32_t)a - (uint32_t)b); }
INLINE vec mul_i32(vec a, vec b) { return (vec)((uint32_t)a * (uint32_t)b); }
/* Each lane holds two int16: the sum of their two products. */
INLINE vec pair_products(vec a, vec b) { return add_i32((int16_t)a * (int16_t)b, (a >> 16) * (b >> 16)); }
INLINE vec min_i32(vec a, vec b) { return a < b ? a : b; }
INLINE vec max_i32(vec a, vec b) { return a > b ? a : b; }
INLINE vec greater_i32(vec a, vec b) { return -(a > b); }
INLINE vec equal_i32(vec a, vec b) { return -(a == b); }
INLINE vec shift_left(vec x, vec count) { return (vec)((uint32_t)x << count); }
INLINE vec shift_floor(vec x, vec count) { return x >> count; }
INLINE vec shift_ties_up(vec x, vec count) { return (vec)((x + ((int64_t)1 << count >> 1)) >> count); }
/* a * b / 2^31, where b is not -2^31. */
INLINE vec high_multiply_floor(vec a, vec b) { return (vec)((int64_t)a * b >> 31); }
INLINE vec high_multiply_ties_up(vec a, vec b) { return (vec)(((int64_t)a * b + (1 << 30)) >> 31); }

INLINE vec add_f32(vec a, vec b) { return splat_f32(as_float(a) + as_float(b)); }
INLINE vec sub_f32(vec a, vec b) { return splat_f32(as_float(a) - as_float(b)); }
INLINE vec mul_f32(vec a, vec b) { return splat_f32(as_float(a) * as_float(b)); }
INLINE vec div_f32(vec a, vec b) { return splat_f32(as_float(a) / as_float(b)); }
INLINE vec sqrt_f32(vec x) { return splat_f32(sqrtf(as_float(x))); }
/* Both give b if either is NaN. */
INLINE vec min_f32(vec a, vec b) { return splat_f32(as_float(a) < as_float(b) ? as_float(a) : as_float(b)); }
INLINE vec max_f32(vec a, vec b) { return splat_f32(as_float(a) > as_float(b) ? as_float(a) : as_float(b)); }
INLINE vec is_nan(vec x) { return greater_i32(x & INT32_MAX, 0x7F800000); }

/* Results must fit int32. */
INLINE vec to_f32(vec x) { return splat_f32((float)x); }
INLINE vec truncate_to_i32(vec x) { return (vec)as_float(x); }
INLINE vec round_even_to_i32(vec x) { return (vec)lrintf(as_float(x)); }

/* A `real_vec` holds as many lanes, of float64. */
typedef double real_vec;

INLINE real_vec load_f64(const double *from) { return *from; }
INLINE real_vec load_i32_as_f64(const void *from) { return load(from); }
/* Beyond 2^50 in size, a path may give any value that is at least that far out. */
INLINE real_vec load_i64_as_f64(const void *from) { int64_t x; memcpy(&x, from, sizeof x); return (double)x; }
INLINE real_vec add_f64(real_vec a, real_vec b) { return a + b; }
INLINE real_vec mul_f64(real_vec a, real_vec b) { return a * b; }

/* The same goes for these two beyond 2^30, except that they never give INT32_MAX. The second rounds as the thread's
 * rounding mode says. */
INLINE double within_int32(double x) { return x > 0x1p30 ? 0x1p30 : x > -0x1p30 ? x : -0x1p30; }
INLINE vec truncate_f64(real_vec x) { return (vec)within_int32(x); }
INLINE vec round_f64(real_vec x) { return (vec)lrint(within_int32(x)); }

/* 1 / sqrt(x) in float64, then rounded to float32. */
INLINE vec rsqrt_in_f64(vec x) { return splat_f32((float)(1 / sqrt(as_float(x)))); }

/* Looks BYTE_LANES bytes up in a table of 256. */
INLINE void look_up_bytes(const uint8_t *from, uint8_t *to, const uint8_t *table) { *to = table[*from]; }

#define PATH_KERNELS scalar_kernels
#include "kernels.h"
