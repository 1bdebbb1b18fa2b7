// The multiply whose work-group shares each panel through local memory.
//
// There are two pairs of panels. While one is multiplied, the next is on its way from global memory, so
// a stage needs one barrier and no load is waited for. Each slice takes its own part of a panel's depth.

#define SLICE_DEPTH (DEPTH / SLICES)
#define RHS_PANEL (DEPTH * LHS_PITCH)
#define PAIR (DEPTH * (LHS_PITCH + RHS_PITCH))

INLINE void fetch(lhs_Share *left, rhs_Share *right, lhs_Source lhs, rhs_Source rhs, Job job, int stage, bool careful) {
    lhs_fetch(left, lhs, job, stage, careful);
    rhs_fetch(right, rhs, job, stage, careful);
}

INLINE void stash(const lhs_Share *left, const rhs_Share *right, local Lane *pair) {
    lhs_stash(left, pair);
    rhs_stash(right, pair + RHS_PANEL);
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void multiply_pair(Tile *tile, local const Lane *pair) {
    int first = SLICES > 1 ? get_local_id(2) * SLICE_DEPTH : 0;
    EACH(k, SLICE_DEPTH, 1) {
        Lane a[M0];
        Row b;
        lhs_read(a, pair, first + k);
        rhs_read(b.s, pair + RHS_PANEL, first + k);
        update(tile, a, &b);
    }
}

kernel __attribute__((reqd_work_group_size(RHS_TILES, LHS_TILES, SLICES)))
void multiply(lhs_Argument lhs, rhs_Argument rhs, TARGET_ARGUMENTS, Job job, local uint4 *scratch) {
    local Lane *pairs = (local Lane *)scratch;
    int stages = (job.k + DEPTH * FOLD - 1) / (DEPTH * FOLD);
    int easy = lhs_aligned(job) && rhs_aligned(job) ? job.k / (DEPTH * FOLD) : 0;
    lhs_Share left;
    rhs_Share right;
    lhs_assign(&left, job);
    rhs_assign(&right, job);
    Tile tile;
    clear(&tile);

    if (easy) fetch(&left, &right, lhs, rhs, job, 0, false);
    else fetch(&left, &right, lhs, rhs, job, 0, true);
    stash(&left, &right, pairs);
    int next = 1;
    for (; next < easy; next++) {
        fetch(&left, &right, lhs, rhs, job, next, false);
        multiply_pair(&tile, pairs + (~next & 1) * PAIR);
        stash(&left, &right, pairs + (next & 1) * PAIR);
    }
    for (; next <= stages; next++) {
        if (next < stages) fetch(&left, &right, lhs, rhs, job, next, true);
        multiply_pair(&tile, pairs + (~next & 1) * PAIR);
        stash(&left, &right, pairs + (next & 1) * PAIR);
    }
    finish(&tile, scratch, TARGET(get_group_id(2)), job, (int3)(RHS_TILES, LHS_TILES, SLICES));
}
