// Both gradients of a sparse product from one pass, where there are registers enough for a
// segment's sums and its own row at once.
#pragma once

#include "cpu/dot_groups.h"

namespace paddle_ops {

inline constexpr bool kGradientsFitRegisters = kRegisterBytes == 64;

template <class T, int kLanes, int kRegisters, Prefetch kWhere, bool kScattered>
[[gnu::flatten, gnu::noinline]] bool gradients_in_registers(const Tile<T>& given) {
  using A = Acc<T>;
  using V = Vec<A, kLanes>;
  constexpr int kGroup = kBlockLanes<A, kLanes>;
  constexpr int kTileBytes = kRegisters * kLanes * sizeof(T);
  constexpr int kAhead = kWhere == Prefetch::kToL2 ? kFarAhead : kNearAhead<kTileBytes>;

  const Tile<T> tile = given;
  const auto column = [&](int r) { return tile.template column<kLanes, kRegisters>(r); };
  const WithoutOverlap<A, kLanes> without_overlap(tile.overlap);
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride;
  int64_t end = 0;

  for (int64_t s = 0; s < given.segments; ++s) {
    const auto held = held_row<kLanes, kRegisters>(given, s, without_overlap, true);
    V sums[kRegisters] = {};

    const int64_t begin = std::exchange(end, given.bounds[s + 1] - given.bounds[0]);
    for (int64_t e = begin; e < end; e += kGroup) {
      if (!tile.template are_valid<kGroup>(e, kScattered)) [[unlikely]]
        return false;
      Vec<A, V::kPartLanes> dots[kGroup] = {};
      UNROLL for (int i = 0; i < kGroup; ++i) {
        if (i > 0 && e + i >= end) break;
        const T* row = in_register(source + uint32_t(tile.rows[e + i]) * stride);
        const uintptr_t later = in_register(address_of(source, tile.rows[e + i + kAhead] * stride));
        if (kScattered) prefetch<1>(tile.weights, tile.positions[e + i + kLookahead]);
        const V weight =
            splat<kLanes>(tile.weights[kScattered ? uint32_t(tile.positions[e + i]) : e + i]);
        UNROLL for (int r = 0; r < kRegisters; ++r) {
          if (const int byte = r * kLanes * sizeof(T); byte % 64 == 0)
            prefetch<1, kWhere>(later + byte);
          const V x = in_register(load_columns<kLanes>(row + column(r)));
          sums[r] = multiply_add(x, weight, sums[r]);
          add_products(dots[i], without_overlap(x, r == kRegisters - 1), held[r]);
        }
      }
      store_group(tile.scratch + e, dots);
    }

    with_result_row(given, s, [&](const Matrix& results, auto* row) LAMBDA_INLINE {
      UNROLL for (int r = 0; r < kRegisters; ++r) store_columns(results, row + column(r), sums[r]);
    });
  }
  finish_dots(given, end);
  return true;
}

template <class T, int kLanes, int kRegisters>
bool run_gradients_in_registers(const Tile<T>& tile) {
  // The segments' own rows and their sums pass through L3 too, and leave the source half of it.
  const bool is_far = double(tile.row_limit) * tile.source.stride * sizeof(T) > kFarBytes / 2;
  const auto run = [&]<bool kScattered>() {
    return is_far
               ? gradients_in_registers<T, kLanes, kRegisters, Prefetch::kToL2, kScattered>(tile)
               : gradients_in_registers<T, kLanes, kRegisters, Prefetch::kToL1, kScattered>(tile);
  };
  if constexpr (std::is_same_v<T, Acc<T>>) {
    if (tile.scattered) return run.template operator()<true>();
  }
  return run.template operator()<false>();
}

}  // namespace paddle_ops
