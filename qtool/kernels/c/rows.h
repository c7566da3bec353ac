/* numerics/dynamic.py. Rows are quantized right after their extremes are found, while they are in the cache. */

INLINE vec in_source(format source, vec x) {
    return source == WORD ? x : source == AS_BFLOAT16 ? round_to_bfloat16(x) : round_to_float16(x);
}

INLINE vec select_lanes(vec mask, vec chosen, vec other) {
    return bit_or(bit_and(chosen, mask), bit_clear(other, mask));
}

/* The int8 parameters of one row in each lane. A float32 is above zero if its bits are, unless it is NaN. */
INLINE void choose_dynamic(format source, vec low, vec high, float *scales, int32_t *zero_points, float *multipliers) {
    vec zero = splat(0), one = splat_f32(1), first = splat_f32(-128), last = splat_f32(127);
    /* Rounding keeps the order, so only the two extremes need it. A NaN low end counts as zero; a high one stays. */
    low = min_f32(in_source(source, low), zero), high = max_f32(zero, in_source(source, high));
    vec span = sub_f32(high, low);
    vec multiplier = select_lanes(equal_i32(magnitude(span), zero), one, div_f32(splat_f32(255), span));
    vec below = mul_f32(low, multiplier), above = mul_f32(high, multiplier);
    vec use_low = greater_i32(nan_to_zero(add_f32(add_f32(first, below), add_f32(last, above))), zero);
    vec ideal = select_lanes(use_low, sub_f32(first, below), sub_f32(last, above));
    store(scales, div_f32(one, multiplier));
    store(zero_points, round_even_to_i32(clamp_f32(ideal, first, last)));
    store(multipliers, in_source(source, multiplier));
}

INLINE void quantize_rows(const kernel_call *call, format source) {
    const char *x = call->arrays[0].data;
    char *y = call->arrays[1].data;
    float *all_scales = call->arrays[2].data, *all_multipliers = call->arrays[4].data;
    int32_t *all_zero_points = call->arrays[3].data, lift = *(const int32_t *)call->arrays[5].data ? 0 : 128;
    size_t rows = call->arrays[2].count, width = call->arrays[0].count / rows, row_bytes = width * size_of(source);
    /* Short rows go a vector's worth at a time, which shares the cost of their divisions. */
    size_t batch = row_bytes < READ_AHEAD ? LANES : 1;
    size_t next_batch = batch * row_bytes < READ_AHEAD ? READ_AHEAD : batch * row_bytes;
    float lows[LANES] = {0}, highs[LANES] = {0}, scales[LANES], multipliers[LANES];
    int32_t zero_points[LANES];
    for (size_t row = 0; row < rows;) {
        batch = smaller(batch, rows - row);
        for (size_t i = 0; i < batch; i++) {
            run_extremes(source == FLOAT16 ? FLOAT16 : WORD, x + i * row_bytes, width, lows + i, highs + i);
        }
        choose_dynamic(source, load(lows), load(highs), scales, zero_points, multipliers);
        for (size_t i = 0; i < batch; i++, row++, x += row_bytes, y += width) {
            all_scales[row] = scales[i], all_multipliers[row] = multipliers[i];
            all_zero_points[row] = zero_points[i] + lift;
            const vec parameters[] = {
                [FACTOR] = splat_f32(multipliers[i] == 0 ? 0x1p-149f : multipliers[i]),
                [FEWEST_STEPS] = to_f32(splat(-128 - zero_points[i])),
                [MOST_STEPS] = to_f32(splat(127 - zero_points[i])),
                [ZERO_POINT] = splat(zero_points[i] + lift),
            };
            map_run(multiply_even, parameters, source, x, INT8, y, width, next_batch);
        }
    }
}

static void quantize_rows_float32(const kernel_call *call) { quantize_rows(call, WORD); }
static void quantize_rows_bfloat16(const kernel_call *call) { quantize_rows(call, AS_BFLOAT16); }

static void quantize_rows_float16(const kernel_call *call) {
    if (call->arrays[0].item_size == 2) quantize_rows(call, FLOAT16);
    else quantize_rows(call, AS_FLOAT16);
}
