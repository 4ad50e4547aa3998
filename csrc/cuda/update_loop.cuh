// The segment loop for an epilogue that updates a table's rows, as an optimizer does.
#pragma once

#include "cuda/segment_loop.cuh"

namespace paddle_ops {

// An update may go over its row twice. A team that is as wide as the row gathers it only once.
template <class Epilogue>
struct KeepingSums {
  Epilogue epilogue;

  template <class T, int N, class StateAt>
  KERNEL_INLINE void operator()(const Segment& segment, const Reduced<T, N, StateAt>& row) const {
    Vec<Acc<T>, N> sum{};
    bool is_kept = false;
    const auto sum_at = [&](int64_t c) {
      if (!is_kept) sum = row.state_at(c);
      is_kept = row.width <= N << row.column_bits;
      return sum;
    };
    epilogue(segment, Reduced<T, N, decltype(sum_at)>{row, row.width, sum_at});
  }
};

// Calls epilogue(segment, sum) for every segment.
template <class T, class Epilogue>
void update_with_sums(Call& call, const Gather& gather, const Epilogue& epilogue) {
  const auto launch = [&](const auto& given) {
    if (gather.winners) return launch_segment_loop<T, Reduction::kSum, true>(call, gather, given);
    launch_segment_loop<T, Reduction::kSum, false>(call, gather, given);
  };
  if constexpr (Epilogue::kIsRowwise) {
    launch(KeepingSums<Epilogue>{epilogue});
  } else {
    launch(epilogue);
  }
}

}  // namespace paddle_ops
