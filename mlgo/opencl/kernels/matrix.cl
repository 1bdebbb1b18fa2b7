// The multiply on a GPU's matrix units, in which each warp has a tile of its own.

#define WARP ((SLICE * WARPS_M + WARP_Y) * WARPS_N + WARP_X)
#define WARPS (WARPS_N * WARPS_M * SLICES)
#define WIDTH (WARPS_N * 8 * N0)  // of a work-group's tile
#define PITCH (WIDTH + 4)  // padded, so that a warp's stores fall in different banks
#define ROW_UNITS (WIDTH / OUT_UNIT)
#define PASS_HEIGHT (WARPS_M * PASS_ROWS)
#define ITEM ((uint)WARP * 32 + LANE)

// Turn the tiles upright in local memory, PASS_ROWS of each at a time, and emit each unit of the output.
// One work-item adds up a unit's slices in order, so it has the same bits on every run.
INLINE void finish(const Tile *tile, local Sum *shares, Source source, Target target, Job job, const Columns *columns, int col, bool bare) {
    local Sum *mine = shares + ((SLICE * WARPS_M + WARP_Y) * PASS_ROWS + LANE % 4 * 2) * PITCH + WARP_X * 8 * N0 + LANE / 4;
    int top = get_group_id(1) * (WARPS_M * 8 * M0);
    LOOP(first, min(8 * M0, job.m - top), PASS_ROWS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(i, M0, 1) if (8 * i / PASS_ROWS * PASS_ROWS == first) EACH(j, N0 / 2, 1) {
            local Sum *corner = mine + 8 * i % PASS_ROWS * PITCH + 16 * j;
            Sum4 sums = tile->sums[i][j];
            corner[0] = sums.x, corner[PITCH] = sums.y, corner[8] = sums.z, corner[PITCH + 8] = sums.w;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        LOOP(above, PASS_HEIGHT, WARPS * 32 / ROW_UNITS) {
            uint line = above + ITEM / ROW_UNITS;
            int row = top + line / PASS_ROWS * (8 * M0) + first + line % PASS_ROWS;
            if (line >= PASS_HEIGHT || row >= job.m || col >= job.n) continue;
            local const Sum4 *unit = (local const Sum4 *)(shares + line * PITCH) + ITEM % ROW_UNITS;
            Sums total = {*unit};
            EACH(slice, SLICES - 1, 1) total.v += unit[(slice + 1) * PASS_HEIGHT * PITCH / 4];
#if F32
            if (!all(isfinite(total.v))) EACH(u, OUT_UNIT, 1)
                if (!isfinite(total.s[u]) && col + u < job.n) total.s[u] = plain_sum(source, job, row, col + u);
#endif
            if (bare) WRITE(OUT_UNIT, target.out + (target.origin + row * job.out.row + col), total.v);
            else emit(target, job, columns, row, col, job.n - col, total);
        }
    }
}

kernel __attribute__((reqd_work_group_size(32 * WARPS_N, WARPS_M, SLICES)))
void multiply(global const Bits *restrict lhs, global const uint4 *restrict rhs, TARGET_ARGUMENTS, Job job) {
    local uint4 scratch[LOCAL_BYTES / 16 + WARPS * EXCHANGE_WORDS / 4];
    int batch = get_group_id(2), left = get_group_id(0) * WIDTH, col = left + ITEM % ROW_UNITS * OUT_UNIT;
    Source source = {lhs + origin(job.lhs.view, batch), rhs + first_strip(job, batch), get_global_id(1) * 8 * M0, left + WARP_X * 8 * N0};
    bool aligned = is_aligned(job.lhs.view, job.k, K0);
    Step ahead[DEPTH];
    Cursor cursor = start_loading(ahead, source, job, aligned);

    // All that the output needs is found while the first weights are on their way.
    Target target = TARGET(batch);
    bool bare = is_bare(job) && is_aligned(job.out, job.n, OUT_UNIT);
    Columns columns = read_columns(target, job, col, job.n - col);
    Tile tile;
    clear(&tile, (local uint *)scratch + LOCAL_BYTES / 4 + WARP * EXCHANGE_WORDS);

    if (aligned) sum_along_k(&tile, ahead, cursor, job);
    else LOOP(turn, count_turns(job), 1) {
        Step step;
        load_carefully(&step, source, job, turn);
        update(&tile, &step, job);
    }
    settle(&tile, job);
    finish(&tile, (local Sum *)scratch, source, target, job, &columns, col, bare);
}
