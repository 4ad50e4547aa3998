// A linear layer with a sparse weight: the segment loop between two transposed copies.
#pragma once

#include "core/transpose.h"
#include "ops/segment_reduce.h"

namespace paddle_ops {

// A contiguous tensor with all dimensions before the last folded into the rows.
inline Matrix as_samples(const void* data, const Tensor& tensor) {
  const int64_t width = tensor.sizes().back();
  return {const_cast<void*>(data), width ? tensor.numel() / width : 0, width, width};
}

// out[..., segments] = x[..., inputs] @ pattern.T + bias, for a fresh and contiguous `out`.
// `x` is contiguous too, unless it comes `by_feature`, as [inputs, samples].
inline void sparse_linear_out(const Tensor& out, const Tensor& x, bool by_feature,
                              const Tensor& offsets, const Tensor& indices,
                              const OptionalTensor& order, const Tensor& values,
                              const OptionalTensor& bias) {
  Call call(x);
  call.dispatch([&]<class T>() {
    const Matrix result = as_samples(call.result_array<T>("out", out), out);
    const Matrix samples = by_feature ? Matrix{} : as_samples(call.array<T>("x", x, {}), x);
    // The loop takes and gives a row for each feature. A single sample already has that form.
    const auto room_for = [&](const Matrix& matrix) {
      const int64_t batch = result.rows;
      return Matrix{batch == 1 ? matrix.data : call.scratch<T>(matrix.width, batch), matrix.width,
                    batch, batch};
    };
    require(!result || samples.width == 0 || samples.rows == result.rows, "x has ", samples.rows,
            " samples, expected ", result.rows);
    const Matrix source =
        by_feature ? call.input("x", x, {kAny, result ? result.rows : kAny}) : room_for(samples);
    const Gather gather = make_gather(call, source, offsets, indices, order, values, 1, true);
    require(gather.segments.count == result.width, "out has ", result.width, " features, expected ",
            gather.segments.count);
    const T* added = bias ? call.array<T>("bias", *bias, {result.width, 1}) : nullptr;
    if (!result) return;

    const Matrix sums = room_for(result);
    if (samples && result.rows > 1) transpose(call, source, samples);
    reduce_segments<T, Reduction::kSum>(call, gather,
                                        StoreSums<T>{sums, Pooling::kSum, 0, false, added});
    if (result.rows > 1) transpose(call, result, sums);
  });
}

PADDLE_OPS_KERNELS(library) { library.impl("sparse_linear_out", TORCH_BOX(&sparse_linear_out)); }

}  // namespace paddle_ops
