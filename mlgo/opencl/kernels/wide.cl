// The built-ins that take or give over 32 bytes, spelt so as to make no such call: see `Device.wide_calls`.

#undef convert_uint16
#undef convert_int8
#undef convert_int16
#undef convert_float8
#undef convert_float16
#undef convert_long8
#undef convert_long16
#undef convert_uchar16
#undef vloada_half16
#undef vstorea_half16

#define convert_uint16(v) __builtin_convertvector(v, uint16)
#define convert_int8(v) __builtin_convertvector(v, int8)
#define convert_int16(v) __builtin_convertvector(v, int16)
#define convert_float8(v) __builtin_convertvector(v, float8)
#define convert_float16(v) __builtin_convertvector(v, float16)
#define convert_long8(v) __builtin_convertvector(v, long8)
#define convert_long16(v) __builtin_convertvector(v, long16)
#define convert_uchar16(v) __builtin_convertvector(v, uchar16)
#define vloada_half16(i, p) (float16)(vloada_half8(2 * (i), p), vloada_half8(2 * (i) + 1, p))
#define vstorea_half16(v, i, p) (vstorea_half8((v).lo, 2 * (i), p), vstorea_half8((v).hi, 2 * (i) + 1, p))
