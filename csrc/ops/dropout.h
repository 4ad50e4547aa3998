// Dropout without a stored mask: a hash of the entry, the head and a seed decides.
#pragma once

#include <cmath>

#include "backend/call.h"

namespace paddle_ops {

// A bijection in which every input bit flips about half of the output bits.
template <class Bits>
KERNEL_INLINE Bits scramble(Bits x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// The draws of one head, or of a SIMD register of heads.
template <class Bits>
struct Draws {
  uint32_t entry_key;
  Bits head_key;

  // Uniform in [0, 2^30), for the entry at this position in the caller's order.
  KERNEL_INLINE Bits operator()(uint32_t position) const {
    return scramble<Bits>(head_key ^ scramble(position + entry_key)) >> 2;
  }
};

struct Dropout {
  const int64_t* seed = nullptr;  // In the device's memory, so that a CUDA graph draws anew.
  int32_t threshold = 0;          // A smaller draw drops its entry.
  double gain = 1;

  static Dropout checked(Call& call, const OptionalTensor& seed, double p) {
    require(0 <= p && p <= 1, "dropout_p is ", p, ", expected a value in [0, 1]");
    if (!seed) return {};
    return {call.index_array<int64_t>("seed", *seed, 1), int32_t(std::lround(std::ldexp(p, 30))),
            p < 1 ? 1 / (1 - p) : 0};
  }

  SHARED_INLINE explicit operator bool() const { return seed != nullptr; }

  template <class Bits>
  KERNEL_INLINE Draws<Bits> draws(Bits head) const {
    const uint64_t key = seed ? *seed : 0;
    return {uint32_t(key), head * 0x9e3779b9u + uint32_t(key >> 32)};
  }

  template <class A>
  KERNEL_INLINE A factor(const Draws<uint32_t>& draws, uint32_t position) const {
    return !seed || int32_t(draws(position)) >= threshold ? A(gain) : A(0);
  }
};

}  // namespace paddle_ops
