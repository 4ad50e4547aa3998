// A loop for stores whose addresses are themselves loaded, as in a permutation or a sort.
//
// A load may have to wait for the address of every earlier store: where it has hit one before, and
// always under the mitigation for speculative store bypass. One item at a time, such a loop then
// takes a load's whole latency per item. A batch that loads first and stores last takes it once.
#pragma once

#include "core/portable.h"

namespace paddle_ops {

template <int N, class Value, class Stage, class... Later>
KERNEL_INLINE void run_stages(int64_t first, const Value (&values)[N], Stage stage,
                              Later... later) {
  if constexpr (sizeof...(Later) == 0) {
    UNROLL for (int i = 0; i < N; ++i) stage(first + i, values[i]);
  } else {
    decltype(stage(first, values[0])) results[N];
    UNROLL for (int i = 0; i < N; ++i) results[i] = stage(first + i, values[i]);
    run_stages(first, results, later...);
  }
}

// Passes read(i) through each stage(i, previous result), for every i in [begin, end). Each stage
// sees the items in order, but may be some items ahead of the next stage.
template <class Read, class... Stages>
KERNEL_INLINE void in_stages(int64_t begin, int64_t end, Read read, Stages... stages) {
  const auto take = [&]<int N>(Lanes<N>) LAMBDA_INLINE {
    for (; begin + N <= end; begin += N) {
      decltype(read(begin)) values[N];
      UNROLL for (int i = 0; i < N; ++i) values[i] = read(begin + i);
      run_stages(begin, values, stages...);
    }
  };
  take(Lanes<4>{});  // More would not fit the registers.
  take(Lanes<1>{});
}

}  // namespace paddle_ops
