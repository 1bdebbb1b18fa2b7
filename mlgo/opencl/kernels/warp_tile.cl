// The 8 M0 x 8 N0 sums that a warp keeps in registers, and what each data type needs to get them right.

typedef struct {
    Sum4 sums[M0][N0 / 2];
    local uint *exchange;
#if F32
    uint least;  // see split()
#elif QASYMM8  // each operand's sums along K, times the other's zero point
    Sum4 lhs_sums[M0], rhs_sums[N0 / 2];
#endif
} Tile;

INLINE void clear(Tile *tile, local uint *exchange) {
    EACH(i, M0, 1) EACH(j, N0 / 2, 1) tile->sums[i][j] = 0;
    tile->exchange = exchange;
#if F32
    tile->least = UINT_MAX;
#elif QASYMM8
    EACH(i, M0, 1) tile->lhs_sums[i] = 0;
    EACH(j, N0 / 2, 1) tile->rhs_sums[j] = 0;
#endif
}

#define PAIR(words, pair) ((pair) ? (words).hi : (words).lo)

#if F32
// The unit truncates as it adds. So a step starts from zero, takes its small terms first, and is added in float.
INLINE void update(Tile *tile, const Step *step, Job job) {
    Split b[M0];
    EACH(i, M0, 1) b[i] = split(step->lhs[i], &tile->least);
    EACH(j, N0 / 2, 1) {
        Split a[2] = {split(step->rhs[2 * j], &tile->least), split(step->rhs[2 * j + 1], &tile->least)};
        float4 parts[M0];
        EACH(i, M0, 1) parts[i] = 0;
        EACH(term, 3, 1) EACH(pair, 2, 1) EACH(i, M0, 1) {
            uint4 left = term == 1 ? b[i].low : b[i].high;
            parts[i] = mma(term == 0 ? a[pair].low : a[pair].high, PAIR(left, pair), parts[i], tile->exchange);
        }
        EACH(i, M0, 1) tile->sums[i][j] += parts[i];
    }
}

// One more instruction carries a NaN to every row and column of a work-item that met too small a value.
INLINE void settle(Tile *tile, Job job) {
    uint mark = met_underflow(tile->least) ? as_uint(NAN) : 0;
    float4 marks = mma(mark, mark, 0, tile->exchange);
    EACH(i, M0, 1) EACH(j, N0 / 2, 1) tile->sums[i][j] += marks;
}

// One sum by plain multiply-adds, which treat infinities, NaNs and tiny values as the other families do.
INLINE float plain_sum(Source source, Job job, int row, int col) {
    global const Bits *left = source.lhs + row * job.lhs.view.row;
    global const float *right = (global const float *)(source.rhs + strip(job, col) + col % 8 * 4) + col / 8 % 2;
    float sum = 0;
    LOOP(k, job.k, 1) sum += as_float(left[k * job.lhs.view.col]) * right[(k / 16 * 2 + k / 2 % 2) * 128 + k / 4 % 4 * 4 + k % 2 * 2];
    return sum;
}

#else
INLINE void update(Tile *tile, const Step *step, Job job) {
    EACH(pair, 2, 1) {
        uint2 b[M0];
        EACH(i, M0, 1) b[i] = FLIPPED(PAIR(step->lhs[i], pair), job.lhs_flip);
        EACH(j, N0 / 2, 1) EACH(i, M0, 1) tile->sums[i][j] = mma(step->rhs[2 * j + pair], b[i], tile->sums[i][j], tile->exchange);
#if QASYMM8
        EACH(i, M0, 1) tile->lhs_sums[i] = mma(job.rhs_zero * 0x01010101, b[i], tile->lhs_sums[i], tile->exchange);
        EACH(j, N0 / 2, 1) tile->rhs_sums[j] = mma(step->rhs[2 * j + pair], job.lhs_zero * 0x01010101, tile->rhs_sums[j], tile->exchange);
#endif
    }
}

INLINE void settle(Tile *tile, Job job) {
#if QASYMM8  // sum (a - za)(b - zb) = sum ab - zb sum a - za sum b + K za zb
    uint padding = (count_turns(job) * TURN_VALUES - job.k) * (job.lhs_flip & 0xff);  // its zeros were flipped too
    uint both = SLICE ? 0 : (job.k * job.lhs_zero + padding) * job.rhs_zero;
    EACH(i, M0, 1) EACH(j, N0 / 2, 1) tile->sums[i][j] += both - tile->lhs_sums[i].xyxy - tile->rhs_sums[j].xxzz;
#endif
}
#endif
