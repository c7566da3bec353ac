/* numerics/scaling.py, with the parameters that numerics/lowering.py prepares.
 *
 * Each kernel first limits the accumulator to where the output saturates anyway, so that no later step overflows.
 */

enum { LOWEST_INPUT, HIGHEST_INPUT, BIAS, LOWEST_OUTPUT, HIGHEST_OUTPUT, OFFSET, MULTIPLIER, RIGHT_SHIFT, LEFT_SHIFT };

INLINE vec biased(vec x, const vec *p) { return add_i32(clamp_i32(x, p[LOWEST_INPUT], p[HIGHEST_INPUT]), p[BIAS]); }
INLINE vec raised(vec x, const vec *p) { return shift_left(biased(x, p), p[LEFT_SHIFT]); }
INLINE vec finished(vec y, const vec *p) { return add_i32(clamp_i32(y, p[LOWEST_OUTPUT], p[HIGHEST_OUTPUT]), p[OFFSET]); }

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

static void requantize_double(const kernel_call *call) { map_to_codes(call, rule_double, WORD); }
static void requantize_up_up(const kernel_call *call) { map_to_codes(call, rule_up_up, WORD); }
static void requantize_ties_up(const kernel_call *call) { map_to_codes(call, rule_ties_up, WORD); }
static void requantize_ties_away(const kernel_call *call) { map_to_codes(call, rule_ties_away, WORD); }
static void requantize_floor(const kernel_call *call) { map_to_codes(call, rule_floor, WORD); }
static void requantize_fp32(const kernel_call *call) { map_to_codes(call, rule_fp32, WORD); }
static void requantize_float(const kernel_call *call) { map_to_codes(call, rule_float, WORD); }
static void requantize_float64(const kernel_call *call) { map_to_codes(call, rule_float64, WORD); }

/* 64-bit accumulators, with channels along the last axis and 64-bit parameters. These are fixed-length loops in
 * operations that both instruction sets have, for the compiler to vectorize. */

typedef int32_t (*long_rule)(int64_t x, int64_t multiplier, int64_t right_shift);

/* The product is below 2^62 in size. Lifting it by that much lets the shift be logical, as in AVX2 it must. */
INLINE int32_t long_ties_up(int64_t x, int64_t multiplier, int64_t right_shift) {
    uint64_t lift = (uint64_t)1 << 62, count = (uint64_t)right_shift - 1;
    uint64_t lifted = (uint64_t)x * (uint64_t)multiplier + lift;
    return (int32_t)(((lifted >> count) - (lift >> count) + 1) >> 1);
}

/* x is below 2^62 in size, so it converts as two exact int32 parts, and only their sum rounds. */
INLINE int32_t long_float64(int64_t x, int64_t factor_bits, int64_t unused) {
    double factor;
    memcpy(&factor, &factor_bits, sizeof factor);
    double product = ((int32_t)((uint64_t)x >> 31) * 0x1p31 + (int32_t)(x & INT32_MAX)) * factor;
    return (int32_t)(product + copysign(BELOW_HALF_F64, product));
}

INLINE void map_long_block(long_rule rule, const int64_t *const *p, size_t channel, const int64_t *x, int32_t *y) {
#pragma GCC unroll 1 /* An unrolled loop would not be vectorized. */
    for (size_t lane = 0; lane < MOST_LANES; lane++) {
        size_t c = channel + lane;
        int64_t limited = x[lane] < p[LOWEST_INPUT][c] ? p[LOWEST_INPUT][c] : x[lane];
        limited = limited > p[HIGHEST_INPUT][c] ? p[HIGHEST_INPUT][c] : limited;
        y[lane] = rule(limited + p[BIAS][c], p[MULTIPLIER][c], p[RIGHT_SHIFT][c]);
    }
}

INLINE void map_long(const kernel_call *call, long_rule rule, format to) {
    const int64_t *x = call->arrays[0].data, *p[RIGHT_SHIFT + 1];
    char *y = call->arrays[1].data;
    for (size_t k = 0; k <= RIGHT_SHIFT; k++) p[k] = call->arrays[2 + k].data;
    const vec ends[] = {
        [LOWEST_OUTPUT] = splat((int32_t)*p[LOWEST_OUTPUT]),
        [HIGHEST_OUTPUT] = splat((int32_t)*p[HIGHEST_OUTPUT]),
        [OFFSET] = splat((int32_t)*p[OFFSET]),
    };
    size_t count = call->arrays[0].count, channels = channel_count(call);
    size_t channel = call->first % channels, step = MOST_LANES % channels;
    int32_t scaled[MOST_LANES];
    for (; count >= MOST_LANES; count -= MOST_LANES, x += MOST_LANES, y += MOST_LANES * size_of(to)) {
        map_long_block(rule, p, channel, x, scaled);
        map_run(finished, ends, WORD, (const char *)scaled, to, y, MOST_LANES);
        channel += step;
        if (channel >= channels) channel -= channels;
    }
    int64_t rest[MOST_LANES] = {0};
    memcpy(rest, x, count * sizeof *x);
    map_long_block(rule, p, channel, rest, scaled);
    map_run(finished, ends, WORD, (const char *)scaled, to, y, count);
}

INLINE void map_long_to_codes(const kernel_call *call, long_rule rule) {
    if (call->arrays[1].item_size == 1) map_long(call, rule, INT8);
    else map_long(call, rule, INT16);
}

static void requantize_int64_ties_up(const kernel_call *call) { map_long_to_codes(call, long_ties_up); }
static void requantize_int64_float64(const kernel_call *call) { map_long_to_codes(call, long_float64); }
