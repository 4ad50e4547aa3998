// Depthwise convolution with a filter of a few taps, as in Mamba.
//
// A thread walks down its columns with the filter and a window of rows in registers, so it reads
// each row once. The window ignores the ends of sequences; a mask per row says which taps count.
#pragma once

#include "ops/depthwise.h"

namespace paddle_ops {

// Bit k is set if tap k of the row lies inside its sequence. This spares the walks a search.
struct MarkTaps {
  Segments segments;
  Window window;
  uint8_t* masks;

  KERNEL_INLINE void operator()(int64_t row, int64_t) const {
    const Range taps = window.taps_inside(row, segments.holding(row));
    masks[row] = (1 << taps.end) - (1 << taps.begin);
  }
};

struct ShortFilter {
  Depthwise conv;
  const uint8_t* masks;
  int strip;

  // Long strips reread the fewest rows at their edges, but there must be threads for several waves.
  ShortFilter(Call& call, const Depthwise& conv, const char* choice, int64_t longest) : conv(conv) {
    constexpr int64_t kEnoughElements = 1 << 20, kShortest = 16, kMost = 1 << 20;
    const int64_t fitting = conv.x.rows * conv.x.width / kEnoughElements / kShortest * kShortest;
    strip = std::clamp<int64_t>(chosen(choice, std::clamp(fitting, kShortest, longest)), 1, kMost);
    uint8_t* marked = call.scratch<uint8_t>(conv.x.rows);
    call.for_items(conv.x.rows, MarkTaps{conv.segments, conv.window, marked});
    masks = marked;
  }

  Work work() const { return {ceil_div(conv.x.rows, strip), conv.x.width}; }
};

// The filter, and the rows under it as it moves down a column.
template <class T, int N, int kTaps>
struct SlidingWindow {
  using V = Vec<Acc<T>, N>;
  V taps[kTaps], bias, rows[kTaps];

  // Holds all but the last row of the window of `row`.
  KERNEL_INLINE SlidingWindow(const Depthwise& conv, int64_t row, int64_t c)
      : bias(conv.bias_at<T, N>(c)) {
    UNROLL for (int k = 0; k < kTaps; ++k) {
      taps[k] = k < conv.window.length ? load<N>(conv.weight.row<T>(k) + c) : V{};
      const int64_t at = row + conv.window.start + k - 1;
      rows[k] = k > 0 && 0 <= at && at < conv.x.rows ? load<N>(conv.x.row<T>(at) + c) : V{};
    }
  }

  KERNEL_INLINE void push(const V& row) {
    UNROLL for (int k = 1; k < kTaps; ++k) rows[k - 1] = rows[k];
    rows[kTaps - 1] = row;
  }

  KERNEL_INLINE V convolve(unsigned mask) const {
    V sum = bias;
    UNROLL for (int k = 0; k < kTaps; ++k) {
      if (mask >> k & 1) sum = multiply_add(taps[k], rows[k], sum);
    }
    return sum;
  }
};

// Walks down one column of a matrix. It stays on the last row once it gets there, so that loads
// need no condition; the masks keep such rows out of every sum.
template <class T, int N>
struct ColumnWalk {
  const T* at;
  int64_t stride;
  int rows_left;

  KERNEL_INLINE ColumnWalk(const Matrix& from, int64_t row, int64_t c, int steps)
      : stride(from.stride) {
    row = lesser(row, from.rows - 1);
    at = from.row<T>(row) + c;
    rows_left = lesser<int64_t>(from.rows - 1 - row, steps - 1);
  }

  KERNEL_INLINE Fetched<T, N> next() {
    const auto fetched = Fetched<T, N>::at(at);
    if (rows_left-- > 0) at += stride;
    return fetched;
  }
};

template <class T, int kTaps>
struct ShortForward : ShortFilter {
  static constexpr int kBlocks = kTaps > 4 ? 3 : 4;
  Matrix out;

  template <int N>
  KERNEL_INLINE void operator()(Lanes<N>, int64_t item, int64_t c) const {
    constexpr int kBatch = N > 1 ? 8 : 2;
    const int64_t begin = item * strip;
    const int count = lesser<int64_t>(strip, out.rows - begin);
    SlidingWindow<T, N, kTaps> window(conv, begin, c);
    ColumnWalk<T, N> x(conv.x, begin + conv.window.start + kTaps - 1, c, count);
    T* to = out.row<T>(begin) + c;
    for (int first = 0; first < count; first += kBatch) {
      Fetched<T, N> rows[kBatch];
      unsigned inside[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        rows[i] = x.next();
        inside[i] = first + i < count ? masks[begin + first + i] : 0;
      }
      UNROLL for (int i = 0; i < kBatch; ++i, to += out.stride) {
        window.push(rows[i].value());
        auto sum = window.convolve(inside[i]);
        if (conv.has_silu) sum = silu(sum);
        if (first + i < count) store(to, sum);
      }
    }
  }
};

// Row t spreads its gradient over the rows of its window, after which the first of those is
// complete. So a strip writes the rows `t + start`, and first repeats the steps that lead up to it.
template <class T, int kTaps>
struct ShortBackward : ShortFilter {
  static constexpr int kBlocks = kTaps > 4 || sizeof(T) == 8 ? 2 : 3;
  Matrix grad, grad_x, partials;  // Each strip has a partial sum for every tap, then the bias's.
  Matrix head_slopes;  // If given, it stands for `grad` and SiLU in the rows that read a state.

  template <int N>
  KERNEL_INLINE void operator()(Lanes<N>, int64_t item, int64_t c) const {
    using V = Vec<Acc<T>, N>;
    constexpr int kBatch = N == 1 ? 2 : 16 / sizeof(T);  // More would spill registers.
    const int length = conv.window.length, warm_up = lesser<int64_t>(length - 1, item * strip);
    const int64_t begin = item * strip - warm_up, start = conv.window.start;
    const int count = lesser<int64_t>(warm_up + strip, grad.rows - begin);
    const int first_written = greater<int64_t>(warm_up, -start - begin);
    SlidingWindow<T, N, kTaps> window(conv, begin, c);
    ColumnWalk<T, N> x(conv.x, begin + start + kTaps - 1, c, count), given(grad, begin, c, count);
    V by_rows[kTaps] = {}, by_taps[kTaps] = {}, by_bias{};
    const auto finish_row = [&](int step) {
      if (step >= first_written) store(grad_x.row<T>(begin + step + start) + c, by_rows[0]);
      UNROLL for (int k = 1; k < kTaps; ++k) by_rows[k - 1] = by_rows[k];
      by_rows[kTaps - 1] = {};
    };
    for (int first = 0; first < count; first += kBatch) {
      Fetched<T, N> rows[kBatch], grads[kBatch];
      unsigned inside[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        rows[i] = x.next();
        grads[i] = given.next();
        inside[i] = first + i < count ? masks[begin + first + i] : 0;
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int step = first + i;
        if (step == count) break;
        window.push(rows[i].value());
        V slope = grads[i].value();
        if (head_slopes && !(inside[i] & 1)) {
          slope = load<N>(head_slopes.row<T>(begin + step) + c);
        } else if (conv.has_silu) {
          slope = slope * silu_slope(window.convolve(inside[i]));
        }
        const unsigned own = step >= warm_up ? inside[i] : 0;  // The others are the last strip's.
        UNROLL for (int k = 0; k < kTaps; ++k) {
          if (inside[i] >> k & 1) by_rows[k] = multiply_add(slope, window.taps[k], by_rows[k]);
          if (own >> k & 1) by_taps[k] = multiply_add(slope, window.rows[k], by_taps[k]);
        }
        if (own) by_bias = by_bias + slope;
        finish_row(step);
      }
    }
    for (int step = count; begin + count == grad.rows && step < count - start; ++step)
      finish_row(step);
    if (!partials) return;
    Acc<T>* sums = partials.row<Acc<T>>(item * (length + 1)) + c;
    UNROLL for (int k = 0; k < kTaps; ++k) {
      if (k < length) store(sums + k * partials.stride, by_taps[k]);
    }
    store(sums + length * partials.stride, by_bias);
  }
};

// The general kernel redoes the rows that read a state, and takes all where those are most.
template <class T>
void short_filter(Call& call, const Depthwise& conv, const Matrix& out) {
  if (conv.x.rows <= 2 * conv.state.rows) return ConvolveRows<T>{conv, out}.run(call);
  const ShortFilter filter(call, conv, "row_conv_forward_strip", 64);
  if (conv.window.length <= 4) {
    for_tiles<T>(call, filter.work(), ShortForward<T, 4>{filter, out});
  } else {
    for_tiles<T>(call, filter.work(), ShortForward<T, kShortTaps>{filter, out});
  }
  if (conv.state) ConvolveRows<T>{conv, out, {}, true}.run(call);
}

template <class T>
void short_filter_backward(Call& call, const Depthwise& conv, const Matrix& grad,
                           const Matrix& grad_x, const Matrix& grad_filter) {
  const ShortFilter filter(call, conv, "row_conv_backward_strip", 128);
  const Work work = filter.work();
  const PartialSums<Acc<T>> sums(call, grad_filter, work.items);
  const Matrix heads =
      conv.state && conv.has_silu ? before_silu<T>(call, conv, grad, true) : Matrix{};
  if (conv.window.length <= 4) {
    for_tiles<T>(call, work, ShortBackward<T, 4>{filter, grad, grad_x, sums.partials, heads});
  } else {
    for_tiles<T>(call, work,
                 ShortBackward<T, kShortTaps>{filter, grad, grad_x, sums.partials, heads});
  }
  finish_sums<T>(call, sums, grad_filter, false);
}

}  // namespace paddle_ops
