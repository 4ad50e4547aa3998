// Runs an operation on chunks of segments whose entries it must sweep more than once, as softmax
// does. A span is one chunk and one lane's columns.
#pragma once

#include "backend/span_work.h"
#include "cuda/chunks.cuh"

namespace paddle_ops {

template <class T, int N>
struct Span : Team<T, N> {
  using V = Vec<Acc<T>, N>;
  Segment chunk;
  Indices order;
  int64_t column;

  template <class F>
  KERNEL_INLINE void each(F f) const {
    for (int64_t e = chunk.begin + this->entry_lane(); e < chunk.end; e += this->entry_lanes()) {
      f(Place<T, N>{order[e], column});
    }
  }

  template <class F>
  KERNEL_INLINE void rewrite(const Matrix& out, F f) const {
    each([&](const Place<T, N>& at) { at.write(out, f(at)); });
  }

  // Merges part(slot) for all of the segment's later chunks into `total`. Lanes take slots in turn.
  // Brought to one `largest`, their sums need only be added, which leaves all with the same bits.
  template <class Summary, class Part, class Merge>
  KERNEL_INLINE Summary merge_later(Summary total, const Segment& whole, Part part,
                                    Merge merge) const {
    constexpr int kInFlight = sizeof(Summary) <= 8 ? 4 : 1;  // Packs have no registers to spare.
    const int64_t step = this->entry_lanes(), begin = whole.begin / kChunk + 1;
    const int64_t end = begin + (whole.length() - 1) / kChunk;
    total.sum = select(this->entry_lane() == 0, total.sum, {});
    for (int64_t first = begin + this->entry_lane(); first < end; first += kInFlight * step) {
      Summary parts[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) parts[i] = part(lesser(first + i * step, end - 1));
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        total = merge(total, {select(first + i * step < end, parts[i].sum, {}), parts[i].largest});
      }
    }
    total = merge(total, {{}, this->across_entries(total.largest, Larger{})});
    return {this->across_entries(total.sum, Plus{}), total.largest};
  }

  KERNEL_INLINE V restore(const Acc<T>* row) const { return load<N>(row + column); }
  KERNEL_INLINE void save(Acc<T>* row, const V& value) const {
    if (this->entry_lane() == 0) store(row + column, value);
  }
};

template <class F>
struct VisitSpans {
  F f;
  Indices order;
  int64_t width;
  bool is_cut;  // Otherwise no segment was expected to be long, and one that is stays whole.

  template <class T, int N>
  KERNEL_INLINE void operator()(const Team<T, N>& team, const Segment& segment) const {
    if (segment.length() == 0) return;
    const Segment chunk = is_cut ? segment.first_chunk() : segment;
    team.columns(width, [&](auto, int64_t c) { f(Span<T, N>{team, chunk, order, c}); });
  }
};

// Calls f(span) on the first chunk of every segment, or on all later chunks.
template <class T, Chunks kWhich, class F>
void for_spans(Call& call, const SpanWork& work, const F& f) {
  for_chunks<T, kWhich>(call, work.segments, work.width,
                        VisitSpans<F>{f, work.order, work.width, work.segments.slots() > 0});
}

}  // namespace paddle_ops
