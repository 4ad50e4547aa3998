// Small steps on whole rows that several operators share.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

// Adjacent rows that one GPU team takes after searching for their sequence.
inline constexpr int64_t kStrip = 8;

// Columns that the CPU keeps in registers while it loops over taps or rows.
inline constexpr int kTileRegisters = 4;

template <class T, class A, int N>
KERNEL_INLINE void store_or_add(const Matrix& result, T* to, const Vec<A, N>& value,
                                bool accumulate) {
  if (!accumulate) return store_result(result, to, value);
  store(to, value + load<N>(to));
}

template <class AnyTeam, class T>
KERNEL_INLINE void fill_row(const AnyTeam& team, T* to, int64_t width, Acc<T> value) {
  team.columns(width, [&]<int N>(Lanes<N>, int64_t c) { store(to + c, splat<N>(value)); });
}

}  // namespace paddle_ops
