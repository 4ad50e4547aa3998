// The tile kernel for maxima and sums, which stay in registers. Sums can bring dot products along.
#pragma once

#include "cpu/held_row.h"

namespace paddle_ops {

// The two flags are bools, or constants that keep their tests out of the loop.
template <class T, unsigned kSteps, int kLanes, int kRegisters>
[[gnu::flatten, gnu::noinline]] bool reduce_tile(const Tile<T>& given, auto prefetches,
                                                 auto scattered) {
  using A = Acc<T>;
  using Int = IntLike<A>;
  using V = Vec<A, kLanes>;
  constexpr int kTileBytes = kRegisters * kLanes * sizeof(T);
  // A narrow tile has no time for the choice between two kinds of prefetch. Scattered weights
  // mark a backward pass, whose rows tend to be far away, so those always go to L2.
  constexpr bool kIsNarrow = kTileBytes <= kNarrowBytes;
  constexpr int kNearAhead = kIsNarrow ? 16 : 12;
  constexpr int kUnfolded = kBlockLanes<A, kLanes>;
  // A few registers would wait on their own additions, so entries take turns between two sums.
  constexpr int kSums = kSteps == kSum && kRegisters * V::kParts <= 4 ? 2 : 1;

  // A copy cannot alias the stores, so it stays in registers. There are too few of those for
  // everything, so most of what a segment needs once is read from `given`.
  const Tile<T> tile = given;
  const auto column = [&](int r) { return tile.template column<kLanes, kRegisters>(r); };
  const auto weight_of = [&](int64_t e) {
    if (!scattered) return tile.weights[e];
    if (prefetches) prefetch<1>(tile.weights, tile.positions[e + kLookahead]);
    if constexpr (kSteps & kDot) prefetch<1>(tile.scattered_dots, tile.positions[e]);
    return tile.weights[uint32_t(tile.positions[e])];
  };
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride, base = tile.bounds[0];
  const bool rounds = !std::is_same_v<T, A> && tile.rounds;
  HeldRow<T, kLanes, kRegisters> held(tile);
  int64_t e = 0, result_start = 0;

  for (const int64_t *bound = tile.bounds, *last = bound + tile.segments; bound < last; ++bound) {
    const int64_t s = bound - given.bounds, end = bound[1] - base;
    V sums[kSums][kRegisters] = {};
    Best<A, kLanes> best[kRegisters];
    if constexpr (kSteps & kDot) held.load(given, s, prefetches);
    if constexpr (kSteps & kMax) {
      UNROLL for (int r = 0; r < kRegisters; ++r)
          best[r] = {splat<kLanes>(-kInfinity<A>), splat<kLanes>(Int(base + e))};
    }

    // Any turn may be the last: a loop for the remainder would add a mispredicted branch.
    while (e < end) {
      UNROLL for (int turn = 0; turn < kSums; ++turn) {
        if (!tile.is_valid(e, scattered)) [[unlikely]]
          return false;
        const T* row = source + uint32_t(tile.rows[e]) * stride;
        if (prefetches && (scattered || (!kIsNarrow && tile.prefetch == Prefetch::kToL2))) {
          prefetch<kTileBytes, Prefetch::kToL2>(source, tile.rows[e + kFarAhead] * stride);
        } else if (prefetches) {
          prefetch<kTileBytes>(source, tile.rows[e + kNearAhead] * stride);
        }
        const V weight = splat<kLanes>(weight_of(e));
        V dot{};
        UNROLL for (int r = 0; r < kRegisters; ++r) {
          const V x = load_columns<kLanes>(row + column(r));
          V term = x * weight;
          if constexpr (kSteps & kMasked) term = tile.where_won(term, s, e, column(r));
          if constexpr (kSteps & kSum) sums[turn][r] = sums[turn][r] + term;
          if constexpr (kSteps & kMax) best[r].challenge({term, splat<kLanes>(Int(base + e))});
          if constexpr (kSteps & kDot) dot = held.add_product(dot, x, r);
        }
        if constexpr (kSteps & kDot)
          store(tile.scratch + e * kUnfolded, fold<kUnfolded>(dot, Plus{}));
        if (++e == end) break;
      }
    }

    UNROLL for (int r = 0; r < kRegisters; ++r) {
      const int64_t at = result_start + column(r);
      if constexpr (kSteps & kSum) {
        if constexpr (kSums == 2) sums[0][r] = sums[0][r] + sums[1][r];
        if (rounds) {
          store_columns(tile.results, tile.results.template row<T>(0) + at, sums[0][r]);
        } else {
          store_columns(tile.results, tile.results.template row<A>(0) + at, sums[0][r]);
        }
      } else {
        store(tile.results.template row<A>(0) + at, best[r].value);
        store(given.best.template row<int32_t>(s) + column(r), best[r].entry);
      }
    }
    result_start += given.results.stride;
  }
  if constexpr (kSteps & kDot)
    finish_dots<A, kUnfolded>(given.dots, tile.scratch, e, given.adds_dots);
  return true;
}

}  // namespace paddle_ops
