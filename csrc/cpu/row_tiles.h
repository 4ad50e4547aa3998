// Runs a functor on tiles: an item, which stands for some rows, by the columns of a few registers.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

// Loads that a functor should start before it uses the first. The processor looks ahead by itself.
template <int>
inline constexpr int kInFlight = 1;

// N elements that are about to be used.
template <class T, int N>
struct Fetched {
  const T* from;

  static KERNEL_INLINE Fetched at(const T* from) { return {from}; }
  KERNEL_INLINE Vec<Acc<T>, N> value() const { return load<N>(from); }
};

template <class A, int N>
KERNEL_INLINE Vec<A, N> sigmoid(const Vec<A, N>& x) {
  const Vec<A, N> small = exp_nonpositive(map([](auto v) { return v < 0 ? v : -v; }, x));
  const auto numerator = [](auto v, auto e, auto one) { return v < 0 ? e : one; };
  return map(numerator, x, small, splat<N>(A(1))) / (small + A(1));
}

// Calls f(Lanes<N>, item, column) on tiles that cover the items and their columns.
template <class T, int kRegisters = 1, class F>
void for_tiles(Call& call, const Work& work, const F& f) {
  call.for_rows<T>(work, [f, width = work.width](const Team<T>& team, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      team.template columns<kRegisters>(
          width, [&](auto lanes, int64_t c) LAMBDA_INLINE { f(lanes, item, c); });
    }
  });
}

}  // namespace paddle_ops
