// The rows that a convolution with any stride and dilation reads, or that its transpose reads.
#pragma once

#include "ops/window.h"

namespace paddle_ops {

struct ConvArguments {
  using Fields = std::tuple<Tensor, OptionalTensor, Tensor, Tensor, int64_t, int64_t, int64_t,
                            int64_t, int64_t, bool>;
  Tensor x;
  OptionalTensor padding;
  Tensor offsets, out_offsets;
  int64_t out_rows, start, length, stride, dilation;
  bool transposed;
};

inline const std::string kConv =
    "Tensor x, Tensor? padding, Tensor offsets, Tensor out_offsets, int out_rows, int start, "
    "int length, int stride, int dilation, bool transposed";

inline void require_steps(int64_t stride, int64_t dilation) {
  require(1 <= lesser(stride, dilation) && greater(stride, dilation) <= kMaxIndex,
          "stride and dilation are ", stride, " and ", dilation, ", expected values in [1, 2^31)");
}

// Tap k of output t reads position `t * stride + start + k * dilation` of its sequence in x.
// Transposed, the two change places: x holds the outputs' gradients.
struct ConvTaps {
  Matrix x, padding;
  Segments sources, segments;  // Of x, and of the result.
  int64_t start, length, stride, dilation;
  bool transposed;

  ConvTaps(Call& call, const ConvArguments& given)
      : start(given.start),
        length(given.length),
        stride(given.stride),
        dilation(given.dilation),
        transposed(given.transposed) {
    const Window window = Window::checked(start, length);
    require_steps(stride, dilation);
    x = call.input("x", given.x);
    require_index_size("the width of x", x.width);
    padding = call.input("padding_weight", given.padding, {window.padding_rows(), x.width});
    sources = call.segments("offsets", given.offsets, x.rows);
    const auto* bounds = call.index_array<int64_t>("offsets", given.out_offsets, sources.count + 1);
    segments = call.segments("offsets", bounds, sources.count, given.out_rows);
  }

  // A row of x, a row of padding, or null for zeros.
  template <class T>
  KERNEL_INLINE const T* at(const Segment& from, int64_t position) const {
    if (uint64_t(position) < uint64_t(from.length())) return x.row<T>(from.begin + position);
    if (!padding) return nullptr;
    const int64_t row = greater<int64_t>(0, -start) + position - (position < 0 ? 0 : from.length());
    return uint64_t(row) < uint64_t(padding.rows) ? padding.row<T>(row) : nullptr;
  }

  template <class T>
  KERNEL_INLINE const T* source(const Segment& from, int64_t t, int64_t tap) const {
    const int64_t shift = start + tap * dilation;
    if (!transposed) return at<T>(from, t * stride + shift);
    if (stride == 1) return at<T>(from, t - shift);
    return (t - shift) % stride == 0 ? at<T>(from, (t - shift) / stride) : nullptr;
  }
};

}  // namespace paddle_ops
