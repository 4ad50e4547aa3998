// N numbers held in registers, with the same arithmetic on both devices.
// Included by each back end's vector header, after it has defined kRegisterLanes and Register.
#pragma once

#include "core/portable.h"

namespace paddle_ops {

template <class A, int N>
struct Vec {
  using Scalar = A;
  static constexpr int kLanes = N;
  static constexpr int kPartLanes = lesser(N, kRegisterLanes<A>);
  static constexpr int kParts = N / kPartLanes;
  using Part = Register<A, kPartLanes>;
  Part part[kParts];
};

// Applies f to the operands register by register. Scalars and SIMD registers share their
// operators, so one generic lambda serves every back end.
template <class F, class A, int N, class... Rest>
KERNEL_INLINE Vec<A, N> map(F f, const Vec<A, N>& first, const Rest&... rest) {
  Vec<A, N> result;
  UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
    result.part[i] = f(first.part[i], rest.part[i]...);
  }
  return result;
}

template <int N, class A>
KERNEL_INLINE Vec<A, N> splat(A value) {
  Vec<A, N> result;
  UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
    result.part[i] = value - typename Vec<A, N>::Part{};
  }
  return result;
}

#define PADDLE_OPS_VECTOR_OPERATOR(op)                                                 \
  template <class A, int N>                                                            \
  KERNEL_INLINE Vec<A, N> operator op(const Vec<A, N>& a, const Vec<A, N>& b) {        \
    return map([](auto x, auto y) { return x op y; }, a, b);                           \
  }                                                                                    \
  template <class A, int N>                                                            \
  KERNEL_INLINE Vec<A, N> operator op(const Vec<A, N>& a, std::type_identity_t<A> b) { \
    return a op splat<N>(b);                                                           \
  }
PADDLE_OPS_VECTOR_OPERATOR(+)
PADDLE_OPS_VECTOR_OPERATOR(-)
PADDLE_OPS_VECTOR_OPERATOR(*)
PADDLE_OPS_VECTOR_OPERATOR(/)
#undef PADDLE_OPS_VECTOR_OPERATOR

struct Plus {
  template <class V>
  KERNEL_INLINE V operator()(const V& a, const V& b) const {
    return a + b;
  }
};

// A NaN in `b` is passed over.
struct Larger {
  template <class V>
  KERNEL_INLINE V operator()(const V& a, const V& b) const {
    return map([](auto x, auto y) { return y > x ? y : x; }, a, b);
  }
};

// `value` where `keys` equals `key`, and zero elsewhere. A select, so NaN stays out.
template <class A, int N>
KERNEL_INLINE Vec<A, N> where_equal(const Vec<IntLike<A>, N>& keys, int64_t key,
                                    const Vec<A, N>& value) {
  const auto keep = [](auto x, auto a, auto b) { return a == b ? x : decltype(x){}; };
  return map(keep, value, keys, splat<N>(IntLike<A>(key)));
}

// The largest value so far in each lane, and the entry that it came from.
template <class A, int N>
struct Best {
  Vec<A, N> value;
  Vec<IntLike<A>, N> entry;

  // NaN beats every number, and of equals the earlier one stays.
  KERNEL_INLINE void challenge(const Best& later) {
    UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
      const auto held = value.part[i], offered = later.value.part[i];
      const auto loses = (offered <= held) | (held != held);
      value.part[i] = loses ? held : offered;
      entry.part[i] = loses ? entry.part[i] : later.entry.part[i];
    }
  }
};

}  // namespace paddle_ops
