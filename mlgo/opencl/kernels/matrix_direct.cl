// The matrix family's loop along K. A warp loads its own fragments, DEPTH turns ahead of their use.

// Where a work-item's next DEPTH turns start.
typedef struct { global const uint4 *lhs[M0], *rhs[N0 / 2]; } Cursor;

INLINE void load(Step *step, const Cursor *cursor, int turn, bool inside) {
    EACH(j, N0, 1) step->rhs[j] = inside ? cursor->rhs[j / 2][turn * RHS_TURN + j % 2 * 32] : 0;
    EACH(i, M0, 1) step->lhs[i] = inside ? cursor->lhs[i][turn * LHS_TURN] : 0;
}

// Use the DEPTH turns from `k`, and load the next in their place. Only a `careful` round may pass K.
INLINE void make_round(Tile *tile, Step *ahead, Cursor *cursor, Job job, int k, bool careful) {
    EACH(i, M0, 1) cursor->lhs[i] += DEPTH * LHS_TURN;
    EACH(j, N0 / 2, 1) cursor->rhs[j] += DEPTH * RHS_TURN;
    EACH(turn, DEPTH, 1) {
        if (!careful || k + turn * TURN_VALUES < job.k) update(tile, &ahead[turn], job);
        load(&ahead[turn], cursor, turn, !careful || k + (DEPTH + turn) * TURN_VALUES + FIRST_K < job.k);
    }
}

// Load the first DEPTH turns, if the left operand's rows are `aligned`.
INLINE Cursor start_loading(Step *ahead, Source source, Job job, bool aligned) {
    Cursor cursor;
    EACH(i, M0, 1) cursor.lhs[i] = (global const uint4 *)(lhs_row(source, job, i) + FIRST_K);
    EACH(j, N0 / 2, 1) cursor.rhs[j] = rhs_fragment(source, job, 2 * j);
    EACH(turn, DEPTH, 1) load(&ahead[turn], &cursor, turn, turn * TURN_VALUES + FIRST_K < (aligned ? job.k : 0));
    return cursor;
}

INLINE void sum_along_k(Tile *tile, Step *ahead, Cursor cursor, Job job) {
    int k = 0, stride = DEPTH * TURN_VALUES;
    _Pragma("unroll 1") for (; k + 2 * stride <= job.k; k += stride) make_round(tile, ahead, &cursor, job, k, false);
    _Pragma("unroll 1") for (; k < job.k; k += stride) make_round(tile, ahead, &cursor, job, k, true);
}
