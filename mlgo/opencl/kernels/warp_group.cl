// The multiply on Hopper's warp groups. The first two multiply from the ring, and the third fills it.
//
// Slices, and work-groups that split K, are added up in a fixed order, so every run gives the same bits.

#define IS_LARGE (WIDTH * PARTS > 192)  // for the 168 registers that each work-item starts with
#define UNITS (WIDTH / OUT_UNIT)  // in a row of a tile
#define ROUND (4 * OUT_UNIT)  // columns, of which a work-item has one unit in each of its two rows
#define Sum4 VEC(Sum, 4)
#define QUAD(sums, i) (Sum4)(sums[i], sums[i + 1], sums[i + 2], sums[i + 3])

enum { STARTED = 1, COLUMNS_READ, SLICE_WRITTEN, SLICE_READ };  // barriers

typedef struct {
    Ring ring;
    Columns columns[UNITS];
#if QASYMM8
    uint4 offsets[UNITS];
#endif
#if SLICES > 1
    Sum4 slice[SUMS_EACH / 4][128];
#endif
} Scratch;

// While the first stage is on its way, so that nothing waits for them later.
INLINE void read_all_columns(local Scratch *scratch, Share share, Target target, Job job) {
    int unit = get_local_id(0), col = share.left + unit * OUT_UNIT;
    if (unit < UNITS && col < job.n) {
        scratch->columns[unit] = read_columns(target, job, col, job.n - col);
#if QASYMM8
        scratch->offsets[unit] = column_offsets(share, job, col);
#endif
    }
    sync_warp();
    meet(COLUMNS_READ, 256);
}

INLINE void add_quad(Sum *sums, int i, Sum4 quad) {
    sums[i] += quad.x, sums[i + 1] += quad.y, sums[i + 2] += quad.z, sums[i + 3] += quad.w;
}

// Add the second slice's sums to the first's. Says whether this is the first.
INLINE bool gather_slices(Sum *sums, local Scratch *scratch, uint slice) {
#if SLICES > 1
    uint item = get_local_id(0) % 128;
    if (slice) {
        meet(SLICE_READ, 256);
        EACH(i, SUMS_EACH, 4) scratch->slice[i / 4][item] = QUAD(sums, i);
        pass(SLICE_WRITTEN, 256);
    } else {
        meet(SLICE_WRITTEN, 256);
        EACH(i, SUMS_EACH, 4) add_quad(sums, i, scratch->slice[i / 4][item]);
        pass(SLICE_READ, 256);
    }
#endif
    return slice == 0;
}

// Each warp leaves its sums in the workspace, and the last of a strip's adds them all up, so none waits for another.
// Says whether this is the last. The workspace starts with a count for each of COUNTS strips.
INLINE bool gather_splits(Sum *sums, global uint *workspace, Share share, uint reader) {
    uint tile = (share.batch * get_num_groups(1) + get_group_id(1)) * get_num_groups(0) + get_group_id(0);
    uint strip = tile * READERS + reader, before = 0;
    global Sum4 *splits = (global Sum4 *)(workspace + COUNTS) + strip * share.splits * (8 * SUMS_EACH) + LANE;
    EACH(i, SUMS_EACH, 4) splits[8 * (share.split * SUMS_EACH + i)] = QUAD(sums, i);
    sync_warp();
    if (LANE == 0) before = count_in(workspace + strip, share.splits - 1);
    sync_warp();
    if (from_lane(before, 0) < share.splits - 1) return false;

    EACH(i, SUMS_EACH, 1) sums[i] = 0;
    int at_once = WIDTH > 64 ? 1 : 4;  // as many as there are registers for
    LOOP(first, share.splits, at_once) EACH(next, at_once, 1) EACH(i, SUMS_EACH, 4) {
        uint split = first + next;
        add_quad(sums, i, split < share.splits ? splits[split * (8 * SUMS_EACH) + 8 * i] : 0);
    }
    return true;
}

// The unit in row `h` of the round that starts at column `first` of the tile.
INLINE Sums unit_of(const Sum *sums, int first, int h) {
    Sums unit;
    EACH(u, OUT_UNIT, 1) unit.s[u] = sums[first / 2 + u / 2 * 4 + 2 * h + u % 2];
    return unit;
}

INLINE Sums corrected(Sums unit, local Scratch *scratch, uint first) {
#if QASYMM8
    unit.v += scratch->offsets[first / OUT_UNIT + LANE % 4];
#endif
    return unit;
}

// The warp decides as one. If the compiler cannot see that it stays together, every wgmma takes longer to start.
INLINE bool need_working_again(const Sum *sums) {
#if F32
    float4 zeros = 0;
    EACH(i, SUMS_EACH, 4) zeros += 0 * QUAD(sums, i);
    return in_any_lane(isnan(zeros.x + zeros.y + zeros.z + zeros.w));
#else
    return false;
#endif
}

// For sums that are the output as they stand, in whole units. `row` and `col` are those of the work-item's first.
INLINE void store(const Sum *sums, local Scratch *scratch, Target target, Job job, int row, int col) {
    global Output *out = target.out + (target.origin + row * job.out.row + col);
    EACH(first, WIDTH, ROUND) EACH(h, 2, 1) {
        Sums unit = corrected(unit_of(sums, first, h), scratch, first);
        if (row + 8 * h < job.m && col + first < job.n) WRITE(OUT_UNIT, out + 8 * h * job.out.row + first, unit.v);
    }
}

// For any others. The rounds are a loop, or emit() would take seconds to build.
INLINE void finish(const Sum *sums, local Scratch *scratch, Share share, Target target, Job job, int row, int col) {
    LOOP(first, WIDTH, ROUND) {
        Sums units[2];
        EACH(round, WIDTH / ROUND, 1) if (round * ROUND == first) EACH(h, 2, 1) units[h] = unit_of(sums, round * ROUND, h);
        Columns columns = scratch->columns[(uint)first / OUT_UNIT + LANE % 4];
        int count = job.n - col - first;
        EACH(h, 2, 1) if (row + 8 * h < job.m && count > 0) {
            Sums unit = corrected(units[h], scratch, first);
#if F32
            if (!all(isfinite(unit.v))) EACH_BELOW(u, OUT_UNIT, count)
                if (!isfinite(unit.s[u])) unit.s[u] = plain_sum(share, job, row + 8 * h, col + first + u);
#endif
            emit(target, job, &columns, row + 8 * h, col + first, count, unit);
        }
    }
}

INLINE void multiply_tiles(local Scratch *scratch, Share share, Target target, global uint *workspace, Job job, uint warp) {
    local Ring *ring = &scratch->ring;
    bool bare = is_bare(job) && is_aligned(job.out, job.n, OUT_UNIT);
    uint reader = warp % READERS, slice = warp / READERS, step = slice;
    Cursor cursor = {slice, 0};
    if (SLICES > 1 && !slice) pass(SLICE_READ, 256);
    EACH_TILE(top) {
        Tile tile;
        clear(&tile);
        _Pragma("unroll 1") for (; step < share.steps; step += SLICES, advance(&cursor)) {
            await(SIGNAL(full), cursor.phase, patience(job));
            update(&tile, STAGE(lhs) + 16 * 128 * reader, STAGE(rhs), job);
            if (LANE == 0) arrive(SIGNAL(empty));
        }
        step -= share.steps;
        settle(&tile, job);

        int strip_top = top + 16 * reader, row = strip_top + LANE / 4, col = share.left + LANE % 4 * OUT_UNIT;
        if (!gather_slices(tile.sums, scratch, slice) || strip_top >= job.m) continue;
        if (share.splits > 1 && !gather_splits(tile.sums, workspace, share, reader)) continue;
        if (bare && !need_working_again(tile.sums)) store(tile.sums, scratch, target, job, row, col);
        else finish(tile.sums, scratch, share, target, job, row, col);
        sync_warp();
    }
}

kernel __attribute__((reqd_work_group_size(384, 1, 1)))
void multiply(global const Bits *restrict lhs, global const uint4 *restrict rhs, TARGET_ARGUMENTS, Job job) {
    ENABLE_WGMMA();
    local Scratch scratch __attribute__((aligned(1024)));  // far more than the 48 KiB that the device reports
    uint warp = from_lane(get_local_id(0) / 32, 0);  // now the compiler knows that the whole warp agrees
    if (warp >= 8) {
        Share share = share_of(lhs, rhs, job);
        meet(STARTED, 384);
        if (IS_LARGE) give_registers(56);
        fill_ring(&scratch.ring, share, job, warp - 8);
    } else {
        prepare_ring(&scratch.ring, warp);
        meet(STARTED, 384);
        if (IS_LARGE) take_registers(224);
        Share share = share_of(lhs, rhs, job);
        Target target = TARGET(share.batch);
        read_all_columns(&scratch, share, target, job);
        multiply_tiles(&scratch, share, target, workspace, job, warp);
    }
}
