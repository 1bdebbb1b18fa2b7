// How finished sums become output, in every family: a scale, a bias, an activation and then the output's type.
// All are chosen at run time, so that none costs a build. Sums arrive in units of OUT_UNIT along a row.

#define Reals VEC(float, OUT_UNIT)
#define Ints VEC(int, OUT_UNIT)
#define Longs VEC(long, OUT_UNIT)
#define CLAMP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))  // a NaN stays one

// A bias stays in whole words until it is used, so that a GPU need not wait for it where it is read.
#if F16
#define Bias ushort
#define FROM_HALVES(w, p) JOIN(vloada_half, w)(0, (const half *)(p))
#define REAL(bias) FROM_HALVES(OUT_UNIT, (bias).s)
#else
#define Bias uint
#define REAL(bias) AS(float, OUT_UNIT)((bias).v)
#endif
#define BIASES_PER_WORD (4 / (int)sizeof(Bias))

// Only warp groups use the workspace, for sums that are not finished yet.
#define TARGET_ARGUMENTS global Output *restrict out, global const Bias *bias, global const float *scales, global uint *workspace
#define TARGET(batch) (Target){out, bias, scales, origin(job.out, batch)}

typedef struct { global Output *out; global const Bias *bias; global const float *scales; int origin; } Target;
typedef VECTOR(Sum, OUT_UNIT) Sums;
typedef struct { VECTOR(uint, OUT_UNIT) bias; VECTOR(float, OUT_UNIT) scale; } Columns;  // what all the rows of a unit share

// x times the normal distribution function, whose tail is formula 26.2.19 of Abramowitz and Stegun.
INLINE Reals gelu(Reals x) {
    Reals size = AS(float, OUT_UNIT)(AS(int, OUT_UNIT)(x) & 0x7fffffff);
    size = size > 16.0f ? 16.0f : size;
    Reals p = 5.3829750e-6f * size + 4.8890636e-5f;
    p = ((((p * size + 3.8003575e-5f) * size + 3.2776263e-3f) * size + 2.1141006e-2f) * size + 4.9867347e-2f) * size + 1.0f;
    EACH(squarings, 4, 1) p *= p;
    return (x < 0.0f ? 0.0f : x) - 0.5f * size / p;
}

// x / (1 + e^-x), with e^-x as 2^whole * 2^part. A CPU's own exp() is a call, several times as slow.
INLINE Reals silu(Reals x) {
    Reals power = CLAMP(-M_LOG2E_F * x, -126.0f, 128.0f);
    Ints biased = CONVERT(int, OUT_UNIT)(power + 127.5f);
    Reals t = (power - CONVERT(float, OUT_UNIT)(biased - 127)) * M_LN2_F, series = 1.0f;
    EACH(term, 6, 1) series = 1.0f + series * t * (1.0f / (6 - term));
    return x / (1.0f + series * AS(float, OUT_UNIT)(biased << 23));
}

INLINE Reals activate(Reals x, int activation) {
    if (activation == RELU) return x < 0.0f ? 0.0f : x;
    if (activation == RELU6) return CLAMP(x, 0.0f, 6.0f);
    if (activation == GELU) return gelu(x);
    if (activation == SILU) return silu(x);
    return x;
}

// Whether the sums are the output as they stand.
INLINE bool is_bare(Job job) {
    return job.bias == NO_BIAS && job.activation == NO_ACTIVATION && job.result == SUMS;
}

// For `count` columns from `col`; as everywhere below, a count above OUT_UNIT means a whole unit.
INLINE Columns read_columns(Target target, Job job, int col, int count) {
    Columns columns = {{.v = 0}, {.v = 1}};
    if (job.bias != NO_BIAS) {
        global const Bias *first = target.bias + job.bias_offset + col * job.bias_stride;
        if (OUT_UNIT > 1 && count >= OUT_UNIT && job.bias_stride == 1 && job.bias_offset % OUT_UNIT == 0)
            EACH(w, OUT_UNIT / BIASES_PER_WORD, 1) columns.bias.s[w] = ((global const uint *)first)[w];
        else EACH_BELOW(u, OUT_UNIT, count)
            columns.bias.s[u / BIASES_PER_WORD] |= (uint)first[u * job.bias_stride] << 16 * (u % BIASES_PER_WORD);
    }
#if QASYMM8
    if (job.per_column && count >= OUT_UNIT) columns.scale.v = *(global const Reals *)(target.scales + col);
    else if (job.per_column) EACH_BELOW(u, OUT_UNIT, count) columns.scale.s[u] = target.scales[col + u];
#endif
    return columns;
}

INLINE void emit(Target target, Job job, const Columns *columns, int row, int col, int count, Sums sums) {
    int at = target.origin + row * job.out.row + col * job.out.col;
    bool whole = count >= OUT_UNIT && is_aligned(job.out, 0, OUT_UNIT);
#if QASYMM8
    Longs exact = AS_LONGS(OUT_UNIT, sums.v);  // a sum and its bias together may not fit an int32
    if (job.bias == INTEGER_BIAS) exact += CONVERT(long, OUT_UNIT)(AS(int, OUT_UNIT)(columns->bias.v));
    Ints steps = 0;
    if (job.result == SUMS) {
        sums.v = AS(uint, OUT_UNIT)(CONVERT(int, OUT_UNIT)(CLAMP(exact, (long)INT_MIN, (long)INT_MAX)));
    } else if (job.result == SUMS_AS_BYTES) {
        Longs halves = exact * job.multiplier >> (job.shift - 1);  // to add half before the shift could overflow
        steps = CONVERT(int, OUT_UNIT)(CLAMP(((halves + 1) >> 1) + job.out_zero, 0L, 255L));
    } else {
        Reals real = CONVERT(float, OUT_UNIT)(exact) * (columns->scale.v * job.scale);
        real = activate(job.bias == REAL_BIAS ? real + REAL(columns->bias) : real, job.activation);
        sums.v = AS(uint, OUT_UNIT)(real);
        steps = CONVERT(int, OUT_UNIT)(CLAMP(real * job.inverse_out_scale + (job.out_zero + 0.5f), 0.0f, 255.0f));
    }
    if (job.result == SUMS_AS_BYTES || job.result == REALS_AS_BYTES) {
        global uchar *out = (global uchar *)target.out + at;
        VECTOR(uchar, OUT_UNIT) bytes = {CONVERT(uchar, OUT_UNIT)(steps ^ job.out_flip)};
        if (whole) *(global VEC(uchar, OUT_UNIT) *)out = bytes.v;
        else EACH_BELOW(u, OUT_UNIT, count) out[u * job.out.col] = bytes.s[u];
        return;
    }
#else
    if (job.bias != NO_BIAS) sums.v += REAL(columns->bias);
    sums.v = activate(sums.v, job.activation);
#endif
    if (whole) WRITE(OUT_UNIT, target.out + at, sums.v);
    else EACH_BELOW(u, OUT_UNIT, count) WRITE(1, target.out + at + u * job.out.col, sums.s[u]);
}
