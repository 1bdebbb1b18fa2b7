// The 16 x WIDTH sums that each warp of a group keeps in registers, and what each data type needs to get them right.

#define SUMS_EACH (WIDTH / 2)  // in a work-item

typedef struct {
    Sum sums[SUMS_EACH];
#if F32
    float step_sums[SUMS_EACH];
    uint least;  // see split()
#elif QASYMM8
    uint row_sums[2];
#endif
} Tile;

INLINE void clear(Tile *tile) {
    EACH(i, SUMS_EACH, 1) tile->sums[i] = 0;
#if F32
    EACH(i, SUMS_EACH, 1) tile->step_sums[i] = 0;
    tile->least = UINT_MAX;
#elif QASYMM8
    tile->row_sums[0] = tile->row_sums[1] = 0;
#endif
}

// A step is four instructions deep. This is the A of number i, from the 16 lines at `rows`.
INLINE uint4 read_fragment(uint rows, int i) {
    return load_fragment(rows + 128 * (LANE % 16) + 16 * ((2 * i + LANE / 16) ^ LANE % 8));
}

#if F32
// The units truncate as they add. So a step starts from zero, takes its small terms first, and is added in float.
INLINE void update(Tile *tile, uint rows, uint weights, Job job) {
    ulong high = describe(weights, 2048), low = high + 64;
    uint4 bits[4];
    Split a[4];
    EACH(i, 4, 1) bits[i] = read_fragment(rows, i);
    EACH(i, 4, 1) {  // each is split while the units work on the one before
        a[i] = split(bits[i], &tile->least);
        a[i].high = pinned(a[i].high), a[i].low = pinned(a[i].low);
        if (i == 0) begin_products(tile->step_sums);
        else continue_products();
        wgmma(tile->step_sums, a[i].low, high + 2 * i, i), wgmma(tile->step_sums, a[i].high, low + 2 * i, 1);
    }
    EACH(i, 4, 1) wgmma(tile->step_sums, a[i].high, high + 2 * i, 1);
    finish_products(tile->step_sums);
    EACH(i, SUMS_EACH, 1) tile->sums[i] += tile->step_sums[i];
}

// Four neighbouring work-items have the same two rows, and each has seen a quarter of their values.
INLINE void settle(Tile *tile, Job job) {
    EACH(bit, 2, 1) tile->least = min(tile->least, from_lane(tile->least, LANE ^ 1 << bit));
    if (met_underflow(tile->least)) EACH(i, SUMS_EACH, 1) tile->sums[i] = NAN;
}

// One sum by plain multiply-adds, which treat infinities, NaNs and tiny values as the other families do.
INLINE float plain_sum(Share share, Job job, int row, int col) {
    float sum = 0;
    LOOP(k, job.k, 1) sum += as_float(share.lhs[row * job.lhs.view.row + k]) * unpacked(share.rhs, job, col, k);
    return sum;
}

#else
INLINE void update(Tile *tile, uint rows, uint weights, Job job) {
    uint4 a[4];
    EACH(i, 4, 1) a[i] = read_fragment(rows, i);
    EACH(i, 4, 1) a[i] = pinned(FLIPPED(a[i], job.lhs_flip));
    begin_products(tile->sums);
    EACH(i, 4, 1) wgmma(tile->sums, a[i], describe(weights, 1024) + 2 * i, 1);
#if QASYMM8
    EACH(i, 4, 1) {
        tile->row_sums[0] = add_bytes(a[i].x, add_bytes(a[i].z, tile->row_sums[0]));
        tile->row_sums[1] = add_bytes(a[i].y, add_bytes(a[i].w, tile->row_sums[1]));
    }
#endif
    finish_products(tile->sums);
}

INLINE void settle(Tile *tile, Job job) {
#if QASYMM8  // sum (a - za)(b - zb) = sum ab - zb sum a + (K za zb - za sum b). The last is in column_offsets().
    EACH(bit, 2, 1) EACH(h, 2, 1) tile->row_sums[h] += from_lane(tile->row_sums[h], LANE ^ 1 << bit);
    EACH(i, SUMS_EACH, 1) tile->sums[i] -= job.rhs_zero * tile->row_sums[i / 2 % 2];
#endif
}
#endif

#if QASYMM8
INLINE uint4 column_offsets(Share share, Job job, int col) {
    uint4 column_sums = share.rhs[step_start(job, count_steps(job), 0) + col / 4];
    uint padding = (count_steps(job) * STEP_VALUES - job.k) * (job.lhs_flip & 0xff);  // its zeros were flipped too
    return (job.k * job.lhs_zero + padding) * job.rhs_zero - job.lhs_zero * column_sums;
}
#endif
