// Block barriers and warp collectives: the points at which a thread waits for others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#include "launch.h"

namespace cuda_on_cpu {

struct Lane {
  uint64_t in, out;
  int source;
};
// Sets `out` for the lanes in `mask` once all have arrived. Lanes meet only if they pass the same
// one.
using Combine = void (*)(Lane* lanes, unsigned mask);

uint64_t meet_warp(unsigned mask, Combine combine, uint64_t in, int source, Where at);
int meet_block(bool predicate, Where at);  // Returns how many predicates hold.
unsigned converged_lanes(Where at);

inline int thread_rank() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
inline int block_size() { return blockDim.x * blockDim.y * blockDim.z; }

template <class F>
void for_lanes(unsigned mask, F f) {
  for (; mask; mask &= mask - 1) f(__builtin_ctz(mask));
}

template <class T>
uint64_t to_bits(T value) {
  static_assert(sizeof(T) <= 8, "a warp intrinsic moves at most 8 bytes");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
T from_bits(uint64_t bits) {
  T value;
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

enum class Shuffle { kIndex, kUp, kDown, kXor };

// A lane outside the mask holds an undefined value on the device, and poison here.
template <Shuffle>
void exchange(Lane* lanes, unsigned mask) {
  for_lanes(mask, [&](int i) {
    const int source = lanes[i].source;
    lanes[i].out = mask >> source & 1 ? lanes[source].in : ~uint64_t{0};
  });
}

template <Shuffle kMode, class T>
T shuffle(unsigned mask, T value, int operand, int width, Where at) {
  if (width < 1 || width > 32 || (width & (width - 1)))
    fail("shuffle width " + std::to_string(width));
  const int lane = thread_rank() % 32, first = lane & -width;
  operand &= 31;
  int source = kMode == Shuffle::kIndex  ? first + operand % width
               : kMode == Shuffle::kUp   ? lane - operand
               : kMode == Shuffle::kDown ? lane + operand
                                         : lane ^ operand;
  if (source >= first + width || (kMode == Shuffle::kUp && source < first)) source = lane;
  return from_bits<T>(meet_warp(mask, exchange<kMode>, to_bits(value), source, at));
}

template <class T, class Op>
void fold(Lane* lanes, unsigned mask) {
  T total = from_bits<T>(lanes[__builtin_ctz(mask)].in);
  for_lanes(mask & (mask - 1), [&](int i) { total = Op{}(total, from_bits<T>(lanes[i].in)); });
  for_lanes(mask, [&](int i) { lanes[i].out = to_bits(total); });
}

inline void match(Lane* lanes, unsigned mask) {
  for_lanes(mask, [&](int i) {
    lanes[i].out = 0;
    for_lanes(mask, [&](int j) { lanes[i].out |= uint64_t{lanes[i].in == lanes[j].in} << j; });
  });
}

inline void pass(Lane*, unsigned) {}

namespace order {
struct Min {
  template <class T>
  T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};
struct Max {
  template <class T>
  T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};
}  // namespace order
using order::Min, order::Max;

}  // namespace cuda_on_cpu

#define CUDA_ON_CPU_AT cuda_on_cpu::Where at = cuda_on_cpu::Where::current()

inline void __syncthreads(CUDA_ON_CPU_AT) { cuda_on_cpu::meet_block(false, at); }
inline int __syncthreads_count(int p, CUDA_ON_CPU_AT) { return cuda_on_cpu::meet_block(p, at); }
inline int __syncthreads_or(int p, CUDA_ON_CPU_AT) { return cuda_on_cpu::meet_block(p, at) != 0; }
inline int __syncthreads_and(int p, CUDA_ON_CPU_AT) { return cuda_on_cpu::meet_block(!p, at) == 0; }

inline void __syncwarp(unsigned mask = ~0u, CUDA_ON_CPU_AT) {
  cuda_on_cpu::meet_warp(mask, cuda_on_cpu::pass, 0, 0, at);
}
inline unsigned __activemask(CUDA_ON_CPU_AT) { return cuda_on_cpu::converged_lanes(at); }
inline unsigned __ballot_sync(unsigned mask, int p, CUDA_ON_CPU_AT) {
  using namespace cuda_on_cpu;
  return meet_warp(mask, fold<uint64_t, std::bit_or<>>, uint64_t{p != 0} << thread_rank() % 32, 0,
                   at);
}
inline int __any_sync(unsigned mask, int p, CUDA_ON_CPU_AT) {
  return __ballot_sync(mask, p, at) != 0;
}
inline int __all_sync(unsigned mask, int p, CUDA_ON_CPU_AT) {
  return __ballot_sync(mask, !p, at) == 0;
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value, CUDA_ON_CPU_AT) {
  return cuda_on_cpu::meet_warp(mask, cuda_on_cpu::match, cuda_on_cpu::to_bits(value), 0, at);
}

#define CUDA_ON_CPU_SHUFFLE(name, mode)                                                       \
  template <class T>                                                                          \
  T name(unsigned mask, T value, int operand, int width = 32, CUDA_ON_CPU_AT) {               \
    return cuda_on_cpu::shuffle<cuda_on_cpu::Shuffle::mode>(mask, value, operand, width, at); \
  }
CUDA_ON_CPU_SHUFFLE(__shfl_sync, kIndex)
CUDA_ON_CPU_SHUFFLE(__shfl_up_sync, kUp)
CUDA_ON_CPU_SHUFFLE(__shfl_down_sync, kDown)
CUDA_ON_CPU_SHUFFLE(__shfl_xor_sync, kXor)
#undef CUDA_ON_CPU_SHUFFLE

#define CUDA_ON_CPU_REDUCE(name, T, Op)                                                           \
  inline T name(unsigned mask, T value, CUDA_ON_CPU_AT) {                                         \
    return cuda_on_cpu::meet_warp(mask, cuda_on_cpu::fold<T, Op>, cuda_on_cpu::to_bits(value), 0, \
                                  at);                                                            \
  }
CUDA_ON_CPU_REDUCE(__reduce_add_sync, int, std::plus<>)
CUDA_ON_CPU_REDUCE(__reduce_min_sync, int, cuda_on_cpu::Min)
CUDA_ON_CPU_REDUCE(__reduce_max_sync, int, cuda_on_cpu::Max)
CUDA_ON_CPU_REDUCE(__reduce_add_sync, unsigned, std::plus<>)
CUDA_ON_CPU_REDUCE(__reduce_min_sync, unsigned, cuda_on_cpu::Min)
CUDA_ON_CPU_REDUCE(__reduce_max_sync, unsigned, cuda_on_cpu::Max)
CUDA_ON_CPU_REDUCE(__reduce_and_sync, unsigned, std::bit_and<>)
CUDA_ON_CPU_REDUCE(__reduce_or_sync, unsigned, std::bit_or<>)
CUDA_ON_CPU_REDUCE(__reduce_xor_sync, unsigned, std::bit_xor<>)
#undef CUDA_ON_CPU_REDUCE
