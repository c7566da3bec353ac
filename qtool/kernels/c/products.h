/* numerics/products.py. Two rows share each lane, as a pair of int16, so that one multiplication serves both. */

/* A tile's sums stay in eight registers, and a strip in the first cache. The strips take 80 kB of the stack at most. */
enum { TILE_ROWS = 4, TILE_VECTORS = 2, STRIP_WIDTH = LANES < 4 ? 4 : TILE_VECTORS * LANES, PAIRS = 128, STRIPS = 4 };

typedef struct {
    const int16_t *values, *end; /* `end` is that of the whole array */
    size_t rows, width;
} matrix;

typedef int32_t strip[PAIRS][STRIP_WIDTH];

/* Columns beyond the width hold whatever follows in memory, and their sums are never stored. */
INLINE vec load_codes(matrix from, size_t row, size_t column) {
    size_t start = row * from.width + column, count = (size_t)(from.end - from.values);
    if (row >= from.rows || start >= count) return splat(0);
    if (start + LANES <= count) return load_i16(from.values + start);
    int16_t padded[LANES] = {0};
    memcpy(padded, from.values + start, (count - start) * sizeof *padded);
    return load_i16(padded);
}

static void pack_strip(matrix from, size_t first_row, size_t pairs, size_t first_column, strip to) {
    for (size_t pair = 0, row = first_row; pair < pairs; pair++, row += 2) {
        for (size_t lane = 0; lane < STRIP_WIDTH; lane += LANES) {
            vec even = load_codes(from, row, first_column + lane), odd = load_codes(from, row + 1, first_column + lane);
            store(&to[pair][lane], bit_or(bit_and(even, splat(0xFFFF)), shift_left(odd, splat(16))));
        }
    }
}

/* Adds the products of a few columns of `left` and of `right` to `rows` by `columns` sums. */
INLINE void add_tile(const int32_t *left, const int32_t *right, size_t pairs, int32_t *sums, size_t stride, size_t rows,
                     size_t columns) {
    vec tile[TILE_ROWS][TILE_VECTORS];
    for (size_t r = 0; r < TILE_ROWS; r++) {
        for (size_t v = 0; v < TILE_VECTORS; v++) tile[r][v] = splat(0);
    }
    for (size_t pair = 0; pair < pairs; pair++, left += STRIP_WIDTH, right += STRIP_WIDTH) {
        for (size_t r = 0; r < TILE_ROWS; r++) {
            for (size_t v = 0; v < TILE_VECTORS; v++) {
                tile[r][v] = add_i32(tile[r][v], pair_products(splat(left[r]), load(right + v * LANES)));
            }
        }
    }
    uint32_t found[TILE_ROWS][TILE_VECTORS * LANES];
    for (size_t r = 0; r < TILE_ROWS; r++) {
        for (size_t v = 0; v < TILE_VECTORS; v++) store(&found[r][v * LANES], tile[r][v]);
    }
    for (size_t r = 0; r < rows; r++, sums += stride) {
        for (size_t c = 0; c < columns; c++) sums[c] = (int32_t)((uint32_t)sums[c] + found[r][c]);
    }
}

/* Of the first `leading` columns with all. Below the diagonal, only the strips that touch it are computed. */
static void add_upper_products(matrix from, size_t leading, int32_t *sums) {
    _Alignas(CACHE_LINE) strip lefts[STRIPS], right;
    for (size_t top = 0; top < leading; top += STRIPS * STRIP_WIDTH) {
        size_t bottom = smaller(top + STRIPS * STRIP_WIDTH, leading);
        for (size_t row = 0; row < from.rows; row += 2 * PAIRS) {
            size_t pairs = smaller(PAIRS, (from.rows - row + 1) / 2);
            for (size_t j = top; j < from.width; j += STRIP_WIDTH) {
                int32_t(*packed)[STRIP_WIDTH] = j < bottom ? lefts[(j - top) / STRIP_WIDTH] : right;
                pack_strip(from, row, pairs, j, packed);
                for (size_t i = top; i < smaller(bottom, j + STRIP_WIDTH); i += TILE_ROWS) {
                    const int32_t *left = &lefts[(i - top) / STRIP_WIDTH][0][i % STRIP_WIDTH];
                    for (size_t c = 0; c < STRIP_WIDTH && j + c < from.width; c += TILE_VECTORS * LANES) {
                        add_tile(left, &packed[0][c], pairs, sums + i * from.width + j + c, from.width,
                                 smaller(TILE_ROWS, bottom - i), smaller(TILE_VECTORS * LANES, from.width - j - c));
                    }
                }
            }
        }
    }
}

static void mirror(int32_t *sums, size_t size, size_t stride) {
    enum { SIDE = 16 }; /* of a square whose rows and columns both stay in the cache */
    for (size_t top = 0; top < size; top += SIDE) {
        for (size_t j = 0; j < smaller(top + SIDE, size); j++) {
            for (size_t i = top > j ? top : j; i < smaller(top + SIDE, size); i++) {
                sums[i * stride + j] = sums[j * stride + i];
            }
        }
    }
}

/* `inner` is the width, and `first` the leading columns. The sums must start at zero; their count gives the groups. */
static void column_products(const kernel_call *call) {
    const int16_t *values = call->arrays[0].data, *end = values + call->arrays[0].count;
    int32_t *sums = call->arrays[1].data;
    size_t width = call->inner, leading = smaller(call->first, width);
    size_t groups = leading ? call->arrays[1].count / width / leading : 0;
    for (size_t group = 0; group < groups; group++, sums += leading * width) {
        size_t rows = call->arrays[0].count / groups / width;
        add_upper_products((matrix){values + group * rows * width, end, rows, width}, leading, sums);
        mirror(sums, leading, width);
    }
}
