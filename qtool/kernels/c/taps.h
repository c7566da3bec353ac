/* tap_products of numerics/products.py. Each channel has a lane, and adds its rows in their order. */

/* So many rows of a 5x5 filter's columns stay in the first cache. A tile's sums hide each other's latency. */
enum { ROWS_AT_ONCE = 24, TAP_TILE = 4, CHANNEL_BLOCK = 16 };

typedef float tap_column[ROWS_AT_ONCE][LANES];

/* Only the first `count` lanes exist in memory. */
INLINE vec load_lanes(format kind, const void *from, size_t count) {
    if (count == LANES) return load_as(kind, from);
    int32_t padded[LANES] = {0};
    return load_as(kind, memcpy(padded, from, count * size_of(kind)));
}

/* Adds the products of each column with itself and the later ones to sums that lie CHANNEL_BLOCK apart. */
static void add_column_pairs(tap_column *columns, size_t rows, size_t width, float *sums) {
    for (size_t i = 0; i < width; i++) {
        for (size_t j = i; j < width; j += TAP_TILE) {
            size_t at[TAP_TILE];
            vec totals[TAP_TILE];
            for (size_t t = 0; t < TAP_TILE; t++) {
                at[t] = smaller(j + t, width - 1); /* the last tile repeats a column */
                totals[t] = load(sums + (i * width + at[t]) * CHANNEL_BLOCK);
            }
            for (size_t row = 0; row < rows; row++) {
                vec left = load(columns[i][row]);
                for (size_t t = 0; t < TAP_TILE; t++) {
                    totals[t] = add_f32(totals[t], mul_f32(left, load(columns[at[t]][row])));
                }
            }
            for (size_t t = 0; t < TAP_TILE; t++) store(sums + (i * width + at[t]) * CHANNEL_BLOCK, totals[t]);
        }
    }
}

/* `inner` is the taps, and `first` the results of each channel. Sums are [blocks, width, width, CHANNEL_BLOCK]. */
INLINE void add_tap_products(const kernel_call *call, format kind) {
    const kernel_array *arrays = call->arrays;
    const int32_t *table = arrays[1].data;
    const float *origins = arrays[2].data, *results = arrays[3].data, *padding = arrays[4].data;
    size_t taps = call->inner, extra = call->first, channels = arrays[2].count, rows = arrays[1].count / taps;
    size_t width = taps + extra + 1, blocks = (channels + CHANNEL_BLOCK - 1) / CHANNEL_BLOCK;
    if (!rows || !channels || extra > arrays[3].count / rows / channels) return;
    if (arrays[5].count / CHANNEL_BLOCK / width / width < blocks) return;
    if (arrays[6].count / width / ROWS_AT_ONCE <= CHANNEL_BLOCK) return; /* with room to align it */
    tap_column *columns = (tap_column *)((char *)arrays[6].data + -(uintptr_t)arrays[6].data % CACHE_LINE);
    size_t pixels = arrays[0].count / channels;
    for (size_t c = 0; c < channels; c += LANES) {
        size_t lanes = smaller(LANES, channels - c), within = c % CHANNEL_BLOCK;
        float *sums = (float *)arrays[5].data + (c - within) * width * width + within;
        vec origin = load_lanes(WORD, origins + c, lanes);
        for (size_t start = 0; start < rows; start += ROWS_AT_ONCE) {
            size_t count = smaller(ROWS_AT_ONCE, rows - start);
            for (size_t row = 0; row < count; row++) {
                for (size_t tap = 0; tap < taps; tap++) {
                    size_t pixel = (size_t)table[(start + row) * taps + tap];
                    vec x = splat_f32(*padding);
                    if (pixel < pixels) {
                        x = load_lanes(kind, (char *)arrays[0].data + (pixel * channels + c) * size_of(kind), lanes);
                        x = kind == WORD ? x : to_f32(x);
                    }
                    store(columns[tap][row], sub_f32(x, origin));
                }
                for (size_t k = 0; k < extra; k++) {
                    const float *own = results + ((start + row) * extra + k) * channels + c;
                    store(columns[taps + k][row], load_lanes(WORD, own, lanes));
                }
                store(columns[width - 1][row], splat_f32(1));
            }
            add_column_pairs(columns, count, width, sums);
        }
    }
}

static void tap_products(const kernel_call *call) {
    size_t size = call->arrays[0].item_size;
    if (size == 4) add_tap_products(call, WORD);
    else if (size == 2) add_tap_products(call, INT16);
    else add_tap_products(call, INT8);
}

static void tap_products_unsigned(const kernel_call *call) { add_tap_products(call, UINT8); }
