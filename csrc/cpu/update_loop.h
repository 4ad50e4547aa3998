// The segment loop for an epilogue that updates scattered rows of its own, as an optimizer does.
#pragma once

#include "cpu/segment_loop.h"

namespace paddle_ops {

// Starts loading the table's and the state's rows for a later segment, then updates this one's.
template <class T, class Epilogue>
struct Prefetching {
  static constexpr int64_t kSegmentsAhead = 12;
  Epilogue epilogue;
  int64_t segment_count;

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& row) const {
    const auto later = epilogue.rows_of(lesser(segment.index + kSegmentsAhead, segment_count - 1));
    for (int64_t c = 0; c < row.width; c += 64 / sizeof(Acc<T>)) later.prefetch_line(c);
    if (row.width > 1) later.prefetch_line(row.width - 1);  // Rows straddle lines.
    epilogue(segment, row);
  }
};

// Calls epilogue(segment, sum) for every segment.
template <class T, class Epilogue>
void update_with_sums(Call& call, const Gather& gather, const Epilogue& epilogue) {
  const Prefetching<T, Epilogue> prefetching{epilogue, gather.segments.count};
  reduce_segments<T, Reduction::kSum>(call, gather, prefetching);
}

}  // namespace paddle_ops
