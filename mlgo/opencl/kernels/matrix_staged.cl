// The matrix family's loop for large products. The warps share their fragments through DEPTH stages in local memory.
//
// A stage holds a turn's fragments just as the warps read them, so no two work-items meet in a bank. Each is
// copied by one of the warps that need it, DEPTH - 1 turns ahead, and a turn needs one barrier.

#define LHS_COPIES ((M0 + WARPS_N - 1) / WARPS_N)  // by one warp in a turn
#define RHS_COPIES ((N0 + WARPS_M - 1) / WARPS_M)
#define SLICE_FRAGMENTS (WARPS_M * M0 + WARPS_N * N0)
#define STAGE (SLICES * SLICE_FRAGMENTS * 32)

// Where a work-item copies from next, and where its warp's fragments lie in the first stage.
typedef struct {
    global const uint4 *lhs[LHS_COPIES], *rhs[RHS_COPIES];
    local uint4 *lhs_slots, *rhs_slots;
    int k;
} Copier;

INLINE void fetch(Copier *copier, Job job, int stage) {
    bool inside = copier->k < job.k;
    EACH(copy, RHS_COPIES, 1) {
        int j = copy * WARPS_M + WARP_Y;
        if (N0 % WARPS_M == 0 || j < N0) start_copy(copier->rhs_slots + stage + j * 32, copier->rhs[copy], inside);
        copier->rhs[copy] += RHS_TURN;
    }
    EACH(copy, LHS_COPIES, 1) {
        int i = copy * WARPS_N + WARP_X;
        if (M0 % WARPS_N == 0 || i < M0) start_copy(copier->lhs_slots + stage + i * 32, copier->lhs[copy], inside);
        copier->lhs[copy] += LHS_TURN;
    }
    copier->k += TURN_VALUES;
    end_copies();
}

INLINE void sum_along_k(Tile *tile, Source source, Job job, local uint4 *scratch) {
    Copier copier = {.k = FIRST_K};
    EACH(copy, LHS_COPIES, 1) copier.lhs[copy] = (global const uint4 *)(lhs_row(source, job, copy * WARPS_N + WARP_X) + FIRST_K);
    EACH(copy, RHS_COPIES, 1) copier.rhs[copy] = rhs_fragment(source, job, copy * WARPS_M + WARP_Y);
    copier.lhs_slots = scratch + (SLICE * SLICE_FRAGMENTS + WARP_Y * M0) * 32 + LANE;
    copier.rhs_slots = scratch + (SLICE * SLICE_FRAGMENTS + WARPS_M * M0 + WARP_X * N0) * 32 + LANE;

    EACH(turn, DEPTH - 1, 1) fetch(&copier, job, turn * STAGE);
    int stage = 0, spent = (DEPTH - 1) * STAGE;
    LOOP(k, job.k, TURN_VALUES) {
        await_copies(DEPTH - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        Step step;
        EACH(i, M0, 1) step.lhs[i] = copier.lhs_slots[stage + i * 32];
        EACH(j, N0, 1) step.rhs[j] = copier.rhs_slots[stage + j * 32];
        fetch(&copier, job, spent);
        update(tile, &step, job);
        spent = stage, stage = stage == (DEPTH - 1) * STAGE ? 0 : stage + STAGE;
    }
    await_copies(0);  // the last ones write zeros, where the sums are about to go
}
