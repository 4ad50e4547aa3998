// Depthwise convolution with a filter of a few taps, as in Mamba.
#pragma once

#include "ops/depthwise.h"

namespace paddle_ops {

// The window's rows are still in the cache, so the general kernel is the fastest.
template <class T>
void short_filter(Call& call, const Depthwise& conv, const Matrix& out) {
  ConvolveRows<T>{conv, out}.run(call);
}

// All gradients for a strip of rows and a panel of columns. The filter, its gradient and the latest
// gradients at the activation's input stay in L1, so x and `grad` are read from memory once.
template <class T>
struct ShortBackward {
  using A = Acc<T>;
  static constexpr int64_t kRows = 128, kColumns = 1024 / sizeof(A), kRowsAhead = 3;
  using Rows = A[kShortTaps + 1][kColumns];
  Depthwise conv;
  Matrix grad, grad_x, partials;

  void operator()(int64_t strip, int64_t first_column) const {
    const int64_t length = conv.window.length, start = conv.window.start;
    const int64_t width = lesser(kColumns, grad.width - first_column);
    const Team<T> team;
    alignas(64) Rows filter, sums, slopes;  // The row after the taps is the bias's.
    for (int64_t k = 0; k <= length; ++k) {
      team.columns(width, [&]<int N>(Lanes<N>, int64_t c) {
        store(filter[k] + c, k < length ? load<N>(conv.weight.row<T>(k) + first_column + c)
                                        : conv.bias_at<T, N>(first_column + c));
        store(sums[k] + c, Vec<A, N>{});
      });
    }
    const auto slope_of = [&](int64_t row) { return slopes[uint64_t(row) % kShortTaps]; };
    const auto at = [&](const Matrix& from, int64_t row) {
      return from.row<T>(row) + first_column;
    };

    const auto find_slope = [&](int64_t row, const Segment& sequence) LAMBDA_INLINE {
      const Range taps = conv.window.taps_inside(row, sequence);
      team.template columns<kTileRegisters>(width, [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE {
        prefetch<N * sizeof(T)>(at(grad, row), kRowsAhead * grad.stride + c);
        auto slope = load<N>(at(grad, row) + c);
        if (conv.has_silu) {
          auto sum = load<N>(filter[length] + c);
          for (int64_t k = 0; conv.state && k < taps.begin; ++k) {
            const auto input = load<N>(conv.state_under<T>(k, row, sequence) + first_column + c);
            sum = multiply_add(load<N>(filter[k] + c), input, sum);
          }
          for (int64_t k = taps.begin; k < taps.end; ++k) {
            const auto input = load<N>(at(conv.x, row + start + k) + c);
            sum = multiply_add(load<N>(filter[k] + c), input, sum);
          }
          slope = slope * silu_slope(sum);
        }
        store(slope_of(row) + c, slope);
      });
    };

    // Tap k of the row `row - start - k` has read this one.
    const auto finish = [&](int64_t row, const Segment& sequence) LAMBDA_INLINE {
      const Range taps{greater<int64_t>(0, row - start + 1 - sequence.end),
                       lesser(length, row - start + 1 - sequence.begin)};
      team.template columns<kTileRegisters>(width, [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE {
        prefetch<N * sizeof(T)>(at(conv.x, row), (length + kRowsAhead) * conv.x.stride + c);
        const auto input = load<N>(at(conv.x, row) + c);
        Vec<A, N> sum{};
        for (int64_t k = taps.begin; k < taps.end; ++k) {
          const auto slope = load<N>(slope_of(row - start - k) + c);
          sum = multiply_add(slope, load<N>(filter[k] + c), sum);
          store(sums[k] + c, multiply_add(slope, input, load<N>(sums[k] + c)));
        }
        store(sums[length] + c, load<N>(sums[length] + c) + load<N>(slope_of(row) + c));
        store_result(grad_x, at(grad_x, row) + c, sum);
      });
    };

    conv.segments.for_parts(
        team, strip * kRows, lesser(grad.rows, (strip + 1) * kRows),
        [&](const Segment& sequence, int64_t first, int64_t last) LAMBDA_INLINE {
          int64_t next = greater(sequence.begin, first - start - length + 1);
          for (int64_t row = first; row < last; ++row) {
            for (; next <= row - start && next < sequence.end; ++next) find_slope(next, sequence);
            finish(row, sequence);
          }
        });
    for (int64_t k = 0; partials && k <= length; ++k)
      std::copy_n(sums[k], width, partials.row<A>(strip * (length + 1) + k) + first_column);
  }
};

template <class T>
void short_filter_backward(Call& call, const Depthwise& conv, const Matrix& grad,
                           const Matrix& grad_x, const Matrix& grad_filter) {
  using Kernel = ShortBackward<T>;
  const PartialSums<Acc<T>> sums(call, grad_filter, ceil_div(grad.rows, Kernel::kRows));
  const int64_t panels = ceil_div(grad.width, Kernel::kColumns);
  const double cost = 8.0 * lesser(grad.rows, Kernel::kRows) * lesser(grad.width, Kernel::kColumns);
  parallel_ranges(sums.groups * panels, cost, [&](int64_t begin, int64_t end) {
    const Kernel kernel{conv, grad, grad_x, sums.partials};
    for (int64_t i = begin; i < end; ++i) kernel(i / panels, i % panels * Kernel::kColumns);
  });
  finish_sums<T>(call, sums, grad_filter, false);
}

}  // namespace paddle_ops
