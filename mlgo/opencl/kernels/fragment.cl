// How the matrix family's operands reach a warp: in fragments of 16 bytes a work-item, 64 bytes of K a step.
//
// The weights are mma()'s A, so a warp makes its tile of the output transposed. A sum does not mind the order of K,
// so work-item (g, t) takes words 4t to 4t + 3 of a step from row g of 8 rows of the left operand, which is never
// packed, and gives two to each of two instructions. The weights are packed to agree, in strips of 16 columns.
// With `word` counting words along K, and integer division:
//
//   fragment = (n / 16 * steps + word / 16) * 2 + word / 2 % 2
//   lane     = n % 8 * 4 + word / 4 % 4
//   packed[(fragment * 32 + lane) * 4 + word % 2 * 2 + n / 8 % 2] = that word of column n
//
// Slots past the matrix's edge hold zero. No block size appears, so one packing serves all the family's configs.

// A work-group is WARPS_N x WARPS_M warps with a tile each, times SLICES. In one turn, each slice takes a step.
#define LANE ((int)get_local_id(0) & 31)
#define WARP_X (WARPS_N > 1 ? (int)get_local_id(0) >> 5 : 0)
#define WARP_Y (WARPS_M > 1 ? (int)get_local_id(1) : 0)
#define SLICE (SLICES > 1 ? (int)get_local_id(2) : 0)
#define STEP_VALUES (4 * K0)  // K0 values fill 16 bytes
#define TURN_VALUES (SLICES * STEP_VALUES)
#define FIRST_K (SLICE * STEP_VALUES + LANE % 4 * K0)  // where this work-item's values start in a turn
#define LHS_TURN (SLICES * 4)  // from one turn's 16 bytes to the next's
#define RHS_TURN (SLICES * 64)

typedef union { uint4 v; uint words[4]; } Fragment;

INLINE int count_turns(Job job) { return (job.k + TURN_VALUES - 1) / TURN_VALUES; }

// Where a column's strip starts in its batch. A column past the edge stands on the last.
INLINE int strip(Job job, int col) { return (uint)min(col, job.n - 1) / 16 * ((uint)job.rhs.pitch / K0); }
INLINE int first_strip(Job job, int batch) { return batch * job.rhs.rows * ((uint)job.rhs.pitch / K0); }

INLINE uint place(uint bits, int k) { return bits << 32 / PER_WORD * (k % PER_WORD); }

// A work-item writes its 16 bytes of a fragment. Axis 0 runs along N, so that neighbours read neighbours.
kernel void pack_rhs(global const Bits *restrict matrix, global uint4 *restrict packed, Job job) {
    int x = get_global_id(0), y = get_global_id(1), batch = get_global_id(2);
    int col = x / 8 * 16 + x % 8, step = y / 8, pair = y / 4 % 2, t = y % 4;
    if (x / 8 * 16 >= job.n || step * STEP_VALUES >= job.k) return;

    View view = job.rhs.view;
    matrix += origin(view, batch);
    Fragment fragment = {0};
    EACH(e, 2 * PER_WORD, 1) EACH(upper, 2, 1) {
        int k = step * STEP_VALUES + t * K0 + pair * 2 * PER_WORD + e, n = col + 8 * upper;
        if (k < job.k && n < job.n)
            fragment.words[e / PER_WORD * 2 + upper] |= place((Bits)FLIPPED(matrix[k * view.row + n * view.col], job.rhs_flip), e);
    }
    packed[first_strip(job, batch) + strip(job, col) + (step * 2 + pair) * 32 + x % 8 * 4 + t] = fragment.v;
}

// One batch's operands, of which a warp takes 8 M0 rows from `row` and 8 N0 columns from `col`.
typedef struct { global const Bits *lhs; global const uint4 *rhs; int row, col; } Source;
typedef struct { uint4 lhs[M0], rhs[N0]; } Step;

// This work-item's row of fragment i, and its part of the first turn's fragment j. Past the edge is the last.
INLINE global const Bits *lhs_row(Source source, Job job, int i) {
    return source.lhs + min(source.row + 8 * i + LANE / 4, job.m - 1) * job.lhs.view.row;
}

INLINE global const uint4 *rhs_fragment(Source source, Job job, int j) {
    return source.rhs + (strip(job, source.col + 16 * (j / 2)) + SLICE * 64 + LANE) + j % 2 * 32;
}

// A value at a time, for a left operand whose rows are not aligned. In every loop, what lies past K is zero.
INLINE void load_carefully(Step *step, Source source, Job job, int turn) {
    int k = turn * TURN_VALUES + FIRST_K;
    EACH(j, N0, 1) step->rhs[j] = k < job.k ? rhs_fragment(source, job, j)[turn * RHS_TURN] : 0;
    EACH(i, M0, 1) {
        Fragment fragment = {0};
        EACH(e, K0, 1)
            fragment.words[e / PER_WORD] |= place(k + e < job.k ? lhs_row(source, job, i)[(k + e) * job.lhs.view.col] : 0, e);
        step->lhs[i] = fragment.v;
    }
}
