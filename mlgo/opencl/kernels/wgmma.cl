// The instructions of the warp-group family, as inline PTX for NVIDIA's Hopper. Local addresses are uints.
//
// wgmma() starts sums += A B, for the 128 work-items of a warp group. A has 64 rows and is in registers, laid out in
// each warp as for mma(). B has WIDTH columns, and is in local memory. Each row and column is 32 bytes of K.
// With g = lane / 4 and t = lane % 4:
//
//   sums[4j + 2h + e] = C[16 warp + 8h + g][8j + 2t + e]
//
// The instruction names every register, so families/warp_group.py spells it out, as WGMMA and PINNED().

#define ADDRESS(pointer) ((uint)(size_t)(pointer))
#define ENABLE_WGMMA() asm volatile(".target sm_90a")  // the driver takes this only as a kernel's first statement

// B's lines of 128 bytes, swizzled, with `stride` bytes from each eight to the next. Adding 1 moves it 16 bytes on.
INLINE ulong describe(uint address, uint stride) {
    return (address & 0x3ffff) >> 4 | 1ul << 16 | (ulong)(stride >> 4) << 32 | 1ul << 62;
}

// Unless it is to `keep` the sums, it starts them from zero.
INLINE void wgmma(Sum *sums, uint4 a, ulong b, int keep) {
    asm volatile(WGMMA : PINNED(sums) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(keep));
}

// Have A worked out before the products begin. Nothing may touch it, or the sums, until they have finished.
INLINE uint4 pinned(uint4 a) {
    uint x = a.x, y = a.y, z = a.z, w = a.w;
    asm volatile("" : "+r"(x), "+r"(y), "+r"(z), "+r"(w));
    return (uint4)(x, y, z, w);
}

INLINE void begin_products(Sum *sums) { asm volatile("wgmma.fence.sync.aligned;" : PINNED(sums) :: "memory"); }
INLINE void continue_products(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }  // with a new A

INLINE void finish_products(Sum *sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : PINNED(sums) :: "memory");
}

// A warp's A, given the address of chunk lane / 16 of row lane % 16.
INLINE uint4 load_fragment(uint address) {
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
    return (uint4)(x, y, z, w);
}

// A signal is an mbarrier. It moves to its other phase when all have arrived, and all the bytes expected have come.
INLINE void prepare(uint signal, uint arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(signal), "r"(arrivals) : "memory");
}

INLINE void arrive(uint signal) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(signal) : "memory"); }

// Wait for the end of `phase`. After so many `tries` the launch fails, so that no fault can hang the GPU.
INLINE void await(uint signal, uint phase, uint tries) {
    asm volatile("{ .reg .pred p; .reg .u32 n; mov.u32 n, 0;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "add.u32 n, n, 1; setp.lt.u32 p, n, %2; @p bra AGAIN; trap;\n"
        "DONE: }" :: "r"(signal), "r"(phase), "r"(tries) : "memory");
}

// Arrive, and bring `bytes` to local memory in the background.
INLINE void copy_bulk(uint to, global const void *from, uint bytes, uint signal) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(to), "l"(from), "r"(bytes), "r"(signal) : "memory");
}

// Bring 16 bytes to local memory in the background, or zeros if they are not `inside`.
INLINE void copy_chunk(uint to, global const void *from, bool inside) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
        :: "r"(to), "l"(from), "r"((uint)inside) : "memory");
}

INLINE void arrive_after_chunks(uint signal) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(signal) : "memory");
}

#define await_chunks() asm volatile("cp.async.wait_all;" ::: "memory")
#define publish_signals() asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory")

// Barriers for a warp, and for some `items` of a work-group. One that passes is counted, and does not wait.
#define sync_warp() asm volatile("bar.warp.sync -1;" ::: "memory")
#define meet(barrier, items) asm volatile("bar.sync %0, %1;" :: "n"(barrier), "n"(items) : "memory")
#define pass(barrier, items) asm volatile("bar.arrive %0, %1;" :: "n"(barrier), "n"(items) : "memory")

// A warp group gives up all but so many registers for each work-item, or waits to have so many.
#define give_registers(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count))
#define take_registers(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count))

// True in one work-item of a warp.
INLINE bool elected(void) {
    uint yes;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(yes));
    return yes;
}

INLINE uint from_lane(uint value, uint lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
    return value;
}

INLINE bool in_any_lane(bool condition) {
    uint yes = condition;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }" : "+r"(yes));
    return yes;
}

// How many were counted before. The count goes back to zero after the `last`, who sees what all the others wrote.
INLINE uint count_in(global uint *count, uint last) {
    uint before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(last) : "memory");
    return before;
}

INLINE uint add_bytes(uint word, uint sum) {
    asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    return sum;
}
