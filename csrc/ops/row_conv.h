// Depthwise convolution along each sequence, and the gradient of its filter.
#pragma once

#include "ops/grouped_sums.h"
#include "ops/window.h"

namespace paddle_ops {

template <class T>
struct ConvolveRows {
  Segments segments;
  Window window;
  Matrix out, x, weight, bias;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_entries(team, begin, end, [&](int64_t row, const Segment& sequence) {
      const Range taps = window.taps_inside(row, sequence);
      team.template columns<kTileRegisters>(x.width, [&]<int N>(Lanes<N>, int64_t c) {
        auto sum = bias ? load<N>(bias.row<T>(0) + c) : Vec<Acc<T>, N>{};
        for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
          sum = sum +
                load<N>(weight.row<T>(tap) + c) * load<N>(x.row<T>(row + window.start + tap) + c);
        }
        store_result(out, out.row<T>(row) + c, sum);
      });
    });
  }
};

// One tap's products of input and gradient, over a range of rows.
template <class T>
struct FilterTerms {
  Segments segments;
  int64_t start;
  Matrix x, grad;

  template <int N>
  KERNEL_INLINE Vec<Acc<T>, N> operator()(Lanes<N>, int64_t tap, int64_t c, int64_t begin,
                                          int64_t end) const {
    Vec<Acc<T>, N> sum{};
    const int64_t shift = start + tap;
    segments.for_parts(
        Alone{}, begin, end, [&](const Segment& sequence, int64_t first, int64_t last) {
          last = lesser(last, sequence.end - shift);
          for (int64_t row = greater(first, sequence.begin - shift); row < last; ++row) {
            sum = sum + load<N>(grad.row<T>(row) + c) * load<N>(x.row<T>(row + shift) + c);
          }
        });
    return sum;
  }
};

inline Tensor row_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                       const Tensor& offsets, int64_t start) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Matrix filter = call.input("weight", weight, {kAny, rows.width});
  const Matrix added = call.input_row("bias", bias, rows.width);
  const Result result = call.result(sizes_of(x));
  const Window window = Window::checked(start, filter.rows);
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  call.dispatch([&]<class T>() {
    call.for_rows<T>({rows.rows, rows.width, filter.rows, kStrip},
                     ConvolveRows<T>{segments, window, result, rows, filter, added});
  });
  return result.tensor;
}

inline Tensor row_conv_backward_weight(const Tensor& x, const Tensor& grad_out,
                                       const Tensor& offsets, int64_t start, int64_t length) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Matrix grad = call.input("grad_out", grad_out, {rows.rows, rows.width});
  const Window window = Window::checked(start, length);
  const Result result = call.result({length, rows.width});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  // Every tap rereads its group from the cache; partial sums take a sixteenth of x at most.
  const int64_t group_size = greater<int64_t>(64, 16 * window.length);
  call.dispatch([&]<class T>() {
    sum_over_batch<T>(call, FilterTerms<T>{segments, start, rows, grad}, rows.rows, group_size,
                      result, false);
  });
  return result.tensor;
}

PADDLE_OPS_ENTRIES(row_conv) {
  entries.add<&row_conv>(
      "row_conv", "(Tensor x, Tensor weight, Tensor? bias, Tensor offsets, int start) -> Tensor");
  entries.add<&row_conv_backward_weight>(
      "row_conv_backward_weight",
      "(Tensor x, Tensor grad_out, Tensor offsets, int start, int length) -> Tensor");
}

}  // namespace paddle_ops
