// The ways to pool a segment. The numbers match `Pooling` in segments/layout.py.
#pragma once

#include <cmath>

#include "ops/row_steps.h"

namespace paddle_ops {

enum class Pooling : int64_t { kSum, kMean, kSqrt, kMax, kMin, kFirst, kLast };

inline Pooling checked_pooling(int64_t code) {
  require(0 <= code && code <= int64_t(Pooling::kLast), "unknown reduction ", code);
  return Pooling(code);
}

// What a segment's sum is divided by.
template <class A>
struct Divisor {
  bool applies;
  A value;

  KERNEL_INLINE Divisor(Pooling pooling, int64_t length)
      : applies(pooling == Pooling::kMean || pooling == Pooling::kSqrt),
        value(pooling == Pooling::kSqrt ? std::sqrt(A(length)) : A(length)) {}

  template <int N>
  KERNEL_INLINE Vec<A, N> divide(const Vec<A, N>& sum) const {
    return applies ? sum / value : sum;
  }
};

}  // namespace paddle_ops
