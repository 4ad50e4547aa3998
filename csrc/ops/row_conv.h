// Depthwise convolution along each sequence, and its gradients.
#pragma once

#include "backend/short_filter.h"

namespace paddle_ops {

// One tap's products of input and gradient over a group of rows. The tap after the last stands for
// the bias. The taps also share out the group's gradient of x, while its rows are in the cache.
template <class T>
struct FilterTerms {
  Segments segments;
  Window window;
  Matrix x, grad;
  Depthwise transposed = {};
  Matrix grad_x = {};

  template <int N>
  KERNEL_INLINE Vec<Acc<T>, N> operator()(Lanes<N>, int64_t tap, int64_t c, int64_t begin,
                                          int64_t end) const {
    if (tap == window.length)
      return sum_of<T, N>(begin, end, [&](int64_t row) { return grad.row<T>(row) + c; });
    if (const int64_t share = ceil_div(end - begin, window.length); grad_x) {
      const int64_t first = begin + tap * share;
      segments.for_entries(
          Alone{}, first, lesser(end, first + share), [&](int64_t row, const Segment& sequence) {
            store(grad_x.row<T>(row) + c, transposed.convolve<T, N>(row, sequence, c));
          });
    }
    Vec<Acc<T>, N> sum{};
    const int64_t shift = window.start + tap;
    segments.for_parts(
        Alone{}, begin, end, [&](const Segment& sequence, int64_t first, int64_t last) {
          last = lesser(last, sequence.end - shift);
          for (int64_t row = greater(first, sequence.begin - shift); row < last; ++row) {
            sum = sum + load<N>(grad.row<T>(row) + c) * load<N>(x.row<T>(row + shift) + c);
          }
        });
    return sum;
  }

  void run(Call& call, const Matrix& out) const {
    // Every tap rereads its group from the cache; partial sums take a sixteenth of x at most.
    sum_over_batch<T>(call, *this, x.rows, greater<int64_t>(64, 16 * out.rows), out, false);
  }
};

// `state` is [B * (K - 1), D].
inline Depthwise depthwise(Call& call, const Tensor& x, const Tensor& weight,
                           const OptionalTensor& bias, const OptionalTensor& state,
                           const Tensor& offsets, int64_t start, bool has_silu) {
  const Matrix rows = call.input("x", x);
  const Matrix filter = call.input("weight", weight, {kAny, rows.width});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  const Window window = Window::checked(start, filter.rows);
  const int64_t kept = window.length - 1;
  require(!state || start == -kept, "a state needs a causal window");
  return {segments, window,
          rows,     call.input("initial_state", state, {segments.count * kept, rows.width}),
          filter,   call.input_row("bias", bias, rows.width),
          has_silu};
}

inline Tensor row_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& state, const Tensor& offsets, int64_t start,
                       bool has_silu) {
  Call call(x);
  const Depthwise conv = depthwise(call, x, weight, bias, state, offsets, start, has_silu);
  const Result out = call.result(sizes_of(x));
  call.dispatch([&]<class T>() {
    conv.is_short() ? short_filter<T>(call, conv, out) : ConvolveRows<T>{conv, out}.run(call);
  });
  return out.tensor;
}

template <class T>
void long_filter_backward(Call& call, const Depthwise& conv, Matrix grad, const Matrix& grad_x,
                          const Matrix& grad_filter) {
  if (conv.has_silu) grad = before_silu<T>(call, conv, grad, false);
  const Matrix& weight = conv.weight;
  const Matrix flipped{weight.row<T>(weight.rows - 1), weight.rows, weight.width, -weight.stride};
  const Depthwise transposed{conv.segments, conv.window.mirrored(), grad, {}, flipped, {}, false};
  if (!grad_filter) return ConvolveRows<T>{transposed, grad_x}.run(call);
  FilterTerms<T>{conv.segments, conv.window, conv.x, grad, transposed, grad_x}.run(call,
                                                                                   grad_filter);
}

// The gradient of x, and those of the weight and the bias as [K + 1, D], or no rows if not wanted.
// The state counts only as an input of the activation.
inline std::tuple<Tensor, Tensor> row_conv_backward(const Tensor& grad_out, const Tensor& x,
                                                    const Tensor& weight,
                                                    const OptionalTensor& bias,
                                                    const OptionalTensor& state,
                                                    const Tensor& offsets, int64_t start,
                                                    bool has_silu, bool with_filter) {
  Call call(x);
  const Depthwise conv = depthwise(call, x, weight, bias, state, offsets, start, has_silu);
  const Matrix grad = call.input("grad_out", grad_out, {conv.x.rows, conv.x.width});
  const Result grad_x = call.result(sizes_of(x));
  const Result grad_filter = call.result({with_filter ? conv.window.length + 1 : 0, grad.width});
  call.dispatch([&]<class T>() {
    if (conv.is_short()) return short_filter_backward<T>(call, conv, grad, grad_x, grad_filter);
    if (grad_x || grad_filter) long_filter_backward<T>(call, conv, grad, grad_x, grad_filter);
  });
  return {grad_x.tensor, grad_filter.tensor};
}

inline Tensor row_conv_backward_weight(const Tensor& x, const Tensor& grad_out,
                                       const Tensor& offsets, int64_t start, int64_t length) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Matrix grad = call.input("grad_out", grad_out, {rows.rows, rows.width});
  const Window window = Window::checked(start, length);
  const Result result = call.result({length, rows.width});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  call.dispatch([&]<class T>() { FilterTerms<T>{segments, window, rows, grad}.run(call, result); });
  return result.tensor;
}

PADDLE_OPS_ENTRIES(row_conv) {
  entries.add<&row_conv>("row_conv",
                         "(Tensor x, Tensor weight, Tensor? bias, Tensor? state, Tensor offsets, "
                         "int start, bool has_silu) -> Tensor");
  entries.add<&row_conv_backward>(
      "row_conv_backward",
      "(Tensor grad_out, Tensor x, Tensor weight, Tensor? bias, Tensor? state, Tensor offsets, "
      "int start, bool has_silu, bool with_filter) -> (Tensor, Tensor)");
  entries.add<&row_conv_backward_weight>(
      "row_conv_backward_weight",
      "(Tensor x, Tensor grad_out, Tensor offsets, int start, int length) -> Tensor");
}

}  // namespace paddle_ops
