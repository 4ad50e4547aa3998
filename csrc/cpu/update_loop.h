// The segment loop for an epilogue that updates scattered rows of its own, as an optimizer does.
//
// Reducing a block first waits for the source's rows and for the epilogue's in turn. Summing each
// short segment as it is needed keeps both kinds of load in flight together.
#pragma once

#include "cpu/segment_loop.h"

namespace paddle_ops {

inline constexpr int64_t kSegmentsAhead = 12, kEntriesAhead = 24;

// One segment's sum, as the epilogue sees it.
template <class T, class Epilogue>
struct SumOnDemand : Team<T> {
  const Gather& gather;
  const Epilogue& epilogue;
  Segment segment;
  const Acc<T>* finished;  // The sum of a long segment, which the tile kernels have formed.

  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    const int64_t later = lesser(segment.index + kSegmentsAhead, gather.segments.count - 1);
    this->template columns<4>(gather.source.width, [&]<int N>(Lanes<N>, int64_t c) {
      epilogue.template prefetch<N>(later, c);
      f(c, finished ? load<N>(finished + c) : sum<N>(c));
    });
  }

  template <int N>
  KERNEL_INLINE Vec<Acc<T>, N> sum(int64_t c) const {
    Vec<Acc<T>, N> total{};
    for (int64_t e = segment.begin; e < segment.end; ++e) {
      const int64_t later = lesser(e + kEntriesAhead, gather.segments.entries - 1);
      prefetch<N * sizeof(T), Prefetch::kToL2>(gather.source.row<T>(gather.rows[later]), c);
      total = total + load<N>(gather.source.row<T>(gather.rows[e]) + c);
    }
    return total;
  }
};

// Columns that fill no register would each take another walk over the entries, so rows that have
// them go through the ordinary loop.
template <class T, class Epilogue>
struct Prefetching {
  Epilogue epilogue;
  int64_t last_segment;

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& row) const {
    constexpr int kPerLine = 64 / sizeof(T);
    const int64_t later = lesser(segment.index + kSegmentsAhead, last_segment);
    for (int64_t c = 0; c < row.width; c += kPerLine)
      epilogue.template prefetch<kPerLine>(later, c);
    if (row.width > 1) epilogue.template prefetch<1>(later, row.width - 1);  // Rows straddle lines.
    epilogue(segment, row);
  }
};

// Calls epilogue(segment, sum) for every segment. The gather has checked indices and no weights.
template <class T, class Epilogue>
void update_segments(Call& call, const Gather& gather, const Epilogue& epilogue) {
  if (gather.source.width % Team<T>::kLanes) {
    const Prefetching<T, Epilogue> prefetching{epilogue, gather.segments.count - 1};
    return reduce_segments<T, Reduction::kSum>(call, gather, prefetching);
  }
  const auto finish = [&](const Block& block, int64_t, int64_t) {
    const Epilogue local = epilogue;
    const Gather terms = gather;
    const Acc<T>* finished = block.values.row<Acc<T>>(0);
    for (int64_t s = block.first, last = block.last; s < last; ++s) {
      const Segment segment = terms.segments[s];
      local(segment, SumOnDemand<T, Epilogue>{{}, terms, local, segment, finished});
    }
  };
  const Sink sink{.finish = finish, .takes_slabs = false, .sums_itself = true};
  run_segment_loop<T>(call, gather, Reduction::kSum, sink, {});
}

}  // namespace paddle_ops
