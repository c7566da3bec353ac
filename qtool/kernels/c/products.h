/* numerics/products.py. Two rows share each lane, as a pair of int16, so that one multiplication serves both. */

/* A tile's sums stay in eight registers, and two strips in the first cache. */
enum { TILE_ROWS = 4, TILE_VECTORS = 2, STRIP_WIDTH = LANES < 4 ? 4 : TILE_VECTORS * LANES, PAIRS = 128 };

typedef struct {
    const int16_t *values, *end; /* `end` is that of the whole array */
    size_t rows, width;
} matrix;

/* GCC copies a `vec` accumulator on every step, since its declared lanes are not those of the addition. */
#ifdef __GNUC__
typedef uint32_t accumulator __attribute__((vector_size(sizeof(vec))));
#else
typedef uint32_t accumulator;
#endif

/* The spare row keeps strips from all falling into the same sets of the cache. */
typedef int32_t strip[PAIRS + 1][STRIP_WIDTH];

/* NULL unless the workspace holds so many. */
static strip *strips_in(const kernel_array *workspace, size_t count) {
    if (workspace->count * workspace->item_size < CACHE_LINE + count * sizeof(strip)) return NULL;
    return (strip *)((char *)workspace->data + -(uintptr_t)workspace->data % CACHE_LINE);
}

/* Columns beyond the width hold whatever follows in memory, and their sums are never stored. */
INLINE vec load_codes(matrix from, size_t row, size_t column) {
    size_t start = row * from.width + column, count = (size_t)(from.end - from.values);
    if (row >= from.rows || start >= count) return splat(0);
    if (start + LANES <= count) return load_i16(from.values + start);
    int16_t padded[LANES] = {0};
    memcpy(padded, from.values + start, (count - start) * sizeof *padded);
    return load_i16(padded);
}

/* Fills `count` strips from `row` on. Returns how many pairs each holds. */
static size_t pack_strips(matrix from, size_t row, size_t count, strip *to) {
    size_t pairs = smaller(PAIRS, (from.rows - row + 1) / 2);
    for (size_t pair = 0; pair < pairs; pair++, row += 2) {
        for (size_t s = 0, column = 0; s < count; s++, column += STRIP_WIDTH) {
            for (size_t lane = 0; lane < STRIP_WIDTH; lane += LANES) {
                vec even = load_codes(from, row, column + lane), odd = load_codes(from, row + 1, column + lane);
                store(&to[s][pair][lane], bit_or(bit_and(even, splat(0xFFFF)), shift_left(odd, splat(16))));
            }
        }
    }
    return pairs;
}

/* Only the first `count` lanes exist in memory. Sums wrap around. */
INLINE void add_lanes(int32_t *sums, vec more, size_t count) {
    if (count >= LANES) {
        store(sums, add_i32(load(sums), more));
        return;
    }
    uint32_t lanes[LANES];
    store(lanes, more);
    for (size_t lane = 0; lane < count; lane++) sums[lane] = (int32_t)((uint32_t)sums[lane] + lanes[lane]);
}

/* Adds the products of a few columns of `left` and of `right` to `rows` by `columns` sums. */
INLINE void add_tile(const int32_t *left, const int32_t *right, size_t pairs, int32_t *sums, size_t stride, size_t rows,
                     size_t columns) {
    accumulator tile[TILE_ROWS][TILE_VECTORS] = {0};
    for (size_t pair = 0; pair < pairs; pair++, left += STRIP_WIDTH, right += STRIP_WIDTH) {
        for (size_t r = 0; r < TILE_ROWS; r++) {
            for (size_t v = 0; v < TILE_VECTORS; v++) {
                tile[r][v] += (accumulator)pair_products(splat(left[r]), load(right + v * LANES));
            }
        }
    }
    accumulator found[TILE_ROWS][TILE_VECTORS]; /* indexing `tile` by a variable would keep it in memory */
    for (size_t r = 0; r < TILE_ROWS; r++) {
        for (size_t v = 0; v < TILE_VECTORS; v++) found[r][v] = tile[r][v];
    }
    for (size_t r = 0; r < smaller(TILE_ROWS, rows); r++) {
        for (size_t v = 0, c = 0; v < TILE_VECTORS && c < columns; v++, c += LANES) {
            add_lanes(sums + r * stride + c, (vec)found[r][v], columns - c);
        }
    }
}

/* Of the first `leading` columns with all. Below the diagonal, only the strips that touch it are computed. */
static void add_upper_products(strip *strips, size_t pairs, size_t leading, size_t width, int32_t *sums) {
    for (size_t top = 0; top < leading; top += STRIP_WIDTH) {
        for (size_t j = top; j < width; j += TILE_VECTORS * LANES) {
            const int32_t *right = &strips[j / STRIP_WIDTH][0][j % STRIP_WIDTH];
            for (size_t i = top; i < smaller(top + STRIP_WIDTH, leading); i += TILE_ROWS) {
                const int32_t *left = &strips[top / STRIP_WIDTH][0][i - top];
                add_tile(left, right, pairs, sums + i * width + j, width, leading - i, width - j);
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
    size_t width = call->inner, leading = smaller(call->first, width), count = (width + STRIP_WIDTH - 1) / STRIP_WIDTH;
    size_t groups = leading ? call->arrays[1].count / width / leading : 0;
    strip *strips = groups ? strips_in(&call->arrays[2], count) : NULL;
    for (size_t group = 0; strips && group < groups; group++, sums += leading * width) {
        size_t rows = call->arrays[0].count / groups / width;
        matrix from = {values + group * rows * width, end, rows, width};
        for (size_t row = 0; row < rows; row += 2 * PAIRS) {
            add_upper_products(strips, pack_strips(from, row, count, strips), leading, width, sums);
        }
        mirror(sums, leading, width);
    }
}
