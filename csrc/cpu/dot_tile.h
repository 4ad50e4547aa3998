// The tile kernel for dot products. A segment's own row stays in registers.
#pragma once

#include "cpu/dot_groups.h"

namespace paddle_ops {

// `prefetches` is as in reduce_tile.
template <class T, unsigned kSteps, int kLanes, int kRegisters, Prefetch kWhere>
[[gnu::flatten, gnu::noinline]] bool dot_tile(const Tile<T>& given, auto prefetches) {
  using A = Acc<T>;
  using V = Vec<A, kLanes>;
  constexpr int kGroup = kBlockLanes<A, kLanes>;
  constexpr int kAhead = kWhere == Prefetch::kToL2 ? kFarAhead : 16;
  static_assert(kAhead + kGroup <= kLookahead);

  const Tile<T> tile = given;
  const auto column = [&](int r) { return tile.template column<kLanes, kRegisters>(r); };
  const WithoutOverlap<A, kLanes> without_overlap(tile.overlap);
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride;
  int64_t end = 0;

  for (int64_t s = 0; s < given.segments; ++s) {
    const auto held = held_row<kLanes, kRegisters>(given, s, without_overlap, prefetches);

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
        UNROLL for (int i = 0; i < kGroup; ++i) {
          const V x =
              without_overlap(load_columns<kLanes>(rows[i] + column(r)), r == kRegisters - 1);
          if constexpr (kSteps & kMasked) {
            dots[i] = dots[i] + tile.where_won(x * held[r], s, e + i, column(r));
          } else {
            dots[i] = multiply_add(x, held[r], dots[i]);
          }
        }
      }
      store_group(tile.scratch + e, dots);
    }
  }
  finish_dots(given, end);
  return true;
}

}  // namespace paddle_ops
