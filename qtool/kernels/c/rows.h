/* numerics/dynamic.py. Each row is quantized right after its extremes are found, while it is in the cache. */

INLINE int32_t dynamic_zero_point(float low, float high, float multiplier) {
    float below = low * multiplier, above = high * multiplier;
    float ideal = (below - 128) + (above + 127) > 0 ? -128 - below : 127 - above;
    ideal = ideal > -128 ? ideal : -128;
    return (int32_t)lrintf(ideal < 127 ? ideal : 127);
}

INLINE float in_source(format source, float x) {
    return source == WORD ? x : first_lane((source == AS_BFLOAT16 ? round_to_bfloat16 : round_to_float16)(splat_f32(x)));
}

INLINE void quantize_rows(const kernel_call *call, format source) {
    const char *x = call->arrays[0].data;
    char *y = call->arrays[1].data;
    float *scales = call->arrays[2].data, *multipliers = call->arrays[4].data;
    int32_t *zero_points = call->arrays[3].data, lift = *(const int32_t *)call->arrays[5].data ? 0 : 128;
    size_t rows = call->arrays[2].count, width = call->arrays[0].count / rows;
    size_t next_row = width * size_of(source) < READ_AHEAD ? READ_AHEAD : width * size_of(source);
    for (size_t row = 0; row < rows; row++, x += width * size_of(source), y += width) {
        float low, high;
        /* Rounding keeps the order, so only the two extremes need it. */
        run_extremes(source == FLOAT16 ? FLOAT16 : WORD, x, width, &low, &high);
        low = low < 0 ? in_source(source, low) : 0, high = high < 0 ? 0 : in_source(source, high);
        float multiplier = low == high ? 1 : 255 / (high - low);
        int32_t zero_point = dynamic_zero_point(low, high, multiplier);
        scales[row] = 1 / multiplier;
        zero_points[row] = zero_point + lift;
        multipliers[row] = multiplier = in_source(source, multiplier);
        const vec parameters[] = {
            [FACTOR] = splat_f32(multiplier == 0 ? 0x1p-149f : multiplier),
            [FEWEST_STEPS] = splat_f32((float)(-128 - zero_point)),
            [MOST_STEPS] = splat_f32((float)(127 - zero_point)),
            [ZERO_POINT] = splat(zero_point + lift),
        };
        map_run(multiply_even, parameters, source, x, INT8, y, width, next_row);
    }
}

static void quantize_rows_float32(const kernel_call *call) { quantize_rows(call, WORD); }
static void quantize_rows_bfloat16(const kernel_call *call) { quantize_rows(call, AS_BFLOAT16); }

static void quantize_rows_float16(const kernel_call *call) {
    if (call->arrays[0].item_size == 2) quantize_rows(call, FLOAT16);
    else quantize_rows(call, AS_FLOAT16);
}
