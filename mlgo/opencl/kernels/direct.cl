// The multiply that reads its blocks straight from global memory.
//
// Axes 0 and 1 number the tiles along N and M. Axis 2 is the batch, unless SPLIT: then a work-group has
// one batch, and its slices along axis 2 take turns at the steps of K.

INLINE void multiply_step(Tile *tile, lhs_Source lhs, rhs_Source rhs, Job job, int2 left, int2 right, int step, bool careful) {
    Lane a[STEP][M0];
    Row b[STEP];
    EACH(i, M0, LHS_K_FAST ? 1 : LHS_UNIT) EACH(k, STEP, LHS_K_FAST ? LHS_UNIT : 1) {
        lhs_Unit unit = lhs_load(lhs, job, left, step, i, k, careful && !LHS_PACKED);
        EACH(u, LHS_UNIT, 1) a[k + u * LHS_K_FAST][i + u * !LHS_K_FAST] = unit.s[u];
    }
    EACH(k, STEP, RHS_K_FAST ? RHS_UNIT : 1) EACH(j, N0, RHS_K_FAST ? 1 : RHS_UNIT) {
        rhs_Unit unit = rhs_load(rhs, job, right, step, j, k, careful && !RHS_PACKED);
        EACH(u, RHS_UNIT, 1) b[k + u * RHS_K_FAST].s[j + u * !RHS_K_FAST] = unit.s[u];
    }
    EACH(k, STEP, 1) update(tile, a[k], &b[k]);
}

kernel void multiply(lhs_Argument lhs, rhs_Argument rhs, TARGET_ARGUMENTS, Job job, local uint4 *scratch) {
    int3 group = (int3)(get_local_size(0), get_local_size(1), SPLIT ? get_local_size(2) : 1);
    int x = get_global_id(0), y = get_global_id(1), batch = SPLIT ? get_group_id(2) : get_global_id(2);
    bool inside = x * N0 < job.n && y * M0 < job.m && batch < job.b;
    if (!SPLIT && !inside) return;

    int2 left = lhs_start(job, batch, y), right = rhs_start(job, batch, x);
    int steps = inside ? (job.k + K0 - 1) / K0 : 0;
    int easy = LHS_PACKED ? steps : inside && lhs_aligned(job) && rhs_aligned(job) ? job.k / K0 : 0;
    int step = SPLIT ? get_local_id(2) : 0;
    Tile tile;
    clear(&tile);
    for (; step < easy; step += group.z) multiply_step(&tile, lhs, rhs, job, left, right, step, false);
    for (; step < steps; step += group.z) multiply_step(&tile, lhs, rhs, job, left, right, step, true);
    finish(&tile, scratch, TARGET(batch), job, group);
}
