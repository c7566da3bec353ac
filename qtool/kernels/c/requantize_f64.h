/* The rules of numerics/scaling.py whose sums are wider than 32 bits, computed in float64. Channels are the last axis.
 *
 * The factor comes doubled, so that a product's integer part keeps the bit that decides the rounding.
 */

enum { REAL_BIAS = SHARED, DOUBLED_FACTOR };
/* Bytes of input. The output of so many outgrows the nearer caches, and an ordinary store would first read it. */
enum { LONG_RUN = 1 << 21 };

typedef vec (*halving_rule)(real_vec doubled);

INLINE vec halve_ties_away(real_vec doubled) {
    vec whole = truncate_f64(doubled);
    return shift_floor(sub_i32(whole, greater_i32(whole, splat(-1))), splat(1));
}

INLINE vec halve_ties_up(real_vec doubled) { return shift_floor(add_i32(round_f64(doubled), splat(1)), splat(1)); }

typedef struct {
    halving_rule rule;
    format from, to;
    const double *bias, *factor;
    vec ends[SHARED];
} scaler;

/* A block may run past the last channel, since the parameters start again there. */
INLINE void scale_block(const scaler *s, size_t channel, const char *x, void *y) {
    vec results[UNROLL];
    prefetch_block(s->from, x, READ_AHEAD);
    for (size_t v = 0; v < UNROLL; v++, x += LANES * size_of(s->from), channel += LANES) {
        real_vec given = s->from == LONG ? load_i64_as_f64(x) : load_i32_as_f64(x);
        real_vec total = add_f64(given, load_f64(s->bias + channel));
        results[v] = finished(s->rule(mul_f64(total, load_f64(s->factor + channel))), s->ends);
    }
    store_block(s->to, y, results);
}

INLINE void scale_less_than_a_block(const scaler *s, size_t channel, const char *x, char *y, size_t count) {
    int64_t given[BLOCK] = {0};
    int16_t codes[BLOCK];
    memcpy(given, x, count * size_of(s->from));
    scale_block(s, channel, (char *)given, codes);
    memcpy(y, codes, count * size_of(s->to));
}

INLINE void scale_all(const kernel_call *call, halving_rule rule, format from, format to) {
    const kernel_array *p = call->arrays + 2;
    scaler s = {.rule = rule, .from = from, .to = to, .bias = p[REAL_BIAS].data, .factor = p[DOUBLED_FACTOR].data};
    for (size_t k = 0; k < SHARED; k++) s.ends[k] = splat(*(const int32_t *)p[k].data);
    const char *x = call->arrays[0].data;
    char *y = call->arrays[1].data;
    size_t count = call->arrays[0].count, channels = channel_count(call), step = BLOCK % channels;
    bool is_long = count * size_of(from) >= LONG_RUN;

    size_t done = smaller((0 - (uintptr_t)y) % sizeof(vec) / size_of(to), count); /* Until the output is aligned. */
    scale_less_than_a_block(&s, call->first % channels, x, y, done);
    size_t channel = (call->first + done) % channels;
    for (; count - done >= BLOCK; done += BLOCK) {
        vec codes[2];
        scale_block(&s, channel, x + done * size_of(from), codes);
        for (size_t v = 0; v < size_of(to); v++) {
            if (is_long) store_past_cache(y + done * size_of(to) + v * sizeof(vec), codes[v]);
            else store(y + done * size_of(to) + v * sizeof(vec), codes[v]);
        }
        channel += step;
        if (channel >= channels) channel -= channels;
    }
    finish_stores();
    scale_less_than_a_block(&s, channel, x + done * size_of(from), y + done * size_of(to), count - done);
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
