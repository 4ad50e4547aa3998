// What the tile kernels that take dot products share.
#pragma once

#include <functional>

#include "cpu/tile.h"

namespace paddle_ops {

// How many of N lanes lie in 16 bytes.
template <class A, int N>
inline constexpr int kBlockLanes = lesser<int>(N, 16 / sizeof(A));

// A segment's own row, which multiplies the row of each of its entries.
template <class T, int kLanes, int kRegisters>
class HeldRow {
  using A = Acc<T>;
  using Int = IntLike<A>;
  using V = Vec<A, kLanes>;

 public:
  KERNEL_INLINE explicit HeldRow(const Tile<T>& tile)
      : is_new_(map([&](auto lane) { return lane >= Int(tile.overlap) ? lane * 0 - 1 : lane * 0; },
                    lane_columns<Int, kLanes>())) {}

  KERNEL_INLINE void load(const Tile<T>& tile, int64_t segment, bool prefetches) {
    // Among scattered rows, the hardware does not notice that these follow each other.
    constexpr int kSegmentsAhead = 3;
    const T* row = tile.held.template row<T>(segment);
    if (prefetches)
      prefetch<kRegisters * kLanes * sizeof(T)>(row, kSegmentsAhead * tile.held.stride);
    UNROLL for (int r = 0; r < kRegisters; ++r) {
      const int64_t column = tile.template column<kLanes, kRegisters>(r);
      registers_[r] = without_overlap(load_columns<kLanes>(row + column), r);
    }
  }

  // `dot` plus x times register r, lane by lane.
  KERNEL_INLINE V add_product(const V& dot, const V& x, int r) const {
    return multiply_add(without_overlap(x, r), registers_[r], dot);
  }

 private:
  // Both factors need this, since zero times infinity is NaN.
  KERNEL_INLINE V without_overlap(const V& x, int r) const {
    if (r < kRegisters - 1 || kLanes == 1) return x;
    return bits_as<A>(map(std::bit_and<>(), bits_as<Int>(x), is_new_));
  }

  Vec<Int, kLanes> is_new_;
  V registers_[kRegisters];
};

// Finishing the dot products of a whole block at once keeps the shuffles full width.
template <class A, int kLanes>
[[gnu::noinline]] void finish_dots(A* __restrict dots, const A* __restrict lanes, int64_t entries,
                                   bool adds) {
  for (int64_t e = 0; e < entries; ++e) {
    const A* x = lanes + e * kLanes;
    const A dot = kLanes == 4 ? (x[0] + x[1]) + (x[2] + x[3]) : kLanes == 2 ? x[0] + x[1] : x[0];
    dots[e] = adds ? dots[e] + dot : dot;
  }
}

}  // namespace paddle_ops
