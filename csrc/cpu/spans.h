// Runs an operation on chunks of segments whose entries it must sweep more than once, as softmax
// does. A span is one chunk and the columns that fit in registers.
#pragma once

#include <algorithm>

#include "common/spans.h"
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

// For one column of adjacent entries: lanes lie across the entries. With a fixed count of registers
// the sweeps are straight-line code, so the compiler loads and exponentiates only once.
inline constexpr int kAsNeeded = 0;

template <class T, int N, int kRegisters>
struct EntrySpan {
  using A = Acc<T>;
  using V = Vec<A, N>;
  Segment chunk;

  struct Run {
    int64_t entry, count;

    KERNEL_INLINE V read(const Matrix& from, A fill) const {
      const T* source = static_cast<const T*>(from.data) + entry;
      if (kRegisters == kAsNeeded && entry + N > from.rows) {
        T tail[N] = {};
        std::copy_n(source, count, tail);
        return keep_first(load<N>(tail), count, fill);
      }
      return keep_first(load<N>(source), count, fill);
    }
  };

  KERNEL_INLINE Run run(int64_t i) const {
    const int64_t left = chunk.length() - i * N;
    return {chunk.begin + i * N, kRegisters == kAsNeeded ? lesser<int64_t>(N, left)
                                 : i + 1 < kRegisters    ? N
                                                         : left};
  }

  template <class F>
  KERNEL_INLINE void each(F f) const {
    if constexpr (kRegisters == kAsNeeded) {
      for (int64_t i = 0; i * N < chunk.length(); ++i) f(run(i));
    } else {
      UNROLL for (int i = 0; i < kRegisters; ++i) f(run(i));
    }
  }

  template <class F>
  KERNEL_INLINE void rewrite(const Matrix& out, F f) const {
    const auto put = [&](const Run& at, const V& value) {
      store_first(static_cast<T*>(out.data) + at.entry, value, at.count);
    };
    if constexpr (kRegisters == kAsNeeded) {
      each([&](const Run& at) { put(at, f(at)); });
    } else {
      V values[kRegisters];
      UNROLL for (int i = 0; i < kRegisters; ++i) values[i] = f(run(i));
      UNROLL for (int i = 0; i < kRegisters; ++i) put(run(i), values[i]);
    }
  }

  template <class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine combine) const {
    return splat<N>(fold(value, combine).part[0]);
  }

  KERNEL_INLINE V restore(const A* row) const { return splat<N>(*row); }
  KERNEL_INLINE void save(A* row, const V& value) const { *row = value.part[0][0]; }
};

// Short chunks get a span of their size, unless its loads would pass the last entry.
template <class T, Chunks kWhich, class F>
KERNEL_INLINE void visit_entries(const F& f, const Segment& chunk, int64_t entries) {
  constexpr int N = kRegisterLanes<Acc<T>>, kFew = lesser(N, 4);
  const int64_t length = chunk.length();
  if constexpr (kWhich == Chunks::kFirst) {
    if (length <= 4 * N && chunk.end + N <= entries) {
      if (length <= kFew) return f(EntrySpan<T, kFew, 1>{chunk});
      if (length <= N) return f(EntrySpan<T, N, 1>{chunk});
      if (length <= 2 * N) return f(EntrySpan<T, N, 2>{chunk});
      if (length <= 3 * N) return f(EntrySpan<T, N, 3>{chunk});
      return f(EntrySpan<T, N, 4>{chunk});
    }
  }
  f(EntrySpan<T, N, kAsNeeded>{chunk});
}

// Calls f(span) on the first chunk of every segment, or on all later chunks.
template <class T, Chunks kWhich, class F>
void for_spans(Call&, const SpanWork& work, const F& f) {
  const Segments& segments = work.segments;
  const auto visit = [&](const F& local, const Segment& chunk) {
    if (chunk.length() == 0) return;
    if (work.is_flat && !work.order)
      return visit_entries<T, kWhich>(local, chunk, segments.entries);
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
