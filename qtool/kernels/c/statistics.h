/* numerics/statistics.py. A NaN is carried in the low end alone, until `settle` copies it to the high end. */

typedef struct {
    vec low, high;
} extremes;

INLINE extremes merged(extremes a, extremes b) {
    return (extremes){bit_or(min_f32(b.low, a.low), is_nan(b.low)), max_f32(b.high, a.high)};
}

INLINE extremes widened(extremes seen, vec x) { return merged(seen, (extremes){x, x}); }

INLINE void merge_one(float *low, float *high, float other_low, float other_high) {
    if (other_low < *low || isnan(other_low)) *low = other_low;
    if (other_high > *high) *high = other_high;
}

/* Adding zero turns -0.0 into 0.0. */
INLINE void settle(float *low, float *high) {
    *high = isnan(*low) ? *low : *high + 0.0f;
    *low += 0.0f;
}

INLINE float first_lane(vec x) {
    float lanes[LANES];
    store(lanes, x);
    return lanes[0];
}

/* The extremes of `count` neighbouring values, at least one. Reading a value twice does no harm. */
INLINE void run_extremes(format from, const char *x, size_t count, float *low, float *high) {
    size_t size = size_of(from), i = 0;
    char padded[LANES * 4];
    if (count < LANES) {
        for (size_t lane = 0; lane < LANES; lane++) memcpy(padded + lane * size, x + lane % count * size, size);
        x = padded, count = LANES;
    }
    vec last = load_as(from, x + (count - LANES) * size);
    extremes seen = {last, last};
    PREFETCH(x, READ_AHEAD);
    if (count >= 2 * BLOCK) {
        extremes chains[UNROLL] = {seen, seen, seen, seen};
        for (; i + BLOCK <= count; i += BLOCK) {
            prefetch_block(from, x + i * size, READ_AHEAD);
            for (size_t v = 0; v < UNROLL; v++) {
                chains[v] = widened(chains[v], load_as(from, x + (i + v * LANES) * size));
            }
        }
        seen = merged(merged(chains[0], chains[1]), merged(chains[2], chains[3]));
    }
    for (; i + LANES < count; i += LANES) seen = widened(seen, load_as(from, x + i * size));
    for (int distance = LANES / 2; distance; distance /= 2) {
        seen = merged(seen, (extremes){swap_lanes(seen.low, distance), swap_lanes(seen.high, distance)});
    }
    *low = first_lane(seen.low), *high = first_lane(seen.high);
    settle(low, high);
}

static void row_extremes(const kernel_call *call) {
    const float *x = call->arrays[0].data;
    float *lows = call->arrays[1].data, *highs = call->arrays[2].data;
    size_t rows = call->arrays[1].count, width = call->arrays[0].count / rows;
    for (size_t row = 0; row < rows; row++, x += width) run_extremes(WORD, (const char *)x, width, lows++, highs++);
}

/* The width is at least LANES; where it is no multiple, the last vector overlaps the one before. */
INLINE void widen_by_rows(const float *x, size_t rows, size_t width, float *lows, float *highs) {
    for (size_t start = 0; start < width; start += LANES) {
        size_t column = smaller(start, width - LANES);
        extremes seen = {load(lows + column), load(highs + column)};
        for (size_t row = 0; row < rows; row++) seen = widened(seen, load(x + row * width + column));
        store(lows + column, seen.low), store(highs + column, seen.high);
    }
}

/* The last row may be cut short. */
static void widen_columns(const float *x, size_t count, size_t width, float *lows, float *highs) {
    for (; count >= 4 * width; count -= 4 * width, x += 4 * width) widen_by_rows(x, 4, width, lows, highs);
    for (; count >= width; count -= width, x += width) widen_by_rows(x, 1, width, lows, highs);
    if (count >= LANES) widen_by_rows(x, 1, count, lows, highs);
    else for (size_t i = 0; i < count; i++) merge_one(lows + i, highs + i, x[i], x[i]);
}

enum { WIDE_ROW = 64 };

/* Narrow rows are read several at a time as one wide row of whole vectors, whose columns are then folded. */
static void widen_narrow_columns(const float *x, size_t count, size_t channels, float *lows, float *highs) {
    float wide_lows[WIDE_ROW * LANES + WIDE_ROW], wide_highs[WIDE_ROW * LANES + WIDE_ROW];
    size_t width = channels;
    while (width < WIDE_ROW || width % LANES) width += channels;
    for (size_t i = 0; i < width; i++) wide_lows[i] = INFINITY, wide_highs[i] = -INFINITY;
    widen_columns(x, count, width, wide_lows, wide_highs);
    for (size_t start = 0; start < width; start += channels) {
        for (size_t c = 0, i = start; c < channels; c++, i++) {
            merge_one(lows + c, highs + c, wide_lows[i], wide_highs[i]);
        }
    }
}

static void column_extremes(const kernel_call *call) {
    const float *x = call->arrays[0].data;
    float *lows = call->arrays[1].data, *highs = call->arrays[2].data;
    size_t count = call->arrays[0].count, channels = call->arrays[1].count;
    if (channels == 1) {
        float low, high;
        run_extremes(WORD, (const char *)x, count, &low, &high);
        merge_one(lows, highs, low, high);
    } else if (channels < WIDE_ROW) {
        widen_narrow_columns(x, count, channels, lows, highs);
    } else {
        widen_columns(x, count, channels, lows, highs);
    }
    for (size_t c = 0; c < channels; c++) settle(lows + c, highs + c);
}

/* A value's bin, or -1 for zero, infinity and NaN. */
INLINE vec bin_of(vec x, const vec *p) {
    vec start = p[0], bins_per_unit = p[1], last_bin = p[2];
    vec left_out = bit_or(equal_i32(magnitude(x), splat(0)), greater_i32(magnitude(x), splat(0x7F7FFFFF)));
    return bit_or(truncate_to_i32(clamp_f32(mul_f32(sub_f32(x, start), bins_per_unit), splat(0), last_bin)), left_out);
}

static void histogram(const kernel_call *call) {
    enum { BATCH = 256 };
    const float *x = call->arrays[0].data, *start = call->arrays[1].data, *bins_per_unit = call->arrays[2].data;
    uint64_t *counts = call->arrays[3].data;
    const vec grid[] = {splat_f32(*start), splat_f32(*bins_per_unit), splat_f32((float)(call->arrays[3].count - 1))};
    for (size_t done = 0, count = call->arrays[0].count; done < count; done += BATCH) {
        int32_t bins[BATCH], kept_bins[BATCH];
        size_t batch = smaller(BATCH, count - done), kept = 0;
        map_run(bin_of, grid, WORD, (const char *)(x + done), WORD, (char *)bins, batch, READ_AHEAD);
        /* No branch: after a ReLU, half the values are zero, at random. */
        for (size_t i = 0; i < batch; i++) kept_bins[kept] = bins[i], kept += bins[i] >= 0;
        for (size_t i = 0; i < kept; i++) counts[kept_bins[i]]++;
    }
}
