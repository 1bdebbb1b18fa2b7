// A work-group's panel of one operand: SIDE_TILES tiles wide and DEPTH lanes of K deep. Compiled for each side.
//
// Whatever the layout in global memory, a panel is held as [k][chunk of a tile][tile][place in the chunk].
// Neighbouring work-items then read neighbouring chunks, which never share a bank.

#define GROUP (RHS_TILES * LHS_TILES * SLICES)
#define ITEM ((uint)((get_local_id(2) * LHS_TILES + get_local_id(1)) * RHS_TILES + get_local_id(0)))

#define SIDE_WIDTH (SIDE_TILES * SIDE_SIZE)
#define SIDE_PITCH (SIDE_WIDTH + SIDE_K_FAST * SIDE_CHUNK)  // padded where stores run down a column
#define SIDE_UNITS (SIDE_WIDTH * DEPTH / SIDE_UNIT)
#define SIDE_SHARE ((SIDE_UNITS + GROUP - 1) / GROUP)
#define side_at(k, tile, i) ((k) * SIDE_PITCH + ((i) / SIDE_CHUNK * SIDE_TILES + (tile)) * SIDE_CHUNK + (i) % SIDE_CHUNK)

// The units of each panel that one work-item carries from global to local memory.
typedef struct {
    struct { uint tile, i, k; int2 start; side_Unit unit; } of[SIDE_SHARE];
} side_Share;

#define SIDE_EACH_UNIT(n) EACH(n, SIDE_SHARE, 1) if ((n + 1) * GROUP <= SIDE_UNITS || n * GROUP + ITEM < SIDE_UNITS)

INLINE void side_assign(side_Share *share, Job job) {
    EACH(n, SIDE_SHARE, 1) {
        uint unit = n * GROUP + ITEM, per_line = (SIDE_K_FAST ? DEPTH : SIDE_WIDTH) / SIDE_UNIT;
        uint line = unit / per_line, pos = unit % per_line * SIDE_UNIT, across = SIDE_K_FAST ? line : pos;
        share->of[n].tile = across / SIDE_SIZE;
        share->of[n].i = across % SIDE_SIZE;
        share->of[n].k = SIDE_K_FAST ? pos : line;
        share->of[n].start = side_start(job, get_group_id(2), get_group_id(SIDE_IS_LEFT) * SIDE_TILES + across / SIDE_SIZE);
    }
}

INLINE void side_fetch(side_Share *share, side_Source source, Job job, int stage, bool careful) {
    SIDE_EACH_UNIT(n) {
        int step = stage * (DEPTH / STEP) + share->of[n].k / STEP;
        share->of[n].unit = side_load(source, job, share->of[n].start, step, share->of[n].i, share->of[n].k % STEP, careful);
    }
}

INLINE void side_stash(const side_Share *share, local Lane *panel) {
    SIDE_EACH_UNIT(n) {
        local Lane *first = panel + side_at(share->of[n].k, share->of[n].tile, share->of[n].i);
#if SIDE_K_FAST
        EACH(u, SIDE_UNIT, 1) first[u * SIDE_PITCH] = share->of[n].unit.s[u];
#else
        *(local VEC(Lane, SIDE_UNIT) *)first = share->of[n].unit.v;
#endif
    }
}

// This work-item's SIZE lanes at depth k.
INLINE void side_read(Lane lanes[SIDE_SIZE], local const Lane *panel, int k) {
    EACH(i, SIDE_SIZE, SIDE_CHUNK) {
        VECTOR(Lane, SIDE_CHUNK) chunk;
        chunk.v = *(local const VEC(Lane, SIDE_CHUNK) *)(panel + side_at(k, (int)get_local_id(SIDE_IS_LEFT), i));
        EACH(u, SIDE_CHUNK, 1) lanes[i + u] = chunk.s[u];
    }
}
