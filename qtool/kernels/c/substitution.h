/* numerics/substitution.py. Each row depends on the rows above it, so NumPy needs several calls for each.
 *
 * A call holds a stack of matrices with `first` rows of `inner` values.
 */

enum { MOST_ROWS = 64 };

typedef float block_row[BLOCK];

/* Lanes beyond `count` hold zero. */
INLINE void read_row(block_row to, const float *from, size_t count) {
    if (count == BLOCK) memcpy(to, from, sizeof(block_row));
    else memcpy(memset(to, 0, sizeof(block_row)), from, count * sizeof *from);
}

/* Adds the first `count` rows to `sum`, each times its share, in order. */
INLINE void add_shares(block_row sum, const float *shares, block_row *rows, size_t count) {
    vec totals[UNROLL];
    for (size_t v = 0; v < UNROLL; v++) totals[v] = load(sum + v * LANES);
    for (size_t row = 0; row < count; row++) {
        for (size_t v = 0; v < UNROLL; v++) {
            totals[v] = add_f32(totals[v], mul_f32(splat_f32(shares[row]), load(rows[row] + v * LANES)));
        }
    }
    for (size_t v = 0; v < UNROLL; v++) store(sum + v * LANES, totals[v]);
}

static void round_with_feedback(const kernel_call *call) {
    const kernel_array *arrays = call->arrays;
    const float *wanted = arrays[0].data, *sizes = arrays[1].data, *shares = arrays[2].data;
    const float *lows = arrays[3].data, *highs = arrays[4].data;
    float *codes = arrays[5].data, *errors = arrays[6].data;
    size_t steps = call->first, width = call->inner;
    if (!steps || steps > MOST_ROWS) return;
    size_t matrices = smaller(smaller(arrays[0].count / steps, arrays[3].count) / width, arrays[2].count / steps / steps);
    for (size_t index = 0; index < matrices; index++, shares += steps * steps) {
        for (size_t column = 0; column < width; column += BLOCK) {
            size_t count = smaller(BLOCK, width - column), at = index * steps * width + column;
            block_row missed[MOST_ROWS], low, high, aim, value, size, code;
            read_row(low, lows + index * width + column, count), read_row(high, highs + index * width + column, count);
            for (size_t step = 0; step < steps; step++, at += width) {
                read_row(aim, errors + at, count), read_row(value, wanted + at, count), read_row(size, sizes + at, count);
                add_shares(aim, shares + step * steps, missed, step);
                for (size_t i = 0; i < BLOCK; i += LANES) {
                    vec within = clamp_f32(div_f32(load(aim + i), load(size + i)), load(low + i), load(high + i));
                    vec rounded = to_f32(round_even_to_i32(within));
                    store(code + i, rounded);
                    store(missed[step] + i, sub_f32(load(value + i), mul_f32(rounded, load(size + i))));
                }
                memcpy(codes + at, code, count * sizeof *codes);
                memcpy(errors + at, missed[step], count * sizeof *errors);
            }
        }
    }
}

/* Takes square matrices. Only the upper triangle of the input is used. The inverses must start at zero. */
static void factor_and_invert(const kernel_call *call) {
    const float *matrix = call->arrays[0].data;
    float *lower = call->arrays[1].data, *inverse = call->arrays[2].data;
    size_t size = call->first, area = size * size;
    if (!size || size > MOST_ROWS) return;
    for (size_t left = call->arrays[0].count / area; left; left--, matrix += area, lower += area, inverse += area) {
        float rows[MOST_ROWS][MOST_ROWS];
        for (size_t i = 0; i < size; i++) memcpy(rows[i], matrix + i * size, size * sizeof *matrix);
        for (size_t step = 0; step < size; step++) {
            float *row = rows[step], *solved = inverse + step * size, root = sqrtf(row[step]);
            solved[step] = 1;
            for (size_t j = 0; j < step; j++) lower[j * size + step] = 0;
            for (size_t j = step; j < size; j++) lower[j * size + step] = row[j] /= root;
            for (size_t j = 0; j <= step; j++) solved[j] /= root;
            for (size_t i = step + 1; i < size; i++) {
                float share = row[i];
                for (size_t j = i; j < size; j++) rows[i][j] -= share * row[j];
                for (size_t j = 0; j <= step; j++) inverse[i * size + j] -= share * solved[j];
            }
        }
    }
}
