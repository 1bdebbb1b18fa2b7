// The ring of STAGES in local memory, and the warp group that fills it.
//
// A stage is one step of a tile: a line for each of HEIGHT rows, and then the weights' lines, all swizzled alike. It
// has two signals: full, when its copies have come, and empty, when the warps that multiply it have finished.
//
// Two warp groups multiply. They share each step of a tile of 128 rows. On one of 64 they are two SLICES, which take
// the steps in turn, and each has half of the loaders. Either way, one's arithmetic fills the other's waits.

#define LANE ((uint)get_local_id(0) % 32)
#define HEIGHT (64 * M0)
#define SLICES (2 / M0)
#define READERS (4 * M0)  // warps that multiply a stage
#define LOADERS (64 * M0)  // work-items that fill it

typedef struct { uint4 lhs[HEIGHT * 8], rhs[WIDTH * 8 * PARTS]; } Stage;
typedef struct { Stage stages[STAGES]; ulong full[STAGES], empty[STAGES]; } Ring;
typedef struct { uint stage, phase; } Cursor;

// The addresses, in `ring`, of what `cursor` is at.
#define STAGE(side) (ADDRESS(ring->stages[0].side) + cursor.stage * (uint)sizeof(Stage))
#define SIGNAL(kind) (ADDRESS(ring->kind) + cursor.stage * 8)

INLINE void advance(Cursor *cursor) {
    cursor->stage += SLICES;
    if (cursor->stage >= STAGES) cursor->stage -= STAGES, cursor->phase ^= 1;
}

// A try lasts about a microsecond. The longest wait is a loader's, while a tile of NaNs is worked out again.
INLINE uint patience(Job job) { return (1 << 20) + (job.k << 8); }

// A work-group's share of the product: so many `steps` from the `first`, of some tiles in one column of tiles.
typedef struct {
    global const Bits *lhs;
    global const uint4 *rhs;
    uint batch, left, split, splits, first, steps;
} Share;

// Axis 0 runs along M, so that neighbours read the same weights. That makes thin layers up to a fifth faster.
#define EACH_TILE(top) \
    _Pragma("unroll 1") for (int top = get_group_id(0) * HEIGHT; top < job.m; top += get_num_groups(0) * HEIGHT)

// Exact while `a` is under 2^20, and much quicker than an integer division, which every copy would wait for.
INLINE uint quotient(uint a, uint b) { return native_divide(a + 0.5f, (float)b); }

// Axis 2 counts batches, and then splits.
INLINE Share share_of(global const Bits *lhs, global const uint4 *rhs, Job job) {
    uint z = get_group_id(2), all = get_num_groups(2), steps = count_steps(job);
    Share share = {lhs + job.lhs.view.offset, rhs, .left = get_group_id(1) * WIDTH, .splits = 1, .steps = steps};
    if (all == 1) return share;
    share.batch = z;
    if (all > job.b) {
        share.splits = quotient(all, job.b), share.split = quotient(z, job.b), share.batch -= share.split * job.b;
        share.first = quotient(steps * share.split, share.splits);
        share.steps = quotient(steps * (share.split + 1), share.splits) - share.first;
    }
    share.lhs = lhs + origin(job.lhs.view, share.batch), share.rhs += batch_start(job, share.batch);
    return share;
}

// The eight warps that multiply share this out.
INLINE void prepare_ring(local Ring *ring, uint warp) {
    if (elected()) {
        EACH(first, STAGES, 8) if (first + warp < STAGES) {
            Cursor cursor = {first + warp};
            prepare(SIGNAL(full), LOADERS + 1), prepare(SIGNAL(empty), READERS);  // one more for the bulk copy
        }
        publish_signals();
    }
    sync_warp();
}

// Eight work-items copy each row, which takes any strides and needs no tensor map. Rows past M and chunks past K are
// zeros, and columns past N are left as they were. It runs on into the next tile while the last is being stored.
INLINE void fill_ring(local Ring *ring, Share share, Job job, uint warp) {
    uint item = get_local_id(0) % LOADERS, line = item / 8, slot = 16 * (item ^ line % 8), step = warp / (LOADERS / 32);
    uint bytes = min((uint)WIDTH, count_lines(job) - share.left) * (128 * PARTS);
    Cursor cursor = {step, 0};
    EACH_TILE(top) {
        int k = (share.first + step) * STEP_VALUES + item % 8 * K0;
        global const Bits *rows = share.lhs + (top + (int)line) * job.lhs.view.row;
        global const uint4 *weights = share.rhs + step_start(job, share.first + step, share.left);
        _Pragma("unroll 1") for (; step < share.steps; step += SLICES) {
            int height = k < job.k ? job.m - top - line : 0;
            await(SIGNAL(empty), cursor.phase ^ 1, patience(job));
            if (warp % (LOADERS / 32) == 0 && elected()) copy_bulk(STAGE(rhs), weights, bytes, SIGNAL(full));
            EACH(i, HEIGHT, LOADERS / 8) copy_chunk(STAGE(lhs) + slot + 128 * i, rows + (k + i * job.lhs.view.row), i < height);
            arrive_after_chunks(SIGNAL(full));
            k += SLICES * STEP_VALUES, weights += step_start(job, SLICES, 0), advance(&cursor);
        }
        step -= share.steps;
    }
    await_chunks();
}
