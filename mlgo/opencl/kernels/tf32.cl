// How the matrix units multiply floats: as three products of TF32s, which have 11 bits.
//
// A float is the sum of two TF32s, to within its last two bits. Below 2^-113 the lower one loses bits to underflow,
// and from 2^115 the split overflows into a NaN. Either way the sum must end as a NaN, and is then worked out again.

#if F32
typedef struct { uint4 high, low; } Split;

// `least` starts at UINT_MAX, and keeps twice the bits of the smallest magnitude above zero, less one.
INLINE Split split(uint4 bits, uint *least) {
    uint4 magnitudes = 2 * bits - 1;
    *least = min(min(min(*least, magnitudes.x), magnitudes.y), min(magnitudes.z, magnitudes.w));
    float4 x = as_float4(bits), high = fma(x, -8192.0f, fma(x, 8192.0f, x));  // Veltkamp's rounding to 11 bits
    return (Split){as_uint4(high), as_uint4(x - high)};
}

INLINE bool met_underflow(uint least) { return least < 2 * as_uint(0x1p-113f) - 1; }
#endif
