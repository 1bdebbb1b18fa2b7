// How the warp-group family's operands lie in global memory.
//
// A step is 128 bytes of K: a line of 8 chunks. The weights are packed just as wgmma reads them from local memory, so
// one bulk copy fills a stage. With N rounded up to a multiple of 32, U = OUT_UNIT, and integer division:
//
//   line = n / 4U * 4U + n % U / 2 * 8 + n / U % 4 * 2 + n % 2
//   packed[((step * N + line) / 8 * PARTS + part) * 64 + line % 8 * 8 + (chunk ^ line % 8)] = that chunk of column n
//
// The order of the lines leaves each work-item with U neighbouring columns of the product. The ^ spreads a chunk of
// eight lines over all the banks. Slots past the matrix's edge hold zero. No tile's size appears, so one packing
// serves all the family's configs.
//
// A float has two parts, high and low. One that cannot be split is whole in the first, with a NaN in the second.
// Bytes are followed by each column's sum, as a uint.

#define STEP_VALUES (8 * K0)  // K0 values fill a chunk
#if F32
#define PARTS 2
#else
#define PARTS 1
#endif

typedef union { uint4 v; Bits s[K0]; } Chunk;

INLINE uint count_steps(Job job) { return ((uint)job.k + STEP_VALUES - 1) / STEP_VALUES; }
INLINE uint count_lines(Job job) { return job.n + 31 & ~31; }

// Where a batch's weights start, and a step's from `line` on, which is a multiple of 8. Both count chunks.
INLINE uint batch_start(Job job, uint batch) { return batch * job.rhs.rows * ((uint)job.rhs.pitch / K0); }
INLINE uint step_start(Job job, uint step, uint line) { return (step * count_lines(job) + line) * (8 * PARTS); }

// Where a column's chunk lies, counting chunks along all of K. A low part is 64 further.
INLINE uint chunk_place(Job job, uint col, uint chunk) {
    uint line = col / (4 * OUT_UNIT) * (4 * OUT_UNIT) + col % OUT_UNIT / 2 * 8 + col / OUT_UNIT % 4 * 2 + col % 2;
    return step_start(job, chunk / 8, line & ~7) + line % 8 * 8 + (chunk ^ line) % 8;
}

#if F32
INLINE float unpacked(global const uint4 *weights, Job job, uint col, uint k) {
    global const float *high = (global const float *)(weights + chunk_place(job, col, k / 4)) + k % 4;
    return isnan(high[256]) ? *high : *high + high[256];
}
#endif

// Axis 0 runs along N, so that neighbours read neighbours. For bytes, one work-group takes all of its columns' K.
kernel __attribute__((reqd_work_group_size(16, 32, 1)))
void pack_rhs(global const Bits *restrict matrix, global uint4 *restrict packed, Job job) {
    uint col = get_global_id(0), batch = get_global_id(2), sum = 0;
    View view = job.rhs.view;
    matrix += origin(view, batch), packed += batch_start(job, batch);
    for (uint chunk = get_global_id(1); chunk < 8 * count_steps(job); chunk += get_global_size(1)) {
        Chunk values;
        EACH(e, K0, 1) {
            int k = chunk * K0 + e;
            values.s[e] = k < job.k && col < job.n ? FLIPPED(matrix[k * view.row + (int)col * view.col], job.rhs_flip) : 0;
            sum += values.s[e];
        }
        global uint4 *to = packed + chunk_place(job, col, chunk);
#if F32
        uint least = UINT_MAX;
        Split parts = split(values.v, &least);
        int4 whole = ~isfinite(as_float4(parts.low)) | (int4)(met_underflow(least) ? -1 : 0);
        to[0] = select(parts.high, values.v, whole), to[64] = select(parts.low, (uint4)as_uint(NAN), whole);
#else
        *to = values.v;
#endif
    }
#if QASYMM8
    local uint sums[32][16];
    sums[get_local_id(1)][get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(1)) return;
    LOOP(other, 31, 1) sum += sums[other + 1][get_local_id(0)];
    ((global uint *)(packed + step_start(job, count_steps(job), 0)))[col] = sum;
#endif
}

// The left operand is read where it lies if its rows are whole, aligned chunks. Any other is first copied to such rows.
kernel void pack_lhs(global const Bits *restrict matrix, global uint4 *restrict packed, Job job) {
    int chunk = get_global_id(0), row = get_global_id(1), batch = get_global_id(2), chunks = (job.k + K0 - 1) / K0;
    if (chunk >= chunks || row >= job.m) return;

    View view = job.lhs.view;
    matrix += origin(view, batch) + row * view.row;
    Chunk values;
    EACH(e, K0, 1) values.s[e] = chunk * K0 + e < job.k ? matrix[(chunk * K0 + e) * view.col] : 0;
    packed[(batch * job.m + row) * chunks + chunk] = values.v;
}
