// C = A B in float, all row-major, in blocks of rows x columns. If `transposed`, B is stored as n x k.
// A block's sums stay in registers. Any m will do, but n must be a multiple of the columns.

#define INLINE static inline __attribute__((always_inline))

INLINE void block(int rows, int columns, int transposed, int n, int k, const float *a, const float *b, float *c) {
    float sums[4][32];
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            sums[row][column] = 0;
    for (long depth = 0; depth < k; depth++)
        for (long row = 0; row < rows; row++)
            for (long column = 0; column < columns; column++)
                sums[row][column] += a[row * k + depth] * b[transposed ? column * k + depth : depth * n + column];
    for (long row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            c[row * n + column] = sums[row][column];
}

INLINE void blocks(int rows, int columns, int transposed, int m, int n, int k, const float *a, const float *b, float *c) {
    for (long left = 0; left < n; left += columns) {
        const float *panel = b + (transposed ? left * k : left);
        long top = 0;
        for (; top + rows <= m; top += rows)
            block(rows, columns, transposed, n, k, a + top * k, panel, c + top * n + left);
        for (; top < m; top++)
            block(1, columns, transposed, n, k, a + top * k, panel, c + top * n + left);
    }
}

// Each variant is compiled with its block's sides as constants.
#define VARIANT(ROWS, COLUMNS, TRANSPOSED)                                 \
    if (rows == ROWS && columns == COLUMNS && !transposed == !TRANSPOSED) \
        blocks(ROWS, COLUMNS, TRANSPOSED, m, n, k, a, b, c);
#define NARROW(ROWS, COLUMNS) VARIANT(ROWS, COLUMNS, 0) VARIANT(ROWS, COLUMNS, 1)
#define WIDTHS(ROWS) NARROW(ROWS, 4) VARIANT(ROWS, 16, 0) VARIANT(ROWS, 32, 0)

void gemm(int rows, int columns, int transposed, int m, int n, int k, const float *a, const float *b, float *c) {
    NARROW(4, 1) WIDTHS(1) WIDTHS(2) WIDTHS(4)
}
