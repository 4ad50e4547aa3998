// The tile kernel for maxima and sums, which stay in registers.
#pragma once

#include "cpu/tile.h"

namespace paddle_ops {

// A narrow AVX2 tile is bound by its loads, so long segments fetch four weights with each.
template <class T, unsigned kSteps, int kLanes, int kRegisters>
inline constexpr bool kCanShareWeightLoads = kRegisterBytes == 32 && std::is_same_v<T, float> &&
                                             kSteps == kSum && kLanes == 8 && kRegisters <= 4;

// weights[turn] in every lane. The compiler merges the loads of the four turns.
template <int N>
KERNEL_INLINE Vec<float, N> one_of_four(const float* weights, int turn) {
#ifdef __AVX2__
  const __m256 four = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(weights));
  return {turn == 0   ? _mm256_permute_ps(four, 0x00)
          : turn == 1 ? _mm256_permute_ps(four, 0x55)
          : turn == 2 ? _mm256_permute_ps(four, 0xaa)
                      : _mm256_permute_ps(four, 0xff)};
#else
  return splat<N>(weights[turn]);
#endif
}

// The two flags are bools, or constants that keep their tests out of the loop.
template <class T, unsigned kSteps, int kLanes, int kRegisters, bool kSharesWeightLoads = false>
[[gnu::flatten, gnu::noinline]] bool reduce_tile(const Tile<T>& given, auto prefetches,
                                                 auto scattered) {
  using A = Acc<T>;
  using Int = IntLike<A>;
  using V = Vec<A, kLanes>;
  constexpr int kTileBytes = kRegisters * kLanes * sizeof(T);
  // A few registers would wait on their own additions, so entries take turns between two sums.
  // With AVX2, the loads of four take as long as that wait.
  constexpr bool kIsLoadBound = kRegisterBytes == 32 && kRegisters == 4;
  constexpr int kSums = kSteps == kSum && kRegisters * V::kParts <= 4 && !kIsLoadBound ? 2 : 1;
  constexpr int kTurns = kSharesWeightLoads ? 4 : kSums;

  // A copy cannot alias the stores, so it stays in registers. Scattered weights leave too few of
  // those for what a segment needs only once.
  const Tile<T> tile = given;
  const Tile<T>& once = std::is_same_v<decltype(scattered), std::false_type> ? tile : given;
  const auto column = [&](int r) { return tile.template column<kLanes, kRegisters>(r); };
  const auto weight_of = [&](int64_t e, int turn) {
    if constexpr (kSharesWeightLoads) return one_of_four<kLanes>(tile.weights + (e - turn), turn);
    if (!scattered) return splat<kLanes>(tile.weights[e]);
    if (prefetches) prefetch<1>(tile.weights, tile.positions[e + kLookahead]);
    return splat<kLanes>(tile.weights[uint32_t(tile.positions[e])]);
  };
  // A narrow tile has no time for the choice between two kinds of prefetch. Scattered weights
  // mark a backward pass, whose rows tend to be far away; only AVX-512 processors gain from that.
  const bool is_far = (scattered && kRegisterBytes == 64) ||
                      (kTileBytes > kNarrowBytes && tile.prefetch == Prefetch::kToL2);
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride, base = tile.bounds[0];
  int64_t e = 0;

  for (int64_t s = 0; s < once.segments; ++s) {
    const int64_t end = once.bounds[s + 1] - once.bounds[0];
    V sums[kSums][kRegisters] = {};
    Best<A, kLanes> best[kRegisters];
    if constexpr (kSteps & kMax) {
      UNROLL for (int r = 0; r < kRegisters; ++r)
          best[r] = {splat<kLanes>(-kInfinity<A>), splat<kLanes>(Int(base + e))};
    }

    // Any turn may be the last: a loop for the remainder would add a mispredicted branch.
    while (e < end) {
      UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        if (!tile.is_valid(e, scattered)) [[unlikely]]
          return false;
        const T* row = in_register(source + uint32_t(tile.rows[e]) * stride);
        if (prefetches && is_far) {
          prefetch<kTileBytes, Prefetch::kToL2>(source, tile.rows[e + kFarAhead] * stride);
        } else if (prefetches) {
          prefetch<kTileBytes>(source, tile.rows[e + kNearAhead<kTileBytes>] * stride);
        }
        const V weight = weight_of(e, turn);
        V* sum = sums[turn % kSums];
        UNROLL for (int r = 0; r < kRegisters; ++r) {
          V term = load_columns<kLanes>(row + column(r)) * weight;
          if constexpr (kSteps & kMasked) term = tile.where_won(term, s, e, column(r));
          if constexpr (kSteps & kSum) sum[r] = sum[r] + term;
          if constexpr (kSteps & kMax) best[r].challenge({term, splat<kLanes>(Int(base + e))});
        }
        if (++e == end) break;
      }
    }

    if constexpr (kSteps & kSum) {
      with_result_row(once, s, [&](const Matrix& results, auto* row) LAMBDA_INLINE {
        UNROLL for (int r = 0; r < kRegisters; ++r) store_columns(
            results, row + column(r), kSums == 2 ? sums[0][r] + sums[kSums - 1][r] : sums[0][r]);
      });
    } else {
      A* values = in_register(given.results.template row<A>(s));
      int32_t* entries = in_register(given.best.template row<int32_t>(s));
      UNROLL for (int r = 0; r < kRegisters; ++r) {
        store(values + column(r), best[r].value);
        store(entries + column(r), best[r].entry);
      }
    }
  }
  return true;
}

}  // namespace paddle_ops
