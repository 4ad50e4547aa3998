// Runs an operation on chunks of segments whose entries it must sweep more than once, as softmax
// does. A span is one chunk and the columns that fit in registers.
#pragma once

#include "backend/span_work.h"
#include "cpu/entry_spans.h"
#include "cpu/prefetch.h"

namespace paddle_ops {

// Lanes lie across the columns, and entries are visited one by one.
template <class T, int N>
struct ColumnSpan {
  using V = Vec<Acc<T>, N>;
  Segment chunk;
  Indices order;
  int64_t column;

  // The first sweep of a chunk has too little arithmetic to hide its loads, so the last sweep of
  // the chunk before starts them.
  struct LastVisit {
    Place<T, N> place;
    int64_t rows_ahead;

    KERNEL_INLINE V read(const Matrix& from, Acc<T> fill) const {
      prefetch<N * sizeof(T), Prefetch::kToL2>(from.row<T>(place.row) + place.column,
                                               rows_ahead * from.stride);
      return place.read(from, fill);
    }
  };

  template <class F>
  KERNEL_INLINE void each(F f) const {
    for (int64_t e = chunk.begin; e < chunk.end; ++e) f(Place<T, N>{order[e], column});
  }

  template <class F>
  KERNEL_INLINE void rewrite(const Matrix& out, F f) const {
    const int64_t ahead = order ? 0 : greater<int64_t>(chunk.length(), 8);
    each([&](const Place<T, N>& at) { at.write(out, f(LastVisit{at, ahead})); });
  }

  template <class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine) const {
    return value;
  }

  KERNEL_INLINE V restore(const Acc<T>* row) const { return load<N>(row + column); }
  KERNEL_INLINE void save(Acc<T>* row, const V& value) const { store(row + column, value); }
};

// Calls f(span) on the first chunk of every segment, or on all later chunks.
template <class T, Chunks kWhich, class F>
void for_spans(Call&, const SpanWork& work, const F& f) {
  const Segments& segments = work.segments;
  const bool is_flat = work.is_flat && !work.order;
  const auto visit = [&](const F& local, const Segment& chunk) {
    if (chunk.length() == 0) return;
    if (is_flat) return FlatSpans<T>::visit_chunk(local, chunk);
    Team<T>{}.template columns<4>(work.width, [&]<int N>(Lanes<N>, int64_t column) {
      local(ColumnSpan<T, N>{chunk, work.order, column});
    });
  };
  const int64_t count = kWhich == Chunks::kFirst ? segments.count : segments.slots();
  if (count == 0) return;
  const double cost = (8.0 * segments.entries / count + 64) * work.width;
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
    const F local = f;
    if constexpr (kWhich == Chunks::kFirst) {
      if (is_flat) return FlatSpans<T>::visit(local, segments, begin, end);
      for (int64_t i = begin; i < end; ++i) visit(local, segments[i].first_chunk());
    } else {
      segments.for_later_chunks(Alone{}, begin, end,
                                [&](const Segment& chunk) { visit(local, chunk); });
    }
  });
}

}  // namespace paddle_ops
