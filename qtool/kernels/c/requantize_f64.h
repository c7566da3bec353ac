/* The rules of numerics/scaling.py whose sums are wider than 32 bits, computed in float64. Channels are the last axis.
 *
 * The factor comes doubled, so that a product's integer part keeps the bit that decides the rounding.
 */

enum { REAL_BIAS = SHARED, DOUBLED_FACTOR };

typedef vec (*halving_rule)(real_vec doubled);

INLINE vec halve_ties_away(real_vec doubled) {
    vec whole = truncate_f64(doubled);
    return shift_floor(sub_i32(whole, greater_i32(whole, splat(-1))), splat(1));
}

INLINE vec halve_ties_up(real_vec doubled) { return shift_floor(add_i32(round_f64(doubled), splat(1)), splat(1)); }

/* A block may run past the last channel, since the parameters start again there. */
INLINE void scale_block(halving_rule rule, const double *bias, const double *factor, const vec *ends, format from,
                        const char *x, format to, char *y) {
    vec results[UNROLL];
    prefetch_block(from, x, READ_AHEAD);
    for (size_t v = 0; v < UNROLL; v++, x += LANES * size_of(from), bias += LANES, factor += LANES) {
        real_vec total = add_f64(from == LONG ? load_i64_as_f64(x) : load_i32_as_f64(x), load_f64(bias));
        results[v] = finished(rule(mul_f64(total, load_f64(factor))), ends);
    }
    store_block(to, y, results);
}

INLINE void scale_all(const kernel_call *call, halving_rule rule, format from, format to) {
    const kernel_array *p = call->arrays + 2;
    const char *x = call->arrays[0].data;
    char *y = call->arrays[1].data;
    const double *bias = p[REAL_BIAS].data, *factor = p[DOUBLED_FACTOR].data;
    vec ends[SHARED];
    for (size_t k = 0; k < SHARED; k++) ends[k] = splat(*(const int32_t *)p[k].data);

    size_t count = call->arrays[0].count, channels = channel_count(call);
    size_t channel = call->first % channels, step = BLOCK % channels;
    for (; count >= BLOCK; count -= BLOCK, x += BLOCK * size_of(from), y += BLOCK * size_of(to)) {
        scale_block(rule, bias + channel, factor + channel, ends, from, x, to, y);
        channel += step;
        if (channel >= channels) channel -= channels;
    }
    int64_t rest[BLOCK] = {0};
    int16_t codes[BLOCK];
    memcpy(rest, x, count * size_of(from));
    scale_block(rule, bias + channel, factor + channel, ends, from, (char *)rest, to, (char *)codes);
    memcpy(y, codes, count * size_of(to));
}

INLINE void scale_to_codes(const kernel_call *call, halving_rule rule) {
    bool from_long = call->arrays[0].item_size == 8, to_bytes = call->arrays[1].item_size == 1;
    if (from_long && to_bytes) scale_all(call, rule, LONG, INT8);
    else if (from_long) scale_all(call, rule, LONG, INT16);
    else if (to_bytes) scale_all(call, rule, WORD, INT8);
    else scale_all(call, rule, WORD, INT16);
}

static void requantize_f64_away(const kernel_call *call) { scale_to_codes(call, halve_ties_away); }

/* The exact product may need 62 bits. Rounded down to 53, it still has the same floor. Each thread has its own mode. */
static void requantize_f64_up(const kernel_call *call) {
    int mode = fegetround();
    fesetround(FE_DOWNWARD);
    scale_to_codes(call, halve_ties_up);
    fesetround(mode);
}
