// sum + the dot product of two sets of four bytes, in each spelling that a driver may know.

#if DOT_KHR  // Rusticl aborts on dot(uchar4, uchar4) of a constant, so this is the packed spelling
#define dot4(a, b, sum) ((sum) + dot_4x8packed_uu_uint(a, b))
#elif DOT_ARM_ACCUMULATE
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#define dot4(a, b, sum) arm_dot_acc(as_uchar4(a), as_uchar4(b), sum)
#elif DOT_ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define dot4(a, b, sum) ((sum) + arm_dot(as_uchar4(a), as_uchar4(b)))
#elif DOT_PTX
static inline uint dot4(uint a, uint b, uint sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
#elif DOT_PLAIN  // no instruction; lets the folded path be tested on any device
static inline uint dot4(uint a, uint b, uint sum) {
    uint4 products = convert_uint4(as_uchar4(a)) * convert_uint4(as_uchar4(b));
    return sum + products.x + products.y + products.z + products.w;
}
#endif
