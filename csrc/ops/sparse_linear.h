// A linear layer with a sparse weight, and the transposed copies that it takes around its product.
#pragma once

#include "common/transpose.h"
#include "ops/segment_reduce.h"

namespace paddle_ops {

inline void transpose_out(const Tensor& out, const Tensor& x) {
  Call call(x);
  const Matrix source = call.input("x", x);
  transpose(call, call.result("out", out, {source.width, source.rows}), source);
}

// out[..., segments] = x[..., inputs] @ pattern.T + bias, for contiguous tensors and a fresh `out`.
inline void sparse_linear_out(const Tensor& out, const Tensor& x, const Tensor& offsets,
                              const Tensor& indices, const OptionalTensor& order,
                              const Tensor& values, const OptionalTensor& bias) {
  Call call(x);
  call.dispatch([&]<class T>() {
    const T* given = call.array<T>("x", x, {});
    T* result = call.result_array<T>("out", out);
    const int64_t inputs = x.sizes().back(), outputs = out.sizes().back();
    const int64_t batch = outputs ? out.numel() / outputs : 0;
    require(outputs == 0 || (inputs ? x.numel() / inputs == batch : x.numel() == 0),
            "x and out differ in their leading dimensions");

    // The loop gathers a row for each feature. A single sample already has that form.
    const auto by_feature = [&](const T* samples, int64_t features) {
      T* data = batch == 1 ? const_cast<T*>(samples) : call.scratch<T>(features, batch);
      return Matrix{data, features, batch, batch};
    };
    const Gather gather =
        make_gather(call, by_feature(given, inputs), offsets, indices, order, values, 1, true);
    require(gather.segments.count == outputs, "out has ", outputs, " features, expected ",
            gather.segments.count);
    const Matrix sums = by_feature(result, outputs);
    const T* added = bias ? call.array<T>("bias", *bias, {outputs, 1}) : nullptr;

    if (batch > 1) transpose(call, gather.source, {const_cast<T*>(given), batch, inputs, inputs});
    reduce_segments<T, Reduction::kSum>(call, gather,
                                        StoreSums<T>{sums, Pooling::kSum, 0, false, added});
    if (batch > 1) transpose(call, {result, batch, outputs, outputs}, sums);
  });
}

PADDLE_OPS_KERNELS(library) {
  library.impl("transpose_out", TORCH_BOX(&transpose_out));
  library.impl("sparse_linear_out", TORCH_BOX(&sparse_linear_out));
}

}  // namespace paddle_ops
