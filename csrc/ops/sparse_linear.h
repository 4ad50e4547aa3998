// A linear layer with a sparse weight: the segment loop between two transposed copies.
#pragma once

#include "ops/epilogues.h"

namespace paddle_ops {

// out[samples, rows] = x[samples, columns] @ pattern.T + bias.
inline Tensor sparse_linear(const Tensor& values, const Tensor& x, const OptionalTensor& bias,
                            const PatternArguments& given) {
  Call call(x);
  const Pattern pattern(call, given);
  const Matrix samples = call.input("x", x, {kAny, pattern.columns()});
  const Result out = call.result({samples.rows, pattern.rows()});
  call.dispatch([&]<class T>() {
    // The loop takes and gives a row for each feature. A single sample already has that form.
    const int64_t batch = samples.rows;
    const auto room_for = [&](const Matrix& matrix) {
      return Matrix{batch == 1 ? matrix.data : call.scratch<T>(matrix.width, batch), matrix.width,
                    batch, batch};
    };
    Gather gather = make_gather(room_for(samples), pattern.by_rows(Report::kOnUse));
    gather.weights = call.array<T>("values", values, {pattern.entries(), 1});
    const T* added = call.array<T>("bias", bias, {out.width, 1});
    if (!out) return;

    const Matrix sums = room_for(out);
    if (samples && batch > 1) transpose(call, gather.source, samples);
    reduce_segments<T, Reduction::kSum>(call, gather,
                                        StoreSums<T>{sums, Pooling::kSum, 0, false, added});
    if (batch > 1) transpose(call, out, sums);
  });
  return out.tensor;
}

PADDLE_OPS_ENTRIES(sparse_linear) {
  entries.add<&sparse_linear>(
      "sparse_linear", "(Tensor values, Tensor x, Tensor? bias, " + kPattern + ") -> Tensor");
}

}  // namespace paddle_ops
