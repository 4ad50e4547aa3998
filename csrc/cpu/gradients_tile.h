// The tile kernel for sums and dot products from one pass: both gradients of a sparse product.
//
// AVX2's registers cannot hold a segment's sums and its own row at once. So both stay in L1, and a
// group of entries walks along its rows together, sharing each load and store of those two.
#pragma once

#include "cpu/dot_groups.h"

namespace paddle_ops {

inline constexpr int64_t kGradientsColumns = 256;  // The widest tile.

template <class T>
inline constexpr T kZeroRow[kGradientsColumns] = {};

// `own` if `left` is positive, and else zeros, without a branch to mispredict.
template <class T>
KERNEL_INLINE const T* own_or_zeros(const T* own, int64_t left, const T* zeros) {
  const uintptr_t is_own = -left >> 63;
  return reinterpret_cast<const T*>((uintptr_t(own) & is_own) | (uintptr_t(zeros) & ~is_own));
}

template <class T, int kLanes, bool kScattered>
[[gnu::flatten, gnu::noinline]] bool gradients_tile(const Tile<T>& given) {
  using A = Acc<T>;
  using V = Vec<A, kLanes>;
  constexpr int kGroup = kBlockLanes<A, kLanes>;
  constexpr int kLineColumns = greater<int>(kLanes, 64 / sizeof(T));
  constexpr int64_t kBytesAhead = 4 << 10;

  const Tile<T> tile = given;
  const WithoutOverlap<A, kLanes> without_overlap(tile.overlap);
  const T* source = tile.source.template row<T>(0);
  const int64_t stride = tile.source.stride;
  const int64_t leading = tile.last_column + tile.overlap;  // The columns of all registers but one.
  const T* zeros = kZeroRow<T> + tile.overlap;  // The last register may start before column 0.
  const int64_t row_bytes = (leading + kLanes) * sizeof(T);
  const int64_t ahead = std::clamp<int64_t>(kBytesAhead / row_bytes, kGroup, kFarAhead);
  V sums[kGradientsColumns / kLanes];
  std::fill_n(sums, leading / kLanes + 1, V{});
  int64_t end = 0;

  for (int64_t s = 0; s < given.segments; ++s) {
    const T* held = given.held.template row<T>(s);
    for (int64_t c = 0; c <= leading; c += kLineColumns)
      prefetch<1>(held, kHeldRowsAhead * given.held.stride + c);

    const int64_t begin = std::exchange(end, given.bounds[s + 1] - given.bounds[0]);
    for (int64_t e = begin; e < end; e += kGroup) {
      const T* rows[kGroup];
      const A* weight_at[kGroup];
      uintptr_t later[kGroup];
      if (!tile.template are_valid<kGroup>(e, kScattered)) [[unlikely]]
        return false;
      UNROLL for (int i = 0; i < kGroup; ++i) {
        rows[i] = source + uint32_t(tile.rows[e + i]) * stride;
        later[i] = in_register(address_of(source, tile.rows[e + i + ahead] * stride));
        weight_at[i] = tile.weights + (kScattered ? uint32_t(tile.positions[e + i]) : e + i);
        if (kScattered) prefetch<1>(tile.weights, tile.positions[e + i + kLookahead - kGroup]);
      }
      if (end - e < kGroup) {  // Later entries must add nothing, not even NaN.
        UNROLL for (int i = 1; i < kGroup; ++i) {
          rows[i] = own_or_zeros(rows[i], end - e - i, zeros);
          weight_at[i] = own_or_zeros(weight_at[i], end - e - i, kZeroRow<A>);
        }
      }

      V weights[kGroup];
      Vec<A, V::kPartLanes> dots[kGroup] = {};
      UNROLL for (int i = 0; i < kGroup; ++i) weights[i] = splat<kLanes>(*weight_at[i]);
      const auto take = [&](V& total, int64_t column, bool is_last) LAMBDA_INLINE {
        const V own = without_overlap(load_columns<kLanes>(held + column), is_last);
        V sum = total;
        UNROLL for (int i = 0; i < kGroup; ++i) {
          const V x = in_register(load_columns<kLanes>(rows[i] + column));
          sum = multiply_add(x, weights[i], sum);
          add_products(dots[i], without_overlap(x, is_last), own);
        }
        total = sum;
      };
      V* total = sums;
      int64_t c = 0;
      for (; c + kLineColumns <= leading; c += kLineColumns) {
        UNROLL for (const uintptr_t row : later) prefetch<1>(row + c * sizeof(T));
        UNROLL for (int k = 0; k < kLineColumns; k += kLanes) take(*total++, c + k, false);
      }
      UNROLL for (const uintptr_t row : later) prefetch<1>(row + c * sizeof(T));
      for (; c < leading; c += kLanes) take(*total++, c, false);
      take(*total, tile.last_column, true);
      store_group(tile.scratch + e, dots);
    }

    with_result_row(given, s, [&](const Matrix& results, auto* row) {
      const V zero = in_register(V{});  // Or clearing the sums would become a call of memset.
      V* total = sums;
      for (int64_t c = 0; c < leading; c += kLanes)
        store_columns(results, row + c, std::exchange(*total++, zero));
      store_columns(results, row + tile.last_column, std::exchange(*total, zero));
    });
  }
  finish_dots(given, end);
  return true;
}

template <class T, int kLanes>
bool run_gradients(const Tile<T>& tile) {
  if constexpr (std::is_same_v<T, Acc<T>>) {
    if (tile.scattered) return gradients_tile<T, kLanes, true>(tile);
  }
  return gradients_tile<T, kLanes, false>(tile);
}

}  // namespace paddle_ops
