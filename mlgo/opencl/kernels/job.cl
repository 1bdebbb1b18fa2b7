// All that one call tells the kernels, beside its buffers. layout.py mirrors it, and explains each field.

typedef struct { int offset, period, outer, inner, row, col; } View;
typedef struct { View view; int blocks, pitch, rows; } Operand;

enum { NO_BIAS, REAL_BIAS, INTEGER_BIAS };
enum { NO_ACTIVATION, RELU, RELU6, GELU, SILU };
enum { SUMS, SUMS_AS_BYTES, REALS, REALS_AS_BYTES };

typedef struct {
    int m, n, k, b;
    Operand lhs, rhs;
    View out;
    int bias, bias_offset, bias_stride, activation;
    uint lhs_zero, rhs_zero, lhs_flip, rhs_flip;
    int result, out_zero, out_flip, multiplier, shift, per_column;
    float scale, inverse_out_scale;
} Job;

// Where a batch's matrix starts.
INLINE int origin(View view, int batch) {
    if (batch < view.period) return view.offset + batch * view.inner;  // which spares a division
    return view.offset + batch / view.period * view.outer + batch % view.period * view.inner;
}

// Whether rows of `length` values can be moved in aligned runs of `unit`, which is a power of two.
INLINE bool is_aligned(View view, int length, int unit) {
    return unit == 1 || (view.col == 1 && ((view.offset | view.outer | view.inner | view.row | length) & unit - 1) == 0);
}

// A signed byte is read with its top bit flipped, which makes it unsigned and adds 128, as its zero point has had.
#if QASYMM8
#define FLIPPED(bits, flip) ((bits) ^ (flip))
#else
#define FLIPPED(bits, flip) (bits)
#endif
