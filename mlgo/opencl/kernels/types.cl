// What each data type is in memory (Value, Output), in a register (Lane) and when summed (Sum).
// READ and WRITE move `w` lanes through an aligned pointer, which PoCL does 3x as fast as vloadN.

#pragma OPENCL FP_CONTRACT ON
#if CPU  // PoCL would print its warnings, of wide vectors and constant conditions, on the user's terminal
#pragma clang diagnostic ignored "-Weverything"
#endif

#define JOIN(a, b) a##b
#define VEC(type, w) JOIN(type, w)
#define CONVERT(type, w) JOIN(convert_##type, w)
#define AS(type, w) JOIN(as_##type, w)
#define VECTOR(type, w) union { VEC(type, w) v; type s[w]; }
#define INLINE static inline __attribute__((always_inline))
// Arrays stay in registers only while every index is a constant, so loops over them are unrolled.
#define EACH(i, count, stride) _Pragma("unroll") for (int i = 0; i < (count); i += (stride))
#define LOOP(i, count, stride) _Pragma("unroll 1") for (int i = 0; i < (count); i += (stride))
#if CPU  // a ragged edge is rare, and unrolling it would double the time of a build
#define EACH_BELOW(i, count, limit) LOOP(i, min(count, limit), 1)
#else
#define EACH_BELOW(i, count, limit) EACH(i, count, 1) if (i < (limit))
#endif

// A width of 1 is spelt like any other.
#define uchar1 uchar
#define ushort1 ushort
#define uint1 uint
#define int1 int
#define long1 long
#define float1 float
#define as_int1 as_int
#define as_uint1 as_uint
#define as_float1 as_float
#define convert_uchar1 convert_uchar
#define convert_uint1 convert_uint
#define convert_int1 convert_int
#define convert_float1 convert_float
#define convert_long1 convert_long
#define vloada_half1 vload_half
#define vstorea_half1 vstore_half

#if F32
#define Value float
#define Bits uint
#define Lane float
#define Sum float
#define Output float
#define READ(w, p) (*(global const VEC(float, w) *)(p))
#define WRITE(w, p, sums) (*(global VEC(float, w) *)(p) = (sums))

#elif F16
// Even a device with half arithmetic works in float: in half, small products vanish and modest sums overflow.
#define Value half
#define Bits ushort
#define Lane float
#define Sum float
#define Output half
#define READ(w, p) JOIN(vloada_half, w)(0, p)
#if CPU
#define WRITE(w, p, sums) JOIN(vstorea_half, w)(sums, 0, p)
#else  // NVIDIA's vstorea_half would store each half on its own
typedef ushort halves1; typedef uint halves2; typedef uint2 halves4; typedef uint4 halves8;
#define WRITE(w, p, sums) do { \
    VEC(halves, w) bits; \
    JOIN(vstorea_half, w)(sums, 0, (half *)&bits); \
    *(global VEC(halves, w) *)(p) = bits; \
} while (0)
#endif

#elif QASYMM8
#define Value uchar
#define Bits uchar
#define Lane uint
#if DEEP  // whose tiles are one column wide
#define Sum long
#define AS_LONGS(w, sums) (sums)
#else  // unsigned sums wrap without harm: the result is exact whenever it fits an int32
#define Sum uint
#define AS_LONGS(w, sums) CONVERT(long, w)(AS(int, w)(sums))
#endif
#if FOLD == 4  // a lane holds four neighbours along K, for dot4()
#define READ(w, p) (*(global const VEC(uint, w) *)(p))
#else
#define READ(w, p) CONVERT(uint, w)(*(global const VEC(uchar, w) *)(p))
#endif
#define Output uint
#define WRITE(w, p, sums) (*(global VEC(uint, w) *)(p) = (sums))
#endif

#define STEP (K0 / FOLD)  // lanes of K in a block
typedef VECTOR(Lane, N0) Row;
