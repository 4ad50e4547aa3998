// A team is the part of a warp that works on one row. Narrow rows get small teams, so no lane
// idles.
#pragma once

#include "cuda/vector.cuh"

namespace paddle_ops {

inline constexpr int kWarp = 32, kBlock = 128;
inline constexpr unsigned kWholeWarp = ~0u;

// Blocks that must fit on a multiprocessor: six leave a thread 80 registers, four leave it 128.
// Left to choose, ptxas spills to fit one more. Only floats fit in 80, and only from sm_90 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
template <class T>
inline constexpr int kResidentBlocks = sizeof(T) == 4 ? 6 : 4;
#else
template <class T>
inline constexpr int kResidentBlocks = 4;
#endif

KERNEL_INLINE int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
KERNEL_INLINE int64_t thread_count() { return int64_t(gridDim.x) * kBlock; }

// Lanes lie across the columns and, where rows are too narrow to fill a team, across entries too.
struct TeamShape {
  int column_bits = 0, entry_bits = 0;

  // Depends on the row's packs alone, so its rounding does not depend on the rest of the batch.
  static TeamShape covering(int64_t packs) {
    TeamShape shape;
    while (shape.lanes() < lesser<int64_t>(packs, kWarp)) ++shape.column_bits;
    return shape;
  }

  // The same for a team that walks along a segment: eight lanes read a whole sector of indices.
  static TeamShape gathering(int64_t packs) {
    TeamShape shape = covering(packs);
    while (shape.lanes() < 8) ++shape.entry_bits;
    return shape;
  }

  SHARED_INLINE int bits() const { return column_bits + entry_bits; }
  SHARED_INLINE int lanes() const { return 1 << bits(); }
  KERNEL_INLINE int lane() const { return threadIdx.x & (lanes() - 1); }
  KERNEL_INLINE int column_lane() const { return threadIdx.x & ((1 << column_bits) - 1); }
  KERNEL_INLINE int entry_lane() const { return lane() >> column_bits; }
  KERNEL_INLINE int entry_lanes() const { return 1 << entry_bits; }
  KERNEL_INLINE bool leads() const { return lane() == 0; }
  KERNEL_INLINE unsigned members() const {
    return kWholeWarp >> (kWarp - lanes()) << (threadIdx.x % kWarp - lane());
  }

  // Which of the grid's teams this is.
  KERNEL_INLINE int64_t index() const { return thread_index() >> bits(); }

  // first_where for the whole team. Each lane probes one point, so eight need a third of the steps.
  template <class Index, class Predicate>
  KERNEL_INLINE Index search(Index low, Index high, Predicate reached) const {
    if (lanes() < 8) return first_where(low, high, reached);
    while (low < high) {
      const Index step = ((high - low) >> bits()) + 1, probe = low + (lane() + 1) * step - 1;
      low += step * __popc(__ballot_sync(members(), probe < high && !reached(probe)) & members());
      high = lesser(high, low + step - 1);
    }
    return low;
  }

  // Whether this is the last of `teams` to count itself. If so, it sees what the others wrote.
  KERNEL_INLINE bool arrives_last(uint32_t* arrived, uint32_t teams) const {
    __threadfence();
    __syncwarp(members());
    const bool is_last = leads() && atomicAdd(arrived, 1u) == teams - 1;
    __threadfence();
    __syncwarp(members());
    return __any_sync(members(), is_last);
  }
};

KERNEL_INLINE TeamShape whole_warp() { return {5, 0}; }

template <class T, int N>
struct Team : TeamShape {
  // Calls f(Lanes<N>, column) for this lane's columns.
  template <int = 1, class F>
  KERNEL_INLINE void columns(int64_t width, F f) const {
    for (int64_t c = column_lane() * N; c < width; c += N << column_bits) f(Lanes<N>{}, c);
  }

  // Calls f(column, result_at(column)) in one lane for each column. All lanes call result_at, if
  // need be for a column of another's, so that they can shuffle in it. Those results are dropped.
  template <class ResultAt, class F>
  KERNEL_INLINE void results(int64_t width, ResultAt result_at, F f) const {
    for (int64_t start = 0; start < width; start += N << column_bits) {
      const int64_t c = start + column_lane() * N;
      const auto result = result_at(lesser(c, width - N));
      if (c < width && entry_lane() == 0) f(c, result);
    }
  }

  // Calls f(column, value) for this lane's columns of a row.
  template <int = 1, class F>
  KERNEL_INLINE void read(const T* from, int64_t width, F f) const {
    read_words(from, width,
               [&](int64_t c, const Words<T, N>& words) { f(c, words.template unpack<Acc<T>>()); });
  }

  KERNEL_INLINE void copy(const Matrix&, T* to, const T* from, int64_t width) const {
    read_words(from, width, [&](int64_t c, const Words<T, N>& words) { words.write(to + c); });
  }

  // Loads are issued in batches: the compiler cannot move one ahead of a store that may alias it.
  template <class F>
  KERNEL_INLINE void read_words(const T* from, int64_t width, F f) const {
    constexpr int kBatch = 4;
    const int step = N << column_bits;
    for (int64_t c = column_lane() * N; c < width; c += kBatch * step) {
      Words<T, N> words[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (c + i * step < width) words[i] = Words<T, N>::read(from + c + i * step);
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (c + i * step < width) f(c + i * step, words[i]);
      }
    }
  }

  // The sum of `value` over the team, in every lane. Several sums share each round's wait.
  template <int kSums>
  KERNEL_INLINE Vec<Acc<T>, kSums> total(Vec<Acc<T>, kSums> value) const {
    for (int step = 1; step < lanes(); step *= 2) {
      value = map([&](Acc<T> x) { return x + __shfl_xor_sync(members(), x, step); }, value);
    }
    return value;
  }
  KERNEL_INLINE Acc<T> total(Acc<T> value) const { return total(splat<1>(value)).part[0]; }

  // Calls f(exchange) once per round of a butterfly among the lanes that share this column;
  // exchange(v) gives the partner's v. Lanes of other columns need not take part.
  template <class F>
  KERNEL_INLINE void meet_across_entries(F f) const {
    unsigned mask = 1u << (threadIdx.x % kWarp - lane() + column_lane());
    for (int step = 1 << column_bits; step < lanes(); step *= 2) mask |= mask << step;
    for (int step = 1 << column_bits; step < lanes(); step *= 2) {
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
