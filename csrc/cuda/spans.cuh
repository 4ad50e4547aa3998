// Runs an operation on chunks of segments whose entries it must sweep more than once, as softmax
// does. A span is one chunk and one lane's columns.
#pragma once

#include "common/spans.h"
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

  template <class T, int N>
  KERNEL_INLINE void operator()(const Team<T, N>& team, const Segment& segment) const {
    if (segment.length() == 0) return;
    team.columns(width,
                 [&](auto, int64_t c) { f(Span<T, N>{team, segment.first_chunk(), order, c}); });
  }
};

// Calls f(span) on the first chunk of every segment, or on all later chunks.
template <class T, Chunks kWhich, class F>
void for_spans(Call& call, const SpanWork& work, const F& f) {
  for_chunks<T, kWhich>(call, work.segments, work.width, work.width,
                        VisitSpans<F>{f, work.order, work.width});
}

}  // namespace paddle_ops
