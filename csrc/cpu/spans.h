// Runs an operation on chunks of segments whose entries it must sweep more than once, as softmax
// does. A span is one chunk and the columns that fit in registers.
#pragma once

#include "common/spans.h"

namespace paddle_ops {

// Lanes lie across the columns, and entries are visited one by one.
template <class T, int N>
struct ColumnSpan {
  using V = Vec<Acc<T>, N>;
  Segment chunk;
  Indices order;
  int64_t column;

  template <class F>
  KERNEL_INLINE void each(F f) const {
    for (int64_t e = chunk.begin; e < chunk.end; ++e) f(Place<T, N>{order[e], column});
  }

  template <class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine) const {
    return value;
  }

  KERNEL_INLINE V restore(const Acc<T>* row) const { return load<N>(row + column); }
  KERNEL_INLINE void save(Acc<T>* row, const V& value) const { store(row + column, value); }
};

// For one column of adjacent entries: lanes lie across the entries.
template <class T>
struct EntrySpan {
  using A = Acc<T>;
  static constexpr int N = kRegisterLanes<A>;
  using V = Vec<A, N>;
  Segment chunk;

  struct Run {
    int64_t entry, count;

    KERNEL_INLINE V read(const Matrix& from, A fill) const {
      const T* source = static_cast<const T*>(from.data) + entry;
      T tail[N] = {};
      if (entry + N > from.rows)
        source = static_cast<T*>(std::memcpy(tail, source, count * sizeof(T)));
      const auto keep = [&](auto x, auto other, auto lane) {
        return lane < IntLike<A>(count) ? x : other;
      };
      return map(keep, load<N>(source), splat<N>(fill), lane_numbers<IntLike<A>, N>());
    }

    KERNEL_INLINE void write(const Matrix& to, const V& value) const {
      store_first(static_cast<T*>(to.data) + entry, value, count);
    }
  };

  template <class F>
  KERNEL_INLINE void each(F f) const {
    for (int64_t e = chunk.begin; e < chunk.end; e += N)
      f(Run{e, lesser<int64_t>(N, chunk.end - e)});
  }

  template <class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine combine) const {
    return splat<N>(fold(value, combine).part[0]);
  }

  KERNEL_INLINE V restore(const A* row) const { return splat<N>(*row); }
  KERNEL_INLINE void save(A* row, const V& value) const { *row = value.part[0][0]; }
};

// Calls f(span) on the first chunk of every segment, or on all later chunks.
template <class T, Chunks kWhich, class F>
void for_spans(Call&, const SpanWork& work, const F& f) {
  const Segments& segments = work.segments;
  const auto visit = [&](const F& local, const Segment& chunk) {
    if (chunk.length() == 0) return;
    if (work.is_flat && !work.order) return local(EntrySpan<T>{chunk});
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
      for (int64_t i = begin; i < end; ++i) visit(local, segments[i].first_chunk());
    } else {
      segments.for_later_chunks(begin, end, [&](const Segment& chunk) { visit(local, chunk); });
    }
  });
}

}  // namespace paddle_ops
