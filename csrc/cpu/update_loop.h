// The segment loop for an epilogue that updates scattered rows of its own, as an optimizer does.
//
// Reducing a block first waits for the source's rows and for the epilogue's in turn. Summing each
// short segment as it is needed keeps both kinds of load in flight together. The processor looks
// only so many instructions ahead for them, so every instruction in this loop costs bandwidth.
#pragma once

#include "core/config.h"
#include "cpu/segment_loop.h"

namespace paddle_ops {

inline constexpr int64_t kSegmentsAhead = 12, kEntriesAhead = 24;

template <class Epilogue>
KERNEL_INLINE auto later_rows(const Epilogue& epilogue, const Segment& segment, int64_t count) {
  return epilogue.rows_of(lesser(segment.index + kSegmentsAhead, count - 1));
}

// One short segment's sum, as the epilogue sees it. Each walk over the entries sums `kColumns`, of
// which the width is a positive multiple. A `kColumns` of 0 serves any width.
template <class T, int kColumns, class Epilogue>
struct SumOnDemand : Team<T> {
  const Gather& gather;
  const Epilogue& epilogue;
  Segment segment;  // Not empty.

  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    const auto later = later_rows(epilogue, segment, gather.segments.count);
    const auto take = [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE {
      constexpr int kLine = lesser<int>(N, 64 / sizeof(Acc<T>));
      Vec<Acc<T>, kLine> sums[N / kLine] = {};
      int64_t e = segment.begin;
      do {
        const T* next = source_at(lesser(e + kEntriesAhead, gather.segments.entries - 1), c);
        const T* row = source_at(e, c);
        prefetch<N * sizeof(T), Prefetch::kToL2>(next, 0);
        UNROLL for (int i = 0; i < N / kLine; ++i) sums[i] = sums[i] + load<kLine>(row + i * kLine);
      } while (++e < segment.end);
      UNROLL for (int i = 0; i < N / kLine; ++i) {
        later.prefetch_line(c + i * kLine);
        f(c + i * kLine, sums[i]);
      }
    };
    if constexpr (kColumns == 0) {
      this->template columns<4>(gather.source.width, take);
    } else {
      int64_t c = 0;
      do take(Lanes<kColumns>{}, c);
      while ((c += kColumns) < gather.source.width);
    }
  }

  KERNEL_INLINE const T* source_at(int64_t entry, int64_t column) const {
    return in_register(gather.source.row<T>(gather.rows[entry]) + column);
  }
};

template <class T, class Epilogue>
[[gnu::flatten]] void update_short_segments(const Block& block, const Gather& gather,
                                            const Epilogue& epilogue) {
  // Copies cannot alias the stores, so they stay in registers.
  const Epilogue local = epilogue;
  const Gather terms = gather;
  for (int64_t s = block.first, last = block.last; s < last; ++s) {
    const Segment segment = terms.segments[s];
    local(segment, SumOnDemand<T, 0, Epilogue>{{}, terms, local, segment});
  }
}

// The epilogue for the ordinary loop.
template <class T, class Epilogue>
struct Prefetching {
  Epilogue epilogue;
  int64_t segment_count;

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& row) const {
    const auto later = later_rows(epilogue, segment, segment_count);
    for (int64_t c = 0; c < row.width; c += 64 / sizeof(Acc<T>)) later.prefetch_line(c);
    if (row.width > 1) later.prefetch_line(row.width - 1);  // Rows straddle lines.
    epilogue(segment, row);
  }
};

// Calls epilogue(segment, sum) for every segment. The gather has checked indices and no weights.
template <class T, class Epilogue>
void update_with_sums(Call& call, const Gather& gather, const Epilogue& epilogue) {
  const int64_t width = gather.source.width;
  // Columns that fill no register would each take another walk over the entries.
  if (width == 0 || width % Team<T>::kLanes || gather.order || chosen("ordinary", 0)) {
    const Prefetching<T, Epilogue> prefetching{epilogue, gather.segments.count};
    return reduce_segments<T, Reduction::kSum>(call, gather, prefetching);
  }
  const auto update_short = update_short_segments<T, Epilogue>;
  const auto finish = [&](const Block& block, int64_t, int64_t) {
    if (!block.values) return update_short(block, gather, epilogue);
    const Reduced<T, Reduction::kSum> long_sum{{}, block.values.row<Acc<T>>(0), {}, 0, width};
    epilogue(gather.segments[block.first], long_sum);
  };
  const Sink sink{.finish = finish, .takes_slabs = false, .sums_itself = true};
  run_segment_loop<T>(call, gather, Reduction::kSum, sink, {});
}

}  // namespace paddle_ops
