// What the tile kernels that take dot products share.
//
// Entries go in groups, which share the shuffles that add up their lanes. A segment's last group
// runs on into later entries, whose own groups then overwrite those lanes. That costs less than a
// loop for the remainder, whose length no branch predictor can guess.
#pragma once

#include <array>
#include <functional>

#include "cpu/tile.h"

namespace paddle_ops {

// How many of N lanes lie in 16 bytes, and so how many entries make a group.
template <class A, int N>
inline constexpr int kBlockLanes = lesser<int>(N, 16 / sizeof(A));

// Within each 16 bytes, the lanes take the pairs of a first vector and then those of a second.
template <class A, int N>
constexpr int first_of_pair(int lane) {
  constexpr int kBlock = kBlockLanes<A, N>;
  const int within = lane % kBlock * 2;
  return lane / kBlock * kBlock + within / kBlock * N + within % kBlock;
}

// Adds neighbouring lanes until each 16 bytes hold one lane for each of the vectors. Shuffles
// within 16 bytes are the cheap ones.
template <int kCount, class A, int N>
KERNEL_INLINE Vec<A, N> add_neighbours(const Vec<A, N>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const auto a = add_neighbours<kCount / 2>(vectors).part[0];
    const auto b = add_neighbours<kCount / 2>(vectors + kCount / 2).part[0];
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Vec<A, N>{__builtin_shufflevector(a, b, first_of_pair<A, N>(I)...) +
                       __builtin_shufflevector(a, b, (first_of_pair<A, N>(I) + 1)...)};
    }(std::make_integer_sequence<int, N>());
  }
}

// Stores the sum of each entry's lanes.
template <class A, int N, int kGroup>
KERNEL_INLINE void store_group(A* to, const Vec<A, N> (&products)[kGroup]) {
  constexpr int kPartLanes = Vec<A, N>::kPartLanes;
  Vec<A, kPartLanes> folded[kGroup];
  UNROLL for (int i = 0; i < kGroup; ++i) folded[i] = fold<kPartLanes>(products[i], Plus{});
  store(to, fold<kGroup>(add_neighbours<kGroup>(folded), Plus{}));
}

// Moves a block's dot products out of the scratch, where a group had room to run on.
template <class T>
[[gnu::noinline]] void finish_dots(const Tile<T>& tile, int64_t entries) {
  Acc<T>* __restrict dots = tile.dots;
  const Acc<T>* __restrict found = tile.scratch;
  const bool adds = tile.adds_dots;
  for (int64_t e = 0; e < entries; ++e) dots[e] = adds ? dots[e] + found[e] : found[e];
}

// Clears the lanes in which a row's last register overlaps the one before. Both factors of a
// product need this, since zero times infinity is NaN.
template <class A, int N>
class WithoutOverlap {
  using Int = IntLike<A>;

 public:
  KERNEL_INLINE explicit WithoutOverlap(Int overlap)
      : is_new_(map([&](auto lane) { return lane >= overlap ? lane * 0 - 1 : lane * 0; },
                    lane_columns<Int, N>())) {}

  KERNEL_INLINE Vec<A, N> operator()(const Vec<A, N>& x, bool is_last) const {
    if (!is_last || N == 1) return x;
    return bits_as<A>(map(std::bit_and<>(), bits_as<Int>(x), is_new_));
  }

 private:
  Vec<Int, N> is_new_;
};

// Among scattered rows, the hardware does not notice that the segments' own follow each other.
inline constexpr int kHeldRowsAhead = 3;

// A tile of segment s's own row.
template <int kLanes, int kRegisters, class T>
KERNEL_INLINE auto held_row(const Tile<T>& tile, int64_t s,
                            const WithoutOverlap<Acc<T>, kLanes>& without_overlap,
                            bool prefetches) {
  const T* row = tile.held.template row<T>(s);
  if (prefetches) prefetch<kRegisters * kLanes * sizeof(T)>(row, kHeldRowsAhead * tile.held.stride);
  std::array<Vec<Acc<T>, kLanes>, kRegisters> held;
  UNROLL for (int r = 0; r < kRegisters; ++r) {
    const int64_t column = tile.template column<kLanes, kRegisters>(r);
    held[r] = without_overlap(load_columns<kLanes>(row + column), r == kRegisters - 1);
  }
  return held;
}

// Adds a * b to one register, however many they take.
template <class A, int N>
KERNEL_INLINE void add_products(Vec<A, Vec<A, N>::kPartLanes>& dot, const Vec<A, N>& a,
                                const Vec<A, N>& b) {
  UNROLL for (int p = 0; p < Vec<A, N>::kParts; ++p) dot =
      multiply_add({a.part[p]}, {b.part[p]}, dot);
}

}  // namespace paddle_ops
