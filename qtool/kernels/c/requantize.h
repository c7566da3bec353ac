/* numerics/scaling.py, with the parameters that numerics/lowering.py prepares.
 *
 * Each kernel first limits the accumulator to where the output saturates anyway, so that no later step overflows.
 */

enum { LOWEST_OUTPUT, HIGHEST_OUTPUT, OFFSET, SHARED }; /* By all channels. */
enum { LOWEST_INPUT = SHARED, HIGHEST_INPUT, BIAS, MULTIPLIER, RIGHT_SHIFT, LEFT_SHIFT };

INLINE vec biased(vec x, const vec *p) { return add_i32(clamp_i32(x, p[LOWEST_INPUT], p[HIGHEST_INPUT]), p[BIAS]); }
INLINE vec raised(vec x, const vec *p) { return shift_left(biased(x, p), p[LEFT_SHIFT]); }
INLINE vec finished(vec y, const vec *p) {
    return add_i32(clamp_i32(y, p[LOWEST_OUTPUT], p[HIGHEST_OUTPUT]), p[OFFSET]);
}

INLINE vec rule_double(vec x, const vec *p) {
    vec high = high_multiply_ties_up(raised(x, p), p[MULTIPLIER]);
    /* One less sends a negative tie down, away from zero, unless there is no shift. */
    vec nudge = is_negative(bit_and(high, sub_i32(splat(0), p[RIGHT_SHIFT])));
    return finished(shift_ties_up(add_i32(high, nudge), p[RIGHT_SHIFT]), p);
}

INLINE vec rule_up_up(vec x, const vec *p) {
    return finished(shift_ties_up(high_multiply_ties_up(raised(x, p), p[MULTIPLIER]), p[RIGHT_SHIFT]), p);
}

/* With a right shift of at least 1, flooring first leaves a single rounding. */
INLINE vec rule_ties_up(vec x, const vec *p) {
    return finished(shift_ties_up(high_multiply_floor(raised(x, p), p[MULTIPLIER]), p[RIGHT_SHIFT]), p);
}

/* As above, with one less on a negative product. That shows in the high half only if the low 31 bits are zero. */
INLINE vec rule_ties_away(vec x, const vec *p) {
    x = raised(x, p);
    vec borrow = bit_and(equal_i32(magnitude(mul_i32(x, p[MULTIPLIER])), splat(0)), is_negative(x));
    return finished(shift_ties_up(add_i32(high_multiply_floor(x, p[MULTIPLIER]), borrow), p[RIGHT_SHIFT]), p);
}

INLINE vec rule_floor(vec x, const vec *p) {
    return finished(shift_floor(high_multiply_floor(raised(x, p), p[MULTIPLIER]), p[RIGHT_SHIFT]), p);
}

INLINE vec float_product(vec x, const vec *p) { return mul_f32(to_f32(biased(x, p)), p[MULTIPLIER]); }

/* The output limits of the next two are float32, and so is the offset of the second. */
INLINE vec rule_fp32(vec x, const vec *p) {
    return add_i32(round_even_to_i32(clamp_f32(float_product(x, p), p[LOWEST_OUTPUT], p[HIGHEST_OUTPUT])), p[OFFSET]);
}

INLINE vec rule_float(vec x, const vec *p) {
    return round_away_to_i32(clamp_f32(add_f32(float_product(x, p), p[OFFSET]), p[LOWEST_OUTPUT], p[HIGHEST_OUTPUT]));
}

INLINE vec rule_float64(vec x, const vec *p) {
    return finished(multiply_f64_away(biased(x, p), p[MULTIPLIER], p[MULTIPLIER + 1]), p);
}

static void requantize_double(const kernel_call *call) { map_to_codes(call, rule_double, WORD, SHARED); }
static void requantize_up_up(const kernel_call *call) { map_to_codes(call, rule_up_up, WORD, SHARED); }
static void requantize_ties_up(const kernel_call *call) { map_to_codes(call, rule_ties_up, WORD, SHARED); }
static void requantize_ties_away(const kernel_call *call) { map_to_codes(call, rule_ties_away, WORD, SHARED); }
static void requantize_floor(const kernel_call *call) { map_to_codes(call, rule_floor, WORD, SHARED); }
static void requantize_fp32(const kernel_call *call) { map_to_codes(call, rule_fp32, WORD, SHARED); }
static void requantize_float(const kernel_call *call) { map_to_codes(call, rule_float, WORD, SHARED); }
static void requantize_float64(const kernel_call *call) { map_to_codes(call, rule_float64, WORD, SHARED); }

/* 64-bit accumulators, with channels along the last axis and 64-bit parameters. These are plain loops in
 * operations that both instruction sets have, for the compiler to vectorize. */

typedef int32_t (*long_rule)(int64_t x, int64_t multiplier);

/* The multiplier has 46 fraction bits, and the result is below 2^17 in size, so the product fits 64 bits. */
INLINE int32_t long_ties_up(int64_t x, int64_t multiplier) {
    return (int32_t)(((uint64_t)x * (uint64_t)multiplier + ((uint64_t)1 << 45)) >> 32) >> 14;
}

INLINE double double_of(uint64_t bits) {
    union {
        uint64_t bits;
        double value;
    } both = {bits};
    return both.value;
}

/* AVX2 cannot convert int64. But x is below 2^51 in size, so adding it to the bits of 1.5 * 2^52 adds its value. */
INLINE int32_t long_float64(int64_t x, int64_t factor_bits) {
    double product = (double_of((uint64_t)x + 0x4338000000000000) - 0x1.8p52) * double_of(factor_bits);
    return (int32_t)(product + copysign(BELOW_HALF_F64, product));
}

INLINE void map_long(const kernel_call *call, long_rule rule, format to) {
    enum { BATCH = 64 };
    const int64_t *x = call->arrays[0].data, *p[MULTIPLIER + 1];
    char *y = call->arrays[1].data;
    for (size_t k = 0; k <= MULTIPLIER; k++) p[k] = call->arrays[2 + k].data;
    const vec ends[] = {
        [LOWEST_OUTPUT] = splat((int32_t)*p[LOWEST_OUTPUT]),
        [HIGHEST_OUTPUT] = splat((int32_t)*p[HIGHEST_OUTPUT]),
        [OFFSET] = splat((int32_t)*p[OFFSET]),
    };
    size_t count = call->arrays[0].count, channels = channel_count(call), channel = call->first % channels;
    for (size_t run; count; count -= run, x += run, y += run * size_of(to)) {
        int32_t scaled[BATCH];
        run = smaller(smaller(BATCH, count), channels - channel);
        for (size_t line = 0; line < BATCH * sizeof *x; line += CACHE_LINE) PREFETCH(x, READ_AHEAD + line);
        for (size_t i = 0, c = channel; i < run; i++, c++) {
            int64_t lowest = p[LOWEST_INPUT][c], highest = p[HIGHEST_INPUT][c], limited = x[i] < lowest ? lowest : x[i];
            limited = limited > highest ? highest : limited;
            scaled[i] = rule(limited + p[BIAS][c], p[MULTIPLIER][c]);
        }
        map_run(finished, ends, WORD, (const char *)scaled, to, y, run, 0);
        channel = channel + run == channels ? 0 : channel + run;
    }
}

INLINE void map_long_to_codes(const kernel_call *call, long_rule rule) {
    if (call->arrays[1].item_size == 1) map_long(call, rule, INT8);
    else map_long(call, rule, INT16);
}

static void requantize_int64_ties_up(const kernel_call *call) { map_long_to_codes(call, long_ties_up); }
static void requantize_int64_float64(const kernel_call *call) { map_long_to_codes(call, long_float64); }
