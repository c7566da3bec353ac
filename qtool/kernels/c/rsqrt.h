/* numerics/reciprocal_root.py. Integer results come from tables that the specification fills. */

INLINE vec rsqrt_in_f32(vec x, const vec *unused) { return div_f32(splat_f32(1), sqrt_f32(x)); }
INLINE vec rsqrt_rounded_once(vec x, const vec *unused) { return rsqrt_in_f64(x); }

static void rsqrt_float32(const kernel_call *call) { map(call, rsqrt_in_f32, WORD, WORD); }
static void rsqrt_exact(const kernel_call *call) { map(call, rsqrt_rounded_once, WORD, WORD); }

/* Tables too large for a byte shuffle are read one code at a time, which is as fast as a gather instruction. */
#define LOOK_UP_EACH(x, y, count, tables, channels, codes)                                                   \
    if (channels == 1) {                                                                                     \
        for (size_t i = 0; i < count; i++) y[i] = tables[x[i]];                                              \
    } else {                                                                                                 \
        for (size_t row = 0; row < count; row += channels) {                                                 \
            for (size_t c = 0; c < channels; c++) y[row + c] = tables[c * codes + x[row + c]];               \
        }                                                                                                    \
    }

static void look_up_int8(const kernel_call *call) {
    const uint8_t *restrict x = call->arrays[0].data, *restrict tables = call->arrays[2].data;
    uint8_t *restrict y = call->arrays[1].data;
    size_t count = call->arrays[0].count, channels = call->arrays[2].count / 256;
    for (; channels == 1 && count >= BYTE_LANES; count -= BYTE_LANES, x += BYTE_LANES, y += BYTE_LANES) {
        look_up_bytes(x, y, tables);
    }
    LOOK_UP_EACH(x, y, count, tables, channels, 256)
}

static void look_up_int16(const kernel_call *call) {
    const uint16_t *restrict x = call->arrays[0].data, *restrict tables = call->arrays[2].data;
    uint16_t *restrict y = call->arrays[1].data;
    size_t count = call->arrays[0].count, channels = call->arrays[2].count / 65536;
    LOOK_UP_EACH(x, y, count, tables, channels, 65536)
}
