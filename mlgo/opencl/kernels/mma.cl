// The instructions of the matrix family, in each spelling that a driver may know.
//
// mma() is sums + A B, where A has 16 rows, B has 8 columns, and each row and column is 8 words of K. A word is
// one TF32, two halves or four bytes. The 32 work-items of a warp all call it, and with g = lane / 4 and
// t = lane % 4 each holds:
//
//   a    = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]
//   b    = B[t][g], B[t + 4][g]
//   sums = C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]

#define Sum4 VEC(Sum, 4)
#define PER_WORD (4 / (int)sizeof(Bits))

#if MATRIX_PTX  // NVIDIA's, from Ampere on

#if F32
#define MMA "m16n8k8.row.col.f32.tf32.tf32.f32"
#define SUM_REGISTER "+f"
#elif F16
#define MMA "m16n8k16.row.col.f32.f16.f16.f32"
#define SUM_REGISTER "+f"
#else
#define MMA "m16n8k32.row.col.s32.u8.u8.s32"
#define SUM_REGISTER "+r"
#endif

INLINE Sum4 mma(uint4 a, uint2 b, Sum4 sums, local uint *exchange) {
    Sum x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned." MMA " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : SUM_REGISTER(x), SUM_REGISTER(y), SUM_REGISTER(z), SUM_REGISTER(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (Sum4)(x, y, z, w);
}

#define EXCHANGE_WORDS 0

#elif MATRIX_PLAIN  // no instruction; lets the family be tested on any device. The whole group must call together.

#undef EACH
#define EACH LOOP  // hundreds of barriers would take minutes to build

static Sum word_product(uint a, uint b) {
#if F32
    return as_float(a & 0xffffe000) * as_float(b & 0xffffe000);  // a TF32 ignores the last 13 bits
#elif F16
    float2 products = vload_half2(0, (const half *)&a) * vload_half2(0, (const half *)&b);
    return products.x + products.y;
#else
    uint4 products = convert_uint4(as_uchar4(a)) * convert_uint4(as_uchar4(b));
    return products.x + products.y + products.z + products.w;
#endif
}

INLINE Sum4 mma(uint4 a, uint2 b, Sum4 sums, local uint *exchange) {
    int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    local uint *rows = exchange, *columns = exchange + 16 * 8;
    barrier(CLK_LOCAL_MEM_FENCE);
    rows[g * 8 + t] = a.x, rows[(g + 8) * 8 + t] = a.y, rows[g * 8 + t + 4] = a.z, rows[(g + 8) * 8 + t + 4] = a.w;
    columns[g * 8 + t] = b.x, columns[g * 8 + t + 4] = b.y;
    barrier(CLK_LOCAL_MEM_FENCE);
    VECTOR(Sum, 4) result = {sums};
    for (int e = 0; e < 4 * 8; e++)
        result.s[e % 4] += word_product(rows[(g + e % 4 / 2 * 8) * 8 + e / 4], columns[(2 * t + e % 2) * 8 + e / 4]);
    return result.v;
}

#define EXCHANGE_WORDS (24 * 8)  // of local memory for each warp

#endif
