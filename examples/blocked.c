// C = A B in float, all row-major, for blocks of ROWS x COLUMNS. Build it once for each block size.
// A block's sums stay in registers. Any m will do, but n must be a multiple of COLUMNS.

static inline void block(int rows, int n, int k, const float *a, const float *b, float *c) {
    float sums[ROWS][COLUMNS] = {{0}};
    for (int depth = 0; depth < k; depth++, b += n)
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < COLUMNS; column++)
                sums[row][column] += a[(long)row * k + depth] * b[column];
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < COLUMNS; column++)
            c[(long)row * n + column] = sums[row][column];
}

void gemm(int m, int n, int k, const float *a, const float *b, float *c) {
    for (int left = 0; left < n; left += COLUMNS) {
        long top = 0;
        for (; top + ROWS <= m; top += ROWS)
            block(ROWS, n, k, a + top * k, b + left, c + top * n + left);
        for (; top < m; top++)
            block(1, n, k, a + top * k, b + left, c + top * n + left);
    }
}
