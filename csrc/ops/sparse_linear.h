// A linear layer with a sparse weight: the segment loop between two transposed copies of the batch,
// or on the CPU a tile of the batch at a time.
#pragma once

#include "backend/choose.h"
#include "ops/epilogues.h"
#include "ops/sample_tiles.h"

namespace paddle_ops {

inline bool takes_tiles(const Pattern& pattern, int64_t samples) {
  return pattern.entries() > 0 && samples > 0 && pattern.rows() > 0 && pattern.columns() > 0 &&
         tiles_samples(samples, greater(pattern.rows(), pattern.columns()));
}

// out[samples, rows] = x[samples, columns] @ pattern.T + bias.
inline Tensor sparse_linear(const Tensor& values, const Tensor& x, const OptionalTensor& bias,
                            const PatternArguments& given) {
  Call call(x);
  const Pattern pattern(call, given);
  const Matrix samples = call.input("x", x, {kAny, pattern.columns()});
  const Result out = call.result({samples.rows, pattern.rows()});
  const void* weights = call.array<void>("values", values, {pattern.entries(), 1});
  const void* added = call.array<void>("bias", bias, {out.width, 1});
  if constexpr (!kOnGpu) {
    if (takes_tiles(pattern, samples.rows)) {
      multiply_in_tiles(call, {pattern.by_rows(), samples, weights, added, out});
      return out.tensor;
    }
  }
  call.dispatch([&]<class T>() {
    // The loop takes and gives a row for each feature. A single sample already has that form.
    const int64_t batch = samples.rows;
    const auto room_for = [&](const Matrix& matrix) {
      return Matrix{batch == 1 ? matrix.data : call.scratch<T>(matrix.width, batch), matrix.width,
                    batch, batch};
    };
    Gather gather = make_gather(room_for(samples), pattern.by_rows(Report::kOnUse));
    gather.weights = weights;
    if (!out) return;

    const Matrix sums = room_for(out);
    if (samples && batch > 1) transpose(call, gather.source, samples);
    reduce_segments<T, Reduction::kSum>(
        call, gather, StoreSums<T>{sums, Pooling::kSum, 0, false, static_cast<const T*>(added)});
    if (batch > 1) transpose(call, out, sums);
  });
  return out.tensor;
}

// The gradient of `values` if `x` is given, and that of `x` if `values` is; the other is empty.
// Where tiles do not serve there is neither, and the caller transposes the batch for a product.
inline std::tuple<OptionalTensor, OptionalTensor> tiled_linear_gradients(
    const Tensor& grad_out, const OptionalTensor& values, const OptionalTensor& x,
    const PatternArguments& given) {
  Call call(grad_out);
  const Pattern pattern(call, given);
  const int64_t samples = sizes_of(grad_out)[0];
  if (!takes_tiles(pattern, samples)) return {};
  const Matrix grad = call.input("grad", grad_out, {samples, pattern.rows()});
  const Matrix held = call.input("x", x, {samples, pattern.columns()});
  const void* weights = call.array<void>("values", values, {pattern.entries(), 1});
  const Result by_values = call.result_array({x ? pattern.entries() : 0});
  const Result by_x = call.result({values ? samples : 0, pattern.columns()});
  if constexpr (!kOnGpu) {
    if (values) {
      multiply_in_tiles(call,
                        {pattern.by_columns(), grad, weights, nullptr, by_x, held, by_values.data});
    } else if (x) {
      multiply_in_tiles(call,
                        {pattern.by_rows(), held, nullptr, nullptr, {}, grad, by_values.data});
    }
  }
  return {by_values.tensor, by_x.tensor};
}

PADDLE_OPS_ENTRIES(sparse_linear) {
  entries.add<&tiled_linear_gradients>(
      "tiled_linear_gradients",
      "(Tensor grad, Tensor? values, Tensor? x, " + kPattern + ") -> (Tensor?, Tensor?)");
  entries.add<&sparse_linear>(
      "sparse_linear", "(Tensor values, Tensor x, Tensor? bias, " + kPattern + ") -> Tensor");
}

}  // namespace paddle_ops
