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

static void requantize_double(const kernel_call *call) { map_to_codes(call, rule_double, WORD, SHARED); }
static void requantize_up_up(const kernel_call *call) { map_to_codes(call, rule_up_up, WORD, SHARED); }
static void requantize_ties_up(const kernel_call *call) { map_to_codes(call, rule_ties_up, WORD, SHARED); }
static void requantize_ties_away(const kernel_call *call) { map_to_codes(call, rule_ties_away, WORD, SHARED); }
static void requantize_floor(const kernel_call *call) { map_to_codes(call, rule_floor, WORD, SHARED); }
static void requantize_fp32(const kernel_call *call) { map_to_codes(call, rule_fp32, WORD, SHARED); }
static void requantize_float(const kernel_call *call) { map_to_codes(call, rule_float, WORD, SHARED); }
