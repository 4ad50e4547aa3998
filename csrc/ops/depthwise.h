// The operands of a depthwise convolution, and the kernel that serves any of them.
#pragma once

#include "ops/grouped_sums.h"
#include "ops/window.h"

namespace paddle_ops {

// Filters of up to this many taps, one of them on the row itself, have kernels for each device.
inline constexpr int kShortTaps = 8;

template <class V>
KERNEL_INLINE V silu(const V& x) {
  return x * sigmoid(x);
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> silu_slope(const Vec<A, N>& x) {
  const Vec<A, N> gate = sigmoid(x), one = splat<N>(A(1));
  return gate * multiply_add(x, one - gate, one);
}

// With a `state`, the window is causal and each sequence has `length - 1` rows of it.
struct Depthwise {
  Segments segments;
  Window window;
  Matrix x, state, weight, bias;
  bool has_silu;

  bool is_short() const {
    const bool covers_row = -window.length < window.start && window.start <= 0;
    return covers_row && window.length <= kShortTaps && chosen("row_conv_short", 1);
  }

  template <class T, int N>
  KERNEL_INLINE Vec<Acc<T>, N> bias_at(int64_t c) const {
    return bias ? load<N>(bias.row<T>(0) + c) : Vec<Acc<T>, N>{};
  }

  template <class T>
  KERNEL_INLINE const T* state_under(int64_t tap, int64_t row, const Segment& sequence) const {
    return state.row<T>(sequence.index * (window.length - 1) + row - sequence.begin + tap);
  }

  // Every kernel adds the bias and then the taps in order, the state's too, so that a sequence fed
  // in pieces gives the bits of a whole one.
  template <class T, int N>
  KERNEL_INLINE Vec<Acc<T>, N> convolve(int64_t row, const Segment& sequence, int64_t c) const {
    auto sum = bias_at<T, N>(c);
    const auto add = [&](int64_t tap, const T* from) LAMBDA_INLINE {
      sum = multiply_add(load<N>(weight.row<T>(tap) + c), load<N>(from + c), sum);
    };
    const Range taps = window.taps_inside(row, sequence);  // Ints spare CUDA a spill.
    for (int tap = 0; state && tap < int(taps.begin); ++tap)
      add(tap, state_under<T>(tap, row, sequence));
    for (int tap = taps.begin; tap < int(taps.end); ++tap)
      add(tap, x.row<T>(row + window.start + tap));
    return sum;
  }
};

// Given `grad`, this writes the gradient at the activation's input instead of the result.
template <class T>
struct ConvolveRows : Depthwise {
  Matrix out, grad = {};
  bool only_heads = false;  // Whether the items are just the rows whose windows reach the state.

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    Segment sequence;
    for (int64_t item = begin; item < end; ++item) {
      int64_t row = item;
      if (only_heads) {
        sequence = segments[item / (window.length - 1)];
        row = sequence.begin + item % (window.length - 1);
        if (row >= sequence.end) continue;
      } else {
        sequence = segments.advance(sequence, row, team);
      }
      team.template columns<kTileRegisters>(x.width, [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE {
        auto sum = convolve<T, N>(row, sequence, c);
        if (has_silu) sum = grad ? load<N>(grad.row<T>(row) + c) * silu_slope(sum) : silu(sum);
        store_result(out, out.row<T>(row) + c, sum);
      });
    }
  }

  void run(Call& call) const {
    const int64_t strip = only_heads ? 1 : team_strip("row_conv_strip", kStrip);
    call.for_rows<T>({only_heads ? state.rows : x.rows, x.width, window.length, strip}, *this);
  }
};

// The gradient at the activation's input, in scratch memory of the shape of `grad`.
template <class T>
Matrix before_silu(Call& call, const Depthwise& conv, const Matrix& grad, bool only_heads) {
  const Matrix slopes{call.scratch<T>(grad.rows, grad.width), grad.rows, grad.width, grad.width};
  ConvolveRows<T>{conv, slopes, grad, only_heads}.run(call);
  return slopes;
}

}  // namespace paddle_ops
