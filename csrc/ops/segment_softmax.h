// Softmax over each segment, column by column: of sequences, and of a sparse matrix's rows.
#pragma once

#include "backend/spans.h"
#include "ops/pattern.h"

namespace paddle_ops {

// Both directions summarise a segment, then rewrite each entry with that summary.
template <class V>
struct Summary {
  V sum, largest;
};

template <class T>
struct SoftmaxForward {
  using A = Acc<T>;
  Matrix out, x;

  // Starting from the lowest finite number avoids inf - inf when every score is -inf.
  // A NaN never becomes the largest, but it reaches the sum.
  template <class Span, class V = typename Span::V>
  KERNEL_INLINE Summary<V> summarize(const Span& span) const {
    V largest = splat<V::kLanes>(kLowest), sum{};
    span.each([&](const auto& at) { largest = Larger{}(largest, at.read(x, -kInfinity<A>)); });
    largest = span.across_entries(largest, Larger{});
    span.each(
        [&](const auto& at) { sum = sum + exp_nonpositive(at.read(x, -kInfinity<A>) - largest); });
    return {span.across_entries(sum, Plus{}), largest};
  }

  template <class V>
  KERNEL_INLINE Summary<V> merge(const Summary<V>& a, const Summary<V>& b) const {
    const V largest = Larger{}(a.largest, b.largest);
    return {
        a.sum * exp_nonpositive(a.largest - largest) + b.sum * exp_nonpositive(b.largest - largest),
        largest};
  }

  template <class Span, class V>
  KERNEL_INLINE void write(const Span& span, const Summary<V>& summary) const {
    const V scale = map([](auto sum) { return sum == 0 ? sum : 1 / sum; }, summary.sum);
    span.rewrite(out, [&](const auto& at) LAMBDA_INLINE {
      return exp_nonpositive(at.read(x, -kInfinity<A>) - summary.largest) * scale;
    });
  }

  static constexpr A kLowest = std::numeric_limits<A>::lowest();
};

template <class T>
struct SoftmaxBackward {
  Matrix out, grad, y;

  template <class Span, class V = typename Span::V>
  KERNEL_INLINE Summary<V> summarize(const Span& span) const {
    V sum{};
    span.each([&](const auto& at) { sum = multiply_add(at.read(grad, 0), at.read(y, 0), sum); });
    return {span.across_entries(sum, Plus{}), {}};
  }

  template <class V>
  KERNEL_INLINE Summary<V> merge(const Summary<V>& a, const Summary<V>& b) const {
    return {a.sum + b.sum, {}};
  }

  template <class Span, class V>
  KERNEL_INLINE void write(const Span& span, const Summary<V>& summary) const {
    span.rewrite(out,
                 [&](const auto& at) { return at.read(y, 0) * (at.read(grad, 0) - summary.sum); });
  }
};

// One summary per slot of a later chunk.
template <class A>
struct SummarySlots {
  Matrix rows;

  template <class Span, class V>
  KERNEL_INLINE void save(const Span& span, int64_t slot, const Summary<V>& summary) const {
    span.save(rows.row<A>(2 * slot), summary.sum);
    span.save(rows.row<A>(2 * slot + 1), summary.largest);
  }

  template <class Span>
  KERNEL_INLINE Summary<typename Span::V> restore(const Span& span, int64_t slot) const {
    return {span.restore(rows.row<A>(2 * slot)), span.restore(rows.row<A>(2 * slot + 1))};
  }
};

// A segment that fits in one chunk is done in kFinishFirst alone.
enum class Phase { kSummarizeLater, kFinishFirst, kWriteLater };

template <class A, class Direction, Phase kPhase>
struct SoftmaxPhase {
  Segments segments;
  Direction direction;
  SummarySlots<A> parts, totals;

  // A span without a chunk holds whole segments.
  template <class Span>
  KERNEL_INLINE void operator()(const Span& span) const {
    if constexpr (requires { span.chunk; }) {
      visit_chunk(span);
    } else {
      direction.write(span, direction.summarize(span));
    }
  }

  template <class Span>
  KERNEL_INLINE void visit_chunk(const Span& span) const {
    const int64_t own_slot = span.chunk.begin / kChunk;
    if constexpr (kPhase == Phase::kSummarizeLater) {
      parts.save(span, own_slot, direction.summarize(span));
    } else if constexpr (kPhase == Phase::kFinishFirst) {
      auto total = direction.summarize(span);
      if (span.chunk.length() < kChunk || !parts.rows) return direction.write(span, total);
      const Segment whole = segments[span.chunk.index];
      if (whole.length() > kChunk) {
        total = with_later_chunks(span, whole, total);
        totals.save(span, total_slot(whole), total);
      }
      direction.write(span, total);
    } else {
      direction.write(span, totals.restore(span, total_slot(segments[span.chunk.index])));
    }
  }

  static KERNEL_INLINE int64_t total_slot(const Segment& whole) { return whole.begin / kChunk + 1; }

  template <class Span, class V>
  KERNEL_INLINE Summary<V> with_later_chunks(const Span& span, const Segment& whole,
                                             Summary<V> total) const {
    if constexpr (kOnGpu) {
      return span.merge_later(
          total, whole, [&](int64_t slot) { return parts.restore(span, slot); },
          [&](const Summary<V>& a, const Summary<V>& b) { return direction.merge(a, b); });
    } else {
      whole.for_later_slots(
          [&](int64_t slot) { total = direction.merge(total, parts.restore(span, slot)); });
      return total;
    }
  }
};

template <class T, class Direction>
void run_softmax(Call& call, const SpanWork& work, const Direction& direction) {
  using A = Acc<T>;
  if (work.width == 0) return;
  const auto slots = [&] {
    const int64_t rows = 2 * work.segments.slots();
    return SummarySlots<A>{{call.scratch<A>(rows, work.width), rows, work.width, work.width}};
  };
  const SummarySlots<A> parts = slots(), totals = slots();
  const auto run = [&]<Phase kPhase>() {
    constexpr Chunks kWhich = kPhase == Phase::kFinishFirst ? Chunks::kFirst : Chunks::kLater;
    for_spans<T, kWhich>(
        call, work, SoftmaxPhase<A, Direction, kPhase>{work.segments, direction, parts, totals});
  };
  run.template operator()<Phase::kSummarizeLater>();
  run.template operator()<Phase::kFinishFirst>();
  run.template operator()<Phase::kWriteLater>();
}

// With `y`, the softmax's result, `x` is the gradient of y and the result that of the scores.
inline Tensor segment_softmax(const Tensor& x, const OptionalTensor& y,
                              const PatternArguments& given) {
  Call call(x);
  const Matrix rows = call.input("x", x), softmax = call.input("y", y, {rows.rows, rows.width});
  const Lists lists = Pattern(call, given, rows.rows, Slack::kRefused).by_rows(Report::kOnUse);
  const Result out = call.result(sizes_of(x));
  const bool is_flat = rows.width == 1 && rows.stride == 1 && (!y || softmax.stride == 1);
  const Indices order =
      lists.order ? call.indices("order", lists.order.data, rows.rows, rows.rows) : Indices{};
  const SpanWork work{lists.segments, order, rows.width, is_flat};
  call.dispatch([&]<class T>() {
    if (y) return run_softmax<T>(call, work, SoftmaxBackward<T>{out, rows, softmax});
    run_softmax<T>(call, work, SoftmaxForward<T>{out, rows});
  });
  return out.tensor;
}

PADDLE_OPS_ENTRIES(segment_softmax) {
  entries.add<&segment_softmax>("segment_softmax",
                                "(Tensor x, Tensor? y, " + kPattern + ") -> Tensor");
}

}  // namespace paddle_ops
