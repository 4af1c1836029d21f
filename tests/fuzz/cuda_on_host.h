// What scalar CUDA needs to build with g++. Conversions follow the PTX manual, and share no code with the compiler.
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(fact) ((fact) ? (void)0 : abort())

struct { unsigned x, y, z; } threadIdx, blockIdx;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

// <math.h> would bring the C++ library, which takes longer to build than any kernel.
extern "C" {
float fabsf(float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
double fabs(double), fmin(double, double), fmax(double, double), rint(double), ldexp(double, int);
int ilogb(double);
}
#define isnan __builtin_isnan
#define isinf __builtin_isinf

#define ORDERED(Int) \
    inline Int min(Int a, Int b) { return a < b ? a : b; } \
    inline Int max(Int a, Int b) { return a < b ? b : a; }
ORDERED(int) ORDERED(unsigned) ORDERED(long long) ORDERED(unsigned long long)

#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

// A conversion to an integer saturates. NaN gives zero, or the sign bit if either side has 64 bits.
template <class Int, class Float> Int saturated(Float x) {
    const bool is_signed = Int(-1) < 0;
    const Int top_bit = Int(1ull << (8 * sizeof(Int) - 1)), low = is_signed ? top_bit : 0, high = ~low;
    if (x != x) return sizeof(Int) == 8 || sizeof(Float) == 8 ? top_bit : 0;
    return (long double)x <= low ? low : (long double)x >= high ? high : Int(x);
}

template <class Number> float toward_zero(Number x) {
    volatile Number given = x;
    fesetround(FE_TOWARDZERO);
    volatile float result = given;
    fesetround(FE_TONEAREST);
    return result;
}

#define CONVERSIONS(name, Int) \
    inline Int __float2##name##_rz(float x) { return saturated<Int>(x); } \
    inline Int __double2##name##_rz(double x) { return saturated<Int>(x); } \
    inline float __##name##2float_rz(Int x) { return toward_zero(x); }
CONVERSIONS(int, int) CONVERSIONS(uint, unsigned) CONVERSIONS(ll, long long) CONVERSIONS(ull, unsigned long long)
inline float __double2float_rz(double x) { return toward_zero(x); }
inline int __float2int_rn(float x) { return saturated<int>((float)rint(x)); }

// The nearest float of 16 bits with this many after the point.
inline unsigned short nearest(double x, int fraction) {
    const int bias = (1 << (14 - fraction)) - 1, infinity = (2 * bias + 1) << fraction;
    const int sign = __double_as_longlong(x) < 0 ? 0x8000 : 0;
    if (x != x || isinf(x)) return x != x ? 0x7fff : sign | infinity;
    const int exponent = max(ilogb(x), 1 - bias), units = rint(ldexp(fabs(x), fraction - exponent));
    return sign | min(((exponent + bias - 1) << fraction) + units, infinity);
}

inline unsigned short cvt_rn_f16_f32(float x) { return nearest(x, 10); }
inline float cvt_rn_f32_s32(int x) { return (float)x; }
inline unsigned short cvt_rn_bf16_f32(float x) { return nearest(x, 7); }
inline unsigned cvt_rn_f16x2_f32(float high, float low) { return unsigned(nearest(high, 10)) << 16 | nearest(low, 10); }
inline unsigned cvt_rn_bf16x2_f32(float high, float low) { return unsigned(nearest(high, 7)) << 16 | nearest(low, 7); }

inline float cvt_f32_f16(unsigned short x) {
    const int exponent = x >> 10 & 31, units = x & 1023;
    const float special = units ? __builtin_nanf("") : __builtin_inff();
    const float size = exponent == 31 ? special : ldexp(exponent ? units + 1024 : units, max(exponent, 1) - 25);
    return x >> 15 ? -size : size;
}

inline float cvt_f32_bf16(unsigned short x) { return __uint_as_float(unsigned(x) << 16); }

// Arithmetic on 16-bit floats, alone and in pairs. A product of two is exact in a double. Where a sum then is not, its
// last bit is made odd, so that it is rounded only once.
inline double sum_to_round(double a, double b) {
    const double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    const long long bits = __double_as_longlong(sum);
    return fabs(error) > 0 && !(bits & 1) ? __longlong_as_double(bits + ((error < 0) == (sum < 0) ? 1 : -1)) : sum;
}
inline double lesser(double a, double b) { return a != a || b < a || (a == b && __double_as_longlong(b) < 0) ? b : a; }

#define ON_HALVES(name, type, fraction, value) \
    inline unsigned short name##_##type(unsigned short x, unsigned short y = 0, unsigned short z = 0) { \
        const double a = cvt_f32_##type(x), b = cvt_f32_##type(y), c = cvt_f32_##type(z); \
        return nearest(value, fraction); \
    } \
    inline unsigned name##_##type##x2(unsigned x, unsigned y = 0, unsigned z = 0) { \
        return unsigned(name##_##type(x >> 16, y >> 16, z >> 16)) << 16 | name##_##type(x, y, z); \
    }
#define ARITHMETIC(name, value) ON_HALVES(name, f16, 10, value) ON_HALVES(name, bf16, 7, value)
ARITHMETIC(neg, -a) ARITHMETIC(abs, fabs(a)) ARITHMETIC(min, lesser(a, b)) ARITHMETIC(max, -lesser(-a, -b))
ARITHMETIC(min_NaN, a != a ? a : b != b ? b : lesser(a, b)) ARITHMETIC(max_NaN, a != a ? a : b != b ? b : -lesser(-a, -b))
ARITHMETIC(add_rn, a + b) ARITHMETIC(sub_rn, a - b) ARITHMETIC(mul_rn, a * b) ARITHMETIC(fma_rn, sum_to_round(a * b, c))

inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b == a * b ? a * b : __uint_as_float(0x7fffffff); }

inline unsigned prmt_b32(unsigned a, unsigned b, unsigned selector) {
    unsigned result = 0;
    for (int place = 0; place < 4; ++place) {
        const unsigned choice = selector >> 4 * place, byte = (choice & 4 ? b : a) >> 8 * (choice & 3) & 255;
        result |= (choice & 8 ? byte / 128 * 255 : byte) << 8 * place;
    }
    return result;
}

inline int bfe_s32(unsigned word, unsigned start, unsigned bits) { return int(word << 32 - start - bits) >> 32 - bits; }

inline int dp4a_s32_s32(unsigned a, unsigned b, int sum) {
    for (int at = 0; at < 32; at += 8) sum += (signed char)(a >> at) * (signed char)(b >> at);
    return sum;
}

inline unsigned lop3_b32(unsigned a, unsigned b, unsigned c, unsigned table) {
    unsigned result = 0;
    for (int row = 0; row < 8; ++row)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

inline char* read_array(size_t size) {
    void* array;
    if (posix_memalign(&array, 256, size) || fread(array, 1, size, stdin) != size) abort();
    return (char*)array;
}

inline void write_array(const char* array, size_t size) { fwrite(array, 1, size, stdout); }
