// Integer intrinsics, bit casts, and the maths that CUDA adds to <math.h>. Fast-math is exact here.
#pragma once

#include <math.h>

#include <bit>
#include <limits>
#include <type_traits>

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __clzll(long long x) { return std::countl_zero(static_cast<unsigned long long>(x)); }
inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __brev(unsigned x) {
  unsigned result = 0;
  for (int i = 0; i < 32; ++i) result |= (x >> i & 1) << (31 - i);
  return result;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(static_cast<long long>(high) << 32 | static_cast<unsigned>(low));
}
inline int __float2int_rn(float x) { return nearbyintf(x); }
inline int __float2int_rd(float x) { return floorf(x); }
inline int __float2int_rz(float x) { return x; }
inline float __int2float_rn(int x) { return x; }
inline float __ll2float_rn(long long x) { return x; }
inline float __double2float_rn(double x) { return x; }

#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f
#define CUDART_INF double(INFINITY)
#define CUDART_NAN double(NAN)
#define CUDART_PI M_PI

// glibc declares these names without exporting them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

#define CUDA_ON_CPU_ROUNDED(prefix, T)                    \
  inline T __##prefix##add_rn(T a, T b) { return a + b; } \
  inline T __##prefix##sub_rn(T a, T b) { return a - b; } \
  inline T __##prefix##mul_rn(T a, T b) { return a * b; } \
  inline T __##prefix##div_rn(T a, T b) { return a / b; } \
  inline T __##prefix##rcp_rn(T a) { return 1 / a; }      \
  inline T __##prefix##sqrt_rn(T a) { return sqrt(a); }
CUDA_ON_CPU_ROUNDED(f, float)
CUDA_ON_CPU_ROUNDED(d, double)
#undef CUDA_ON_CPU_ROUNDED

inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double{x}); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// Templates, so that they yield to a C library that has the same functions.
template <class T>
auto rsqrt(T x) {
  return 1 / sqrt(x);
}
template <class T>
void sincospi(std::type_identity_t<T> x, T* sine, T* cosine) {
  int quadrant = 0;
  const long double angle = remquol(x, 0.5L, &quadrant) * M_PIl, s = sinl(angle), c = cosl(angle);
  const long double turns[] = {s, c, -s, -c};
  *sine = turns[quadrant & 3];
  *cosine = turns[(quadrant + 1) & 3];
}
template <class T>
T sinpi(T x) {
  T s, c;
  return sincospi(x, &s, &c), s;
}
template <class T>
T cospi(T x) {
  T s, c;
  return sincospi(x, &s, &c), c;
}
template <class = void>
float rsqrtf(float x) {
  return rsqrt(x);
}
template <class = void>
float sinpif(float x) {
  return sinpi(x);
}
template <class = void>
float cospif(float x) {
  return cospi(x);
}
inline void sincospif(float x, float* sine, float* cosine) { sincospi(x, sine, cosine); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

// Overloads as in CUDA, not templates: they win over std::min, and the float ones ignore a NaN.
#define CUDA_ON_CPU_MIN_MAX(R, A, B)                               \
  inline R min(A a, B b) { return (R)a < (R)b || b != b ? a : b; } \
  inline R max(A a, B b) { return (R)a > (R)b || b != b ? a : b; }
#define CUDA_ON_CPU_MIN_MAX_PAIR(A, Wider) \
  CUDA_ON_CPU_MIN_MAX(A, A, A)             \
  CUDA_ON_CPU_MIN_MAX(Wider, A, Wider)     \
  CUDA_ON_CPU_MIN_MAX(Wider, Wider, A)     \
  CUDA_ON_CPU_MIN_MAX(Wider, Wider, Wider)
CUDA_ON_CPU_MIN_MAX_PAIR(int, unsigned)
CUDA_ON_CPU_MIN_MAX_PAIR(long, unsigned long)
CUDA_ON_CPU_MIN_MAX_PAIR(long long, unsigned long long)
CUDA_ON_CPU_MIN_MAX_PAIR(float, double)
#undef CUDA_ON_CPU_MIN_MAX_PAIR
#undef CUDA_ON_CPU_MIN_MAX
