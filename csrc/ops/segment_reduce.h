// From one row per entry to one per segment: pooling and merges.
#pragma once

#include "ops/epilogues.h"

namespace paddle_ops {

void sum_segments(Call& call, const Gather& gather, const Matrix& out, Pooling pooling, double fill,
                  bool accumulate) {
  require(pooling <= Pooling::kSqrt, "reduction ", int64_t(pooling), " is not a sum");
  call.dispatch([&]<class T>() {
    reduce_segments<T, Reduction::kSum>(call, gather,
                                        StoreSums<T>{out, pooling, Acc<T>(fill), accumulate});
  });
}

std::tuple<Tensor, Tensor> extreme_of_segments(Call& call, Gather gather, const Sizes& sizes,
                                               bool minimum, double fill) {
  const Result out = call.result(sizes), winners = call.result(sizes, ScalarType::Int);
  gather.negated = minimum;
  call.dispatch([&]<class T>() {
    const Acc<T> sign = minimum ? -1 : 1;
    reduce_segments<T, Reduction::kMax>(
        call, gather, StoreBest<T>{out, winners, gather.order, sign, Acc<T>(fill)});
  });
  return {out.tensor, winners.tensor};
}

inline Tensor segment_reduce(const Tensor& x, const OptionalTensor& winners, int64_t code,
                             double fill, const PatternArguments& given) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Lists lists = Pattern(call, given, rows.rows).by_rows(Report::kOnUse);
  // The rows of x are the entries, in the caller's order.
  Gather gather =
      make_gather(rows, {lists.segments, lists.order, winners ? lists.order : Indices{}});
  set_winners(call, gather, winners, true);
  const Pooling pooling = checked_pooling(code);
  const Result out = call.result(with_rows(x, lists.segments.count));
  sum_segments(call, gather, out, pooling, fill);
  return out.tensor;
}

inline std::tuple<Tensor, Tensor> segment_extreme(const Tensor& x, const Tensor& offsets,
                                                  bool minimum, double fill) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  return extreme_of_segments(call, make_gather(rows, {segments}), with_rows(x, segments.count),
                             minimum, fill);
}

PADDLE_OPS_ENTRIES(segment_reduce) {
  entries.add<&segment_reduce>(
      "segment_reduce",
      "(Tensor x, Tensor? winners, int pooling, float fill, " + kPattern + ") -> Tensor");
  entries.add<&segment_extreme>(
      "segment_extreme",
      "(Tensor x, Tensor offsets, bool minimum, float fill) -> (Tensor, Tensor)");
}

}  // namespace paddle_ops
