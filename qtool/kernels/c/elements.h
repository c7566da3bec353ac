/* The loop of every element-wise kernel, and the roundings that several share.
 *
 * A kernel passes its rule and its formats as constants, so that inlining leaves one plain vector loop for each.
 */

/* Several independent vectors at a time hide the latency of each. */
enum { UNROLL = 4, BLOCK = UNROLL * LANES };

/* AS_ is float32, to be rounded to that type. */
typedef enum { INT8, UINT8, INT16, WORD, LONG, FLOAT16, AS_FLOAT16, AS_BFLOAT16 } format;
typedef vec (*element_rule)(vec x, const vec *parameters);

INLINE size_t size_of(format kind) {
    return kind <= UINT8 ? 1 : kind == INT16 || kind == FLOAT16 ? 2 : kind == LONG ? 8 : 4;
}

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

INLINE vec clamp_i32(vec x, vec lowest, vec highest) { return min_i32(max_i32(x, lowest), highest); }
/* NaN gives the lowest. */
INLINE vec clamp_f32(vec x, vec lowest, vec highest) { return min_f32(max_f32(x, lowest), highest); }
INLINE vec nan_to_zero(vec x) { return bit_clear(x, is_nan(x)); }
INLINE vec is_negative(vec x) { return greater_i32(splat(0), x); }
INLINE vec magnitude(vec x) { return bit_and(x, splat(INT32_MAX)); }

INLINE vec round_away_to_i32(vec x) {
    return truncate_to_i32(add_f32(x, bit_or(bit_and(x, splat(INT32_MIN)), splat_f32(BELOW_HALF_F32))));
}

INLINE vec round_to_float16(vec x) {
    uint16_t halves[LANES];
    store_f16(halves, x);
    return load_f16(halves);
}

/* To nearest even. A NaN keeps its leading bits and turns quiet. */
INLINE vec round_to_bfloat16(vec x) {
    vec nan = is_nan(x), nudge = add_i32(splat(0x7FFF), bit_and(shift_floor(x, splat(16)), splat(1)));
    return bit_clear(bit_or(add_i32(x, bit_clear(nudge, nan)), bit_and(nan, splat(0x400000))), splat(0xFFFF));
}

INLINE vec load_as(format kind, const void *from) {
    switch (kind) {
    case INT8: return load_i8(from);
    case UINT8: return load_u8(from);
    case INT16: return load_i16(from);
    case FLOAT16: return load_f16(from);
    case AS_FLOAT16: return round_to_float16(load(from));
    case AS_BFLOAT16: return round_to_bfloat16(load(from));
    default: return load(from);
    }
}

INLINE void store_as(format kind, void *to, vec x) {
    switch (kind) {
    case INT8: store_8(to, x); break;
    case INT16: store_16(to, x); break;
    case FLOAT16: store_f16(to, x); break;
    default: store(to, x);
    }
}

INLINE void prefetch_block(format kind, const char *from, size_t ahead) {
    for (size_t line = 0; line < BLOCK * size_of(kind); line += CACHE_LINE) PREFETCH(from, ahead + line);
}

INLINE void store_block(format kind, char *to, const vec *results) {
    if (kind == INT8) store_8_of_four(to, results);
    else if (kind == INT16) for (size_t v = 0; v < UNROLL; v += 2) store_16_of_two(to + v * LANES * 2, results + v);
    else for (size_t v = 0; v < UNROLL; v++) store_as(kind, to + v * LANES * size_of(kind), results[v]);
}

/* Applies the rule to `count` elements with the same parameters, and prefetches the input `ahead` bytes on. */
INLINE void map_run(element_rule rule, const vec *parameters, format from, const char *x, format to, char *y,
                    size_t count, size_t ahead) {
    for (; count >= BLOCK; count -= BLOCK, x += BLOCK * size_of(from), y += BLOCK * size_of(to)) {
        vec results[UNROLL];
        prefetch_block(from, x, ahead);
        for (size_t v = 0; v < UNROLL; v++) results[v] = rule(load_as(from, x + v * LANES * size_of(from)), parameters);
        store_block(to, y, results);
    }
    for (; count >= LANES; count -= LANES, x += LANES * size_of(from), y += LANES * size_of(to)) {
        store_as(to, y, rule(load_as(from, x), parameters));
    }
    if (count) {
        int32_t rest[LANES] = {0};
        memcpy(rest, x, count * size_of(from));
        store_as(to, rest, rule(load_as(from, rest), parameters));
        memcpy(y, rest, count * size_of(to));
    }
}

INLINE size_t channel_count(const kernel_call *call) {
    return call->array_count > 2 ? call->arrays[2].count - LARGEST_BLOCK : 1;
}

/* The first `shared` parameters are the same in every channel, so they need not be loaded again and again. */
INLINE void map_sharing(const kernel_call *call, element_rule rule, format from, format to, size_t shared) {
    static const int32_t no_parameters[1 + LARGEST_BLOCK];
    const char *x = call->arrays[0].data;
    char *y = call->arrays[1].data;
    size_t count = call->arrays[0].count, inner = call->inner, channels = channel_count(call);
    size_t channel = call->first / inner % channels, run = inner - call->first % inner;

    /* Every rule is offered MOST_PARAMETERS; the compiler drops the loads of those that it does not read. */
    const int32_t *rows[MOST_PARAMETERS];
    vec parameters[MOST_PARAMETERS];
    for (size_t k = 0; k < MOST_PARAMETERS; k++) {
        rows[k] = call->array_count > 2 ? call->arrays[smaller(2 + k, call->array_count - 1)].data : no_parameters;
        parameters[k] = splat(*rows[k]);
    }

    if (inner == 1) { /* Channels run along the lanes. */
        size_t step = BLOCK % channels;
        for (; count >= BLOCK; count -= BLOCK, x += BLOCK * size_of(from), y += BLOCK * size_of(to)) {
            vec results[UNROLL];
            prefetch_block(from, x, READ_AHEAD);
            for (size_t v = 0; v < UNROLL; v++) {
                for (size_t k = shared; k < MOST_PARAMETERS; k++) parameters[k] = load(rows[k] + channel + v * LANES);
                results[v] = rule(load_as(from, x + v * LANES * size_of(from)), parameters);
            }
            store_block(to, y, results);
            channel += step;
            if (channel >= channels) channel -= channels;
        }
    }
    for (; count; count -= run, x += run * size_of(from), y += run * size_of(to), run = inner) {
        run = smaller(run, count);
        for (size_t k = shared; k < MOST_PARAMETERS; k++) parameters[k] = splat(rows[k][channel]);
        map_run(rule, parameters, from, x, to, y, run, READ_AHEAD);
        if (++channel == channels) channel = 0;
    }
}

INLINE void map(const kernel_call *call, element_rule rule, format from, format to) {
    map_sharing(call, rule, from, to, 0);
}

/* For rules that give codes already within the output's type: int8, uint8 or int16. */
INLINE void map_to_codes(const kernel_call *call, element_rule rule, format from, size_t shared) {
    if (call->arrays[1].item_size == 1) map_sharing(call, rule, from, INT8, shared);
    else map_sharing(call, rule, from, INT16, shared);
}
