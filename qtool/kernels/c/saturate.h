/* numerics/conversion.py. The two parameters are the target's limits, in the source's type. */

INLINE vec clamp_and_round(vec x, const vec *p) { return round_even_to_i32(clamp_f32(nan_to_zero(x), p[0], p[1])); }
INLINE vec clamp_integer(vec x, const vec *p) { return clamp_i32(x, p[0], p[1]); }

INLINE void map_to_integers(const kernel_call *call, element_rule rule, format from) {
    if (call->arrays[1].item_size == 4) map_sharing(call, rule, from, WORD, 2);
    else map_to_codes(call, rule, from, 2);
}

static void saturate_float32(const kernel_call *call) { map_to_integers(call, clamp_and_round, WORD); }
static void saturate_unsigned(const kernel_call *call) { map_to_integers(call, clamp_integer, UINT8); }

static void saturate_signed(const kernel_call *call) {
    if (call->arrays[0].item_size == 1) map_to_integers(call, clamp_integer, INT8);
    else if (call->arrays[0].item_size == 2) map_to_integers(call, clamp_integer, INT16);
    else map_to_integers(call, clamp_integer, WORD);
}

INLINE vec unchanged(vec x, const vec *unused) { return x; }
INLINE vec integer_to_f32(vec x, const vec *unused) { return to_f32(x); }
INLINE vec integer_to_bfloat16(vec x, const vec *unused) { return round_to_bfloat16(to_f32(x)); }

INLINE vec flush_to_bfloat16(vec x, const vec *unused) {
    vec subnormal = greater_i32(splat(0x00800000), magnitude(x));
    return round_to_bfloat16(bit_clear(x, magnitude(subnormal)));
}

static void convert_float16(const kernel_call *call) { map(call, unchanged, WORD, FLOAT16); }
static void convert_bfloat16(const kernel_call *call) { map(call, flush_to_bfloat16, WORD, WORD); }
static void convert_int32_float16(const kernel_call *call) { map(call, integer_to_f32, WORD, FLOAT16); }
static void convert_int32_bfloat16(const kernel_call *call) { map(call, integer_to_bfloat16, WORD, WORD); }
