// How one operand is laid out and read. Compiled twice, with `side` spelt lhs and then rhs.
//
// `i` runs along M for the left operand and along N for the right. A block is SIZE values of i by K0
// of k, held in lines that run along k if K_FAST and along i if not. A packed row holds `blocks`
// (v0 or h0) blocks side by side. With integer division:
//
//   line, pos, w = K_FAST ? (i % SIZE, k % K0, K0) : (k % K0, i % SIZE, SIZE)
//   j   = i / SIZE % blocks
//   row = i / SIZE / blocks
//   col = k / K0 * blocks * SIZE * K0 + (INTERLEAVE ? (line * blocks + j) * w : j * SIZE * K0 + line * w) + pos
//
// Slots past the matrix's edge hold zero. An operand that is not PACKED is read through its View.

#define SIDE_LINE (SIDE_K_FAST ? K0 : SIDE_SIZE)

typedef VECTOR(Lane, SIDE_UNIT) side_Unit;  // what one load brings: a run of lanes along a line

#if SIDE_IMAGE
#define side_Source read_only image2d_t
#define side_Argument side_Source
#else
#define side_Source global const Value *
#define side_Argument side_Source restrict
#endif

// Where a tile's first block lies, as (col, row) if packed and as (i, offset of the batch) if not.
// A tile past the edge stands on the last one, so that its loads stay in bounds.
INLINE int2 side_start(Job job, int batch, int tile) {
    uint inside = min(tile, (job.SIDE_EXTENT - 1) / SIDE_SIZE), blocks = job.side.blocks;
#if SIDE_PACKED
    int col = inside % blocks * (SIDE_INTERLEAVE ? SIDE_LINE : SIDE_SIZE * K0);
    return (int2)(col, batch * job.side.rows + inside / blocks);
#else
    return (int2)(inside * SIDE_SIZE, origin(job.side.view, batch));
#endif
}

// Offsets in a packed row: of a tile's block for `step`, and of place (i, k) in a block. They are added
// to a pointer one by one, since a compiler cannot take constants back out of a 32-bit sum.
#define side_block(step) ((step) * job.side.blocks * (SIDE_SIZE * K0))
#define side_place(i, k) \
    (SIDE_K_FAST ? (i) : (k)) * SIDE_LINE * (SIDE_INTERLEAVE ? job.side.blocks : 1) + (SIDE_K_FAST ? (k) : (i))

// Whether every unit is aligned, and either wholly inside the matrix or wholly outside.
INLINE bool side_aligned(Job job) {
    return SIDE_PACKED || (job.side.view.col == 1 && is_aligned(job.side.view, SIDE_K_FAST ? job.k : job.n, SIDE_UNIT * FOLD));
}

// The unit at (i, lane) in the block of `step`. Only a `careful` load may be unaligned or pass K.
INLINE side_Unit side_load(side_Source source, Job job, int2 start, int step, int i, int lane, bool careful) {
    side_Unit unit = {.v = 0};
    int k = step * K0 + lane * FOLD;
#if SIDE_PACKED
    if (careful && step * K0 >= job.k) return unit;
#if SIDE_IMAGE
    int2 pixel = (int2)((start.x + side_block(step) + side_place(i, lane)) >> 2, start.y);
    unit.v = read_imagef(source, pixel);
#else
    source += start.y * job.side.pitch + start.x;
    unit.v = READ(SIDE_UNIT, source + side_block(step) + side_place(i, lane * FOLD));
#endif
#else
    int row = job.side.view.row, col = careful ? job.side.view.col : 1;
#if SIDE_K_FAST
    source = source + (start.y + min(start.x + i, job.m - 1) * row) + step * K0 * col + lane * FOLD * col;
    int inside = job.k - k;
#else
    source = source + (start.y + (careful ? start.x + i : min(start.x + i, job.n - SIDE_UNIT)) * col) + k * row;
    int inside = k < job.k ? job.n - start.x - i : 0;
#endif
    if (!careful) unit.v = FLIPPED(READ(SIDE_UNIT, source), job.side_flip >> 8 * (4 - FOLD));
    else EACH_BELOW(u, SIDE_UNIT * FOLD, inside) {
#if QASYMM8
        unit.s[u / FOLD] |= (uint)(uchar)(source[u * col] ^ job.side_flip) << 8 * (u % FOLD);
#else
        unit.s[u] = READ(1, source + u * col);
#endif
    }
#endif
    return unit;
}

#if SIDE_PACKED
// A work-item writes one line. Axis 0 runs along the rows of `matrix`, so that neighbours read neighbours.
kernel void pack_side(global const Bits *restrict matrix, global Bits *restrict packed, Job job) {
    int i = get_global_id(SIDE_IS_LEFT) * (SIDE_K_FAST ? 1 : SIDE_SIZE);
    int k = get_global_id(!SIDE_IS_LEFT) * (SIDE_K_FAST ? K0 : 1);
    int batch = get_global_id(2), extent = job.SIDE_EXTENT;
    if (i / SIDE_SIZE * SIDE_SIZE >= extent || k / K0 * K0 >= job.k) return;

    int2 start = side_start(job, batch, i / SIDE_SIZE);
    View view = job.side.view;
    matrix += origin(view, batch);
    packed += start.y * job.side.pitch + start.x + side_block(k / K0) + side_place(i % SIDE_SIZE, k % K0);
    VECTOR(Bits, SIDE_PACK_UNIT) unit;
    EACH(pos, SIDE_LINE, SIDE_PACK_UNIT) {
        EACH(u, SIDE_PACK_UNIT, 1) {
            int at_i = i + (SIDE_K_FAST ? 0 : pos + u), at_k = k + (SIDE_K_FAST ? pos + u : 0);
            int at = SIDE_IS_LEFT ? at_i * view.row + at_k * view.col : at_k * view.row + at_i * view.col;
            unit.s[u] = at_i < extent && at_k < job.k ? FLIPPED(matrix[at], job.side_flip) : 0;
        }
        *(global VEC(Bits, SIDE_PACK_UNIT) *)(packed + pos) = unit.v;
    }
}
#endif
