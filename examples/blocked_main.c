// Uses the header that blocked.py gives: m, n, k and the layout in, a block size out.
//
//     cc -O3 -march=native -I. examples/blocked_main.c -o product && ./product 50 64 128 0

#include <stdio.h>
#include <stdlib.h>

#include "blocked.c"
#include "pick.h"

int main(int count, char **arguments) {
    if (count != 5) return puts("usage: product M N K TRANSPOSED"), 2;
    const int m = atoi(arguments[1]), n = atoi(arguments[2]), k = atoi(arguments[3]);
    const int transposed = atoi(arguments[4]);
    float *a = malloc(sizeof(float) * m * k), *b = malloc(sizeof(float) * k * n), *c = calloc((size_t)m * n, sizeof(float));
    for (long i = 0; i < (long)m * k; i++) a[i] = 1;
    for (long i = 0; i < (long)k * n; i++) b[i] = 2;

    const struct pick_config *config = &pick_configs[pick(m, n, k, transposed)];
    gemm(config->rows, config->columns, transposed, m, n, k, a, b, c);

    printf("blocks of %d x %d; the last value is %g\n", config->rows, config->columns, c[(long)m * n - 1]);
    free(a), free(b), free(c);
}
