// The tile kernel for dot products.
//
// Entries go in groups, which share the shuffles that add up their lanes. A segment's last group
// runs on into later entries, whose own groups then overwrite those lanes. That costs less than a
// loop for the remainder, whose length no branch predictor can guess.
#pragma once

#include "cpu/held_row.h"

namespace paddle_ops {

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

// `prefetches` is as in reduce_tile.
template <class T, unsigned kSteps, int kLanes, int kRegisters, Prefetch kWhere>
[[gnu::flatten, gnu::noinline]] bool dot_tile(const Tile<T>& given, auto prefetches) {
  using A = Acc<T>;
  using V = Vec<A, kLanes>;
  constexpr int kGroup = kBlockLanes<A, kLanes>;
  constexpr int kAhead = kWhere == Prefetch::kToL2 ? kFarAhead : 16;
  static_assert(kAhead + kGroup <= kLookahead);

  const Tile<T> tile = given;
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride;
  HeldRow<T, kLanes, kRegisters> held(tile);
  int64_t end = 0;

  for (int64_t s = 0; s < given.segments; ++s) {
    held.load(given, s, prefetches);
    const int64_t begin = std::exchange(end, given.bounds[s + 1] - given.bounds[0]);
    for (int64_t e = begin; e < end; e += kGroup) {
      const T* rows[kGroup];
      int64_t later[kGroup];
      UNROLL for (int i = 0; i < kGroup; ++i) {
        if (!tile.is_valid(e + i, false)) [[unlikely]]
          return false;
        rows[i] = source + uint32_t(tile.rows[e + i]) * stride;
        later[i] = tile.rows[e + i + kAhead] * stride;
      }

      V dots[kGroup] = {};
      UNROLL for (int r = 0; r < kRegisters; ++r) {
        // A line of each row at a time: whole rows at once would stall the loads behind them.
        if (prefetches && r * kLanes * sizeof(T) % 64 == 0) {
          UNROLL for (const int64_t row : later) prefetch<1, kWhere>(source, row + r * kLanes);
        }
        const int64_t column = tile.template column<kLanes, kRegisters>(r);
        UNROLL for (int i = 0; i < kGroup; ++i) {
          const V x = load_columns<kLanes>(rows[i] + column);
          if constexpr (kSteps & kMasked) {
            dots[i] = dots[i] + tile.where_won(held.add_product({}, x, r), s, e + i, column);
          } else {
            dots[i] = held.add_product(dots[i], x, r);
          }
        }
      }

      Vec<A, V::kPartLanes> folded[kGroup];
      UNROLL for (int i = 0; i < kGroup; ++i) folded[i] = fold<V::kPartLanes>(dots[i], Plus{});
      store(tile.scratch + e, fold<kGroup>(add_neighbours<kGroup>(folded), Plus{}));
    }
  }
  finish_dots<A, 1>(given.dots, tile.scratch, end, given.adds_dots);
  return true;
}

}  // namespace paddle_ops
