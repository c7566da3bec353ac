/* numerics/reciprocal_root.py. Integer results come from tables that the specification fills. */

INLINE vec rsqrt_in_f32(vec x, const vec *unused) { return div_f32(splat_f32(1), sqrt_f32(x)); }
INLINE vec rsqrt_rounded_once(vec x, const vec *unused) { return rsqrt_in_f64(x); }

static void rsqrt_float32(const kernel_call *call) { map(call, rsqrt_in_f32, WORD, WORD); }
static void rsqrt_exact(const kernel_call *call) { map(call, rsqrt_rounded_once, WORD, WORD); }

INLINE void look_up_one(const void *x, void *y, size_t i, const void *tables, size_t channel, format kind) {
    if (kind == INT8) ((uint8_t *)y)[i] = ((const uint8_t *)tables)[channel << 8 | ((const uint8_t *)x)[i]];
    else ((uint16_t *)y)[i] = ((const uint16_t *)tables)[channel << 16 | ((const uint16_t *)x)[i]];
}

/* This table is too large for a shuffle, and gather instructions are slow on many CPUs. */
INLINE void look_up_pair(const uint8_t *from, uint8_t *to, const uint16_t *table) {
    uint32_t pair;
    memcpy(&pair, from, sizeof pair);
    pair = table[pair & 0xFFFF] | (uint32_t)table[pair >> 16] << 16;
    memcpy(to, &pair, sizeof pair);
}

INLINE void look_up(const kernel_call *call, format kind) {
    const uint8_t *x = call->arrays[0].data, *tables = call->arrays[2].data;
    uint8_t *y = call->arrays[1].data;
    size_t count = call->arrays[0].count, channels = call->arrays[2].count >> 8 * size_of(kind), i = 0;
    for (size_t step = kind == INT8 ? BYTE_LANES : 16; channels == 1 && i + step <= count; i += step) {
        PREFETCH(x + i * size_of(kind), READ_AHEAD);
        if (kind == INT8) look_up_bytes(x + i, y + i, tables);
        else for (size_t k = 0; k < step; k += 2) look_up_pair(x + 2 * (i + k), y + 2 * (i + k), (const void *)tables);
    }
    for (; i < count; i += channels) {
        for (size_t channel = 0; channel < channels; channel++) look_up_one(x, y, i + channel, tables, channel, kind);
    }
}

static void look_up_int8(const kernel_call *call) { look_up(call, INT8); }
static void look_up_int16(const kernel_call *call) { look_up(call, INT16); }
