// __half, __nv_bfloat16 and their pairs. Arithmetic runs in a wider type and rounds once.
#pragma once

#include "arithmetic.h"
#include "vectors.h"

// A namespace of its own, or argument-dependent lookup would offer the tool's names to the project.
namespace cuda_on_cpu::float16 {

struct HalfFormat {
  template <class T>
  static unsigned short encode(T x) {
    return std::bit_cast<unsigned short>(static_cast<_Float16>(x));
  }
  static float decode(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
};

struct BFloat16Format {
  static unsigned short encode(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static unsigned short encode(
      double x) {  // Through a float rounded to odd, which keeps ties exact.
    const float near = x;
    return encode(__uint_as_float((__float_as_uint(near) - (fabs(near) > fabs(x))) | (near != x)));
  }
  static float decode(unsigned short bits) { return __uint_as_float(unsigned{bits} << 16); }
};

template <class Format>
struct Float16 {
  Float16() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  Float16(T x)
      : bits(Format::encode(std::conditional_t<std::is_same_v<T, float>, float, double>(x))) {}
  operator float() const { return Format::decode(bits); }
  unsigned short bits;
};

template <class T>
struct alignas(4) Pair {
  T x, y;
};

#define CUDA_ON_CPU_OPERATOR(op, name)                         \
  template <class F>                                           \
  Float16<F> operator op(Float16<F> a, Float16<F> b) {         \
    return float(a) op float(b);                               \
  }                                                            \
  template <class F>                                           \
  Float16<F>& operator op## = (Float16<F> & a, Float16<F> b) { \
    return a = a op b;                                         \
  }                                                            \
  template <class F>                                           \
  Float16<F> name(Float16<F> a, Float16<F> b) {                \
    return a op b;                                             \
  }                                                            \
  template <class T>                                           \
  Pair<T> operator op(Pair<T> a, Pair<T> b) {                  \
    return {a.x op b.x, a.y op b.y};                           \
  }                                                            \
  template <class T>                                           \
  Pair<T>& operator op## = (Pair<T> & a, Pair<T> b) {          \
    return a = a op b;                                         \
  }                                                            \
  template <class T>                                           \
  Pair<T> name##2(Pair<T> a, Pair<T> b) {                      \
    return a op b;                                             \
  }
CUDA_ON_CPU_OPERATOR(+, __hadd)
CUDA_ON_CPU_OPERATOR(-, __hsub)
CUDA_ON_CPU_OPERATOR(*, __hmul)
CUDA_ON_CPU_OPERATOR(/, __hdiv)
#undef CUDA_ON_CPU_OPERATOR

// Argument-dependent lookup finds these for both formats.
template <class F>
Float16<F> operator-(Float16<F> a) {
  return -float(a);
}
template <class F>
Float16<F> __hneg(Float16<F> a) {
  return -a;
}
template <class F>
Float16<F> __habs(Float16<F> a) {
  return fabsf(a);
}
template <class F>
Float16<F> __hfma(Float16<F> a, Float16<F> b, Float16<F> c) {
  return double(a) * double(b) + double(c);
}
template <class F>
Float16<F> __hmax(Float16<F> a, Float16<F> b) {
  return fmaxf(a, b);
}
template <class F>
Float16<F> __hmin(Float16<F> a, Float16<F> b) {
  return fminf(a, b);
}
template <class F>
bool __hisnan(Float16<F> a) {
  return isnan(float(a));
}
template <class T>
Pair<T> __hfma2(Pair<T> a, Pair<T> b, Pair<T> c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
template <class T>
float __low2float(Pair<T> a) {
  return a.x;
}
template <class T>
float __high2float(Pair<T> a) {
  return a.y;
}

}  // namespace cuda_on_cpu::float16

#define CUDA_ON_CPU_FLOAT16(name, T, Format)                                    \
  using T = cuda_on_cpu::float16::Float16<cuda_on_cpu::float16::Format>;        \
  using T##2 = cuda_on_cpu::float16::Pair<T>;                                   \
  inline T __float2##name(float x) { return x; }                                \
  inline T __float2##name##_rn(float x) { return x; }                           \
  inline T __double2##name(double x) { return x; }                              \
  inline T __int2##name##_rn(int x) { return x; }                               \
  inline float __##name##2float(T x) { return x; }                              \
  inline short __##name##_as_short(T x) { return x.bits; }                      \
  inline unsigned short __##name##_as_ushort(T x) { return x.bits; }            \
  inline T __short_as_##name(short x) { return std::bit_cast<T>(x); }           \
  inline T __ushort_as_##name(unsigned short x) { return std::bit_cast<T>(x); } \
  inline T __low2##name(T##2 v) { return v.x; }                                 \
  inline T __high2##name(T##2 v) { return v.y; }                                \
  inline T##2 make_##name##2(T x, T y) { return {x, y}; }                       \
  inline T##2 __halves2##name##2(T x, T y) { return {x, y}; }                   \
  inline T##2 __##name##2##name##2(T x) { return {x, x}; }                      \
  inline T##2 __float2##name##2_rn(float x) { return {x, x}; }                  \
  inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }        \
  inline T##2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }            \
  inline float2 __##name##22float2(T##2 v) { return {v.x, v.y}; }
CUDA_ON_CPU_FLOAT16(half, __half, HalfFormat)
CUDA_ON_CPU_FLOAT16(bfloat16, __nv_bfloat16, BFloat16Format)
#undef CUDA_ON_CPU_FLOAT16

using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
