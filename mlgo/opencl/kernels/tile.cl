// The M0 x N0 sums that a work-item keeps in registers, and how they reach the output.

typedef VECTOR(Sum, N0) SumRow;

typedef struct {
    SumRow sums[M0];
#if QASYMM8  // each operand's sums along K, for the other's zero point
    Sum lhs_sums[M0];
    SumRow rhs_sums;
#endif
} Tile;

INLINE void clear(Tile *tile) {
    EACH(i, M0, 1) tile->sums[i].v = 0;
#if QASYMM8
    EACH(i, M0, 1) tile->lhs_sums[i] = 0;
    tile->rhs_sums.v = 0;
#endif
}

// Add the outer product of a column of the left operand and a row of the right.
INLINE void update(Tile *tile, const Lane a[M0], const Row *b) {
#if FOLD == 4
    EACH(i, M0, 1) EACH(j, N0, 1) tile->sums[i].s[j] = dot4(a[i], b->s[j], tile->sums[i].s[j]);
    EACH(i, M0, 1) tile->lhs_sums[i] = dot4(a[i], 0x01010101u, tile->lhs_sums[i]);
    EACH(j, N0, 1) tile->rhs_sums.s[j] = dot4(b->s[j], 0x01010101u, tile->rhs_sums.s[j]);
#else
    EACH(i, M0, 1) tile->sums[i].v += a[i] * b->v;
#if QASYMM8
    EACH(i, M0, 1) tile->lhs_sums[i] += a[i];
    tile->rhs_sums.v += b->v;
#endif
#endif
}

// Leave in `sums` this slice's whole share of the result.
INLINE void settle(Tile *tile, Job job, int slice) {
#if QASYMM8  // sum (a - za)(b - zb) = sum ab - zb sum a - za sum b + K za zb
    Sum za = job.lhs_zero, zb = job.rhs_zero, both = slice ? 0 : job.k * za * zb;
    EACH(i, M0, 1) tile->sums[i].v += both - zb * tile->lhs_sums[i] - za * tile->rhs_sums.v;
#endif
}

INLINE void store(const Tile *tile, Target target, Job job, int row, int col) {
    if (is_bare(job) && is_aligned(job.out, 0, OUT_UNIT) && row + M0 <= job.m && col + N0 <= job.n) {
        global Output *out = target.out + (target.origin + row * job.out.row + col * job.out.col);
        EACH(i, M0, 1) EACH(j, N0, OUT_UNIT) {
            Sums unit;
            EACH(u, OUT_UNIT, 1) unit.s[u] = tile->sums[i].s[j + u];
            WRITE(OUT_UNIT, out + i * job.out.row + j * (OUT_UNIT > 1 ? 1 : job.out.col), unit.v);
        }
        return;
    }
    Sums units[N0 / OUT_UNIT][M0];  // a copy, since indexing `tile` at run time would take it out of registers
    EACH(i, M0, 1) EACH(j, N0, 1) units[j / OUT_UNIT][i].s[j % OUT_UNIT] = tile->sums[i].s[j];
    LOOP(j, min(N0, job.n - col), OUT_UNIT) {
        Columns columns = read_columns(target, job, col + j, job.n - col - j);
        LOOP(i, min(M0, job.m - row), 1) emit(target, job, &columns, row + i, col + j, job.n - col - j, units[j / OUT_UNIT][i]);
    }
}

// Add up the tiles of a work-group's slices of K, PASS_ROWS rows at a time, and store the totals.
// Each total is summed by one work-item in slice order, so it has the same bits on every run.
INLINE void reduce(const Tile *tile, local Sum *shares, Target target, Job job, int row, int col, int3 group) {
    int tiles = group.x * group.y, slice = get_local_id(2);
    int pitch = tiles * group.z + tiles % 32;  // padded, so that a warp's slices read different banks
    shares += get_local_id(1) * group.x + get_local_id(0);
    EACH(first, M0, PASS_ROWS) {
        int count = (M0 - first < PASS_ROWS ? M0 - first : PASS_ROWS) * N0;
        if (first) barrier(CLK_LOCAL_MEM_FENCE);
        EACH(e, PASS_ROWS * N0, 1)
            if (e < count) shares[e * pitch + slice * tiles] = tile->sums[first + e / N0].s[e % N0];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint e = slice; e < count; e += group.z) {
            int i = row + first + e / N0, j = col + e % N0;
            if (i >= job.m || j >= job.n) continue;
            Sums total = {.v = 0};
            for (int z = 0; z < group.z; z++) total.s[0] += shares[e * pitch + z * tiles];
            if (is_bare(job)) {
                WRITE(1, target.out + (target.origin + i * job.out.row + j * job.out.col), total.s[0]);
            } else {
                Columns column = read_columns(target, job, j, 1);
                emit(target, job, &column, i, j, 1, total);
            }
        }
    }
}

// Every work-item of a group that splits K must come here.
INLINE void finish(Tile *tile, local void *scratch, Target target, Job job, int3 group) {
    int row = get_global_id(1) * M0, col = get_global_id(0) * N0;
    settle(tile, job, SPLIT ? get_local_id(2) : 0);
    if (SPLIT && group.z > 1) reduce(tile, scratch, target, job, row, col, group);
    else store(tile, target, job, row, col);
}
