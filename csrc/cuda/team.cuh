// A team is the part of a warp that works on one row. Narrow rows get small teams, so no lane
// idles.
#pragma once

#include "cuda/vector.cuh"

namespace paddle_ops {

inline constexpr int kWarp = 32, kBlock = 256;

// Blocks that must fit on a multiprocessor: three leave a thread 80 registers, two leave it 128.
// Left to choose, ptxas spills to fit one more. Only floats fit in 80, and only from sm_90 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
template <class T>
inline constexpr int kResidentBlocks = sizeof(T) == 4 ? 3 : 2;
#else
template <class T>
inline constexpr int kResidentBlocks = 2;
#endif

// Lanes lie across the columns and, where rows are too narrow to fill a team, across entries too.
struct TeamShape {
  int column_bits = 0, entry_bits = 0;

  // Depends on the row's packs alone, so its rounding does not depend on the rest of the batch.
  static TeamShape covering(int64_t packs, int fewest_lanes = 1, int most_lanes = kWarp) {
    TeamShape shape;
    while (shape.lanes() < lesser<int64_t>(packs, most_lanes)) ++shape.column_bits;
    while (shape.lanes() < fewest_lanes) ++shape.entry_bits;
    return shape;
  }

  SHARED_INLINE int bits() const { return column_bits + entry_bits; }
  SHARED_INLINE int lanes() const { return 1 << bits(); }
};

KERNEL_INLINE int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
KERNEL_INLINE int64_t thread_count() { return int64_t(gridDim.x) * kBlock; }

template <class T, int N>
struct Team {
  TeamShape shape;

  KERNEL_INLINE int lane() const { return threadIdx.x & (shape.lanes() - 1); }
  KERNEL_INLINE int column_lane() const { return threadIdx.x & ((1 << shape.column_bits) - 1); }
  KERNEL_INLINE int entry_lane() const { return lane() >> shape.column_bits; }
  KERNEL_INLINE int entry_lanes() const { return 1 << shape.entry_bits; }
  KERNEL_INLINE bool leads() const { return lane() == 0; }
  KERNEL_INLINE unsigned members() const {
    return ~0u >> (kWarp - shape.lanes()) << (threadIdx.x % kWarp - lane());
  }

  // Calls f(i) for this team's share of [0, count).
  template <class F>
  KERNEL_INLINE void share(int64_t count, F f) const {
    for (int64_t i = thread_index() >> shape.bits(); i < count; i += thread_count() >> shape.bits())
      f(i);
  }

  // Calls f(Lanes<N>, column) for this lane's columns.
  template <int = 1, class F>
  KERNEL_INLINE void columns(int64_t width, F f) const {
    for (int64_t c = column_lane() * N; c < width; c += N << shape.column_bits) f(Lanes<N>{}, c);
  }

  // Loads are issued in batches: the compiler cannot move one ahead of a store that may alias it.
  KERNEL_INLINE void copy(const Matrix&, T* to, const T* from, int64_t width) const {
    constexpr int kBatch = 4;
    const int step = N << shape.column_bits;
    for (int64_t c = column_lane() * N; c < width; c += kBatch * step) {
      Words<T, N> words[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (c + i * step < width) words[i] = Words<T, N>::read(from + c + i * step);
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (c + i * step < width) words[i].write(to + c + i * step);
      }
    }
  }

  // The sum of `value` over the team, in every lane. Several sums share each round's wait.
  template <int kSums>
  KERNEL_INLINE Vec<Acc<T>, kSums> total(Vec<Acc<T>, kSums> value) const {
    for (int step = 1; step < shape.lanes(); step *= 2) {
      value = map([&](Acc<T> x) { return x + __shfl_xor_sync(members(), x, step); }, value);
    }
    return value;
  }
  KERNEL_INLINE Acc<T> total(Acc<T> value) const { return total(splat<1>(value)).part[0]; }

  // first_where for the whole team. Each lane probes one point, so eight need a third of the steps.
  template <class Predicate>
  KERNEL_INLINE uint32_t search(uint32_t low, uint32_t high, Predicate reached) const {
    while (low < high) {
      const uint32_t step = ((high - low) >> greater(shape.bits(), 1)) + 1;
      const uint32_t probe = low + (lane() + 1) * step - 1;
      low += step * __popc(__ballot_sync(members(), probe < high && !reached(probe)) & members());
      high = lesser(high, low + step - 1);
    }
    return low;
  }

  // Calls f(exchange) once per round of a butterfly among the lanes that share this column;
  // exchange(v) gives the partner's v. Lanes of other columns need not take part.
  template <class F>
  KERNEL_INLINE void meet_across_entries(F f) const {
    unsigned mask = 1u << (threadIdx.x % kWarp - lane() + column_lane());
    for (int step = 1 << shape.column_bits; step < shape.lanes(); step *= 2) mask |= mask << step;
    for (int step = 1 << shape.column_bits; step < shape.lanes(); step *= 2) {
      f([&](const auto& vector) {
        return map([&](auto x) { return __shfl_xor_sync(mask, x, step); }, vector);
      });
    }
  }

  template <class V, class Combine>
  KERNEL_INLINE V across_entries(V value, Combine combine) const {
    meet_across_entries([&](auto exchange) { value = combine(value, exchange(value)); });
    return value;
  }
};

}  // namespace paddle_ops
