// The CPU's answer to a group of GPU lanes: one thread that sweeps a row with SIMD registers.
#pragma once

#include "core/segments.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace paddle_ops {

template <class T>
struct Team : Alone {
  static constexpr int kLanes = kRegisterLanes<Acc<T>>;

  // Covers [0, width) with calls of f(Lanes<N>, column), at most `kRegisters` registers at a time.
  template <int kRegisters = 1, class F>
  KERNEL_INLINE void columns(int64_t width, F f) const {
    int64_t column = 0;
    const auto sweep = [&]<int N>(Lanes<N> lanes) LAMBDA_INLINE {
      for (; column + N <= width; column += N) f(lanes, column);
    };
    if constexpr (kRegisters > 4) sweep(Lanes<kRegisters * kLanes>{});
    if constexpr (kRegisters > 1) sweep(Lanes<lesser(kRegisters, 4) * kLanes>{});
    sweep(Lanes<kLanes>{});
    if (column == width) return;
    if constexpr (kLanes > 4) sweep(Lanes<4>{});
    sweep(Lanes<1>{});
  }

  // The same with f(column, value), for the values of a row.
  template <int kRegisters = 1, class F>
  KERNEL_INLINE void read(const T* from, int64_t width, F f) const {
    columns<kRegisters>(width,
                        [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE { f(c, load<N>(from + c)); });
  }

  // `to` lies in `result`.
  KERNEL_INLINE void copy(const Matrix& result, T* to, const T* from, int64_t width) const {
    constexpr int kPerLine = 64 / sizeof(T);
    if (result.streams) {
      for (int64_t c = 0; c < width; c += kPerLine) {
        store_result(result, reinterpret_cast<int32_t*>(to + c),
                     load_as<int32_t, 16>(reinterpret_cast<const int32_t*>(from + c)));
      }
    } else if (width == 1) {
      *to = *from;
    } else {
      std::memmove(to, from, width * sizeof(T));
    }
  }

  KERNEL_INLINE bool leads() const { return true; }

  // The sum of `value` over the team.
  KERNEL_INLINE Acc<T> total(Acc<T> value) const { return value; }
};

}  // namespace paddle_ops
