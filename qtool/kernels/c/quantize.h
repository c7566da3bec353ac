/* numerics/affine.py. The limits are float32 and exclude the zero point, so that rounding cannot overflow. */

enum { FACTOR, FEWEST_STEPS, MOST_STEPS, ZERO_POINT };

INLINE vec limit_steps(vec steps, const vec *p) {
    return clamp_f32(nan_to_zero(steps), p[FEWEST_STEPS], p[MOST_STEPS]);
}

INLINE vec divide_away(vec x, const vec *p) {
    return add_i32(round_away_to_i32(limit_steps(div_f32(x, p[FACTOR]), p)), p[ZERO_POINT]);
}

INLINE vec divide_even(vec x, const vec *p) {
    return add_i32(round_even_to_i32(limit_steps(div_f32(x, p[FACTOR]), p)), p[ZERO_POINT]);
}

INLINE vec multiply_even(vec x, const vec *p) {
    return add_i32(round_even_to_i32(limit_steps(mul_f32(x, p[FACTOR]), p)), p[ZERO_POINT]);
}

static void quantize_away(const kernel_call *call) { map_to_codes(call, divide_away, WORD, 0); }
static void quantize_even(const kernel_call *call) { map_to_codes(call, divide_even, WORD, 0); }
static void quantize_xnnpack(const kernel_call *call) { map_to_codes(call, multiply_even, WORD, 0); }

INLINE vec real_value(vec code, const vec *p) {
    vec scale = p[0], zero_point = p[1];
    return mul_f32(to_f32(sub_i32(code, zero_point)), scale);
}

static void dequantize_signed(const kernel_call *call) {
    if (call->arrays[0].item_size == 1) map(call, real_value, INT8, WORD);
    else map(call, real_value, INT16, WORD);
}

static void dequantize_unsigned(const kernel_call *call) { map(call, real_value, UINT8, WORD); }
