// Context projection: each row becomes the concatenation of the rows in its window.
#pragma once

#include "ops/grouped_sums.h"
#include "ops/window.h"

namespace paddle_ops {

template <class T>
struct ProjectRows {
  Segments segments;
  Window window;
  Matrix out, x, padding;
  int64_t first_row;
  bool accumulate;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_entries(
        team, first_row + begin, first_row + end, [&](int64_t row, const Segment& sequence) {
          T* to = out.row<T>(row - first_row);
          const Range inside = window.taps_inside(row, sequence);
          if (!accumulate && x.stride == x.width && inside.end - inside.begin == window.length) {
            return team.copy(out, to, x.row<T>(row + window.start), out.width);
          }
          for (int64_t tap = 0; tap < window.length; ++tap, to += x.width) {
            const T* from = window.source<T>(x, padding, row, tap, sequence);
            if (accumulate) {
              if (!from) continue;
              team.columns(x.width, [&]<int N>(Lanes<N>, int64_t c) {
                store_or_add(out, to + c, load<N>(from + c), true);
              });
            } else if (from) {
              team.copy(out, to, from, x.width);
            } else {
              fill_row(team, to, x.width, 0);
            }
          }
        });
  }
};

// Each row of x gathers the blocks that it was copied to, so nothing is written twice.
template <class T>
struct GatherBlocks {
  Segments segments;
  Window mirrored;
  Matrix grad_x, grad_out;
  bool accumulate;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    const int64_t width = grad_x.width;
    segments.for_entries(team, begin, end, [&](int64_t row, const Segment& sequence) {
      const Range taps = mirrored.taps_inside(row, sequence);
      team.template columns<kTileRegisters>(width, [&]<int N>(Lanes<N>, int64_t c) {
        Vec<Acc<T>, N> sum{};
        for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
          const int64_t from = row + mirrored.start + tap, block = mirrored.length - 1 - tap;
          prefetch_below<N>(from, block * width + c);
          sum = sum + load<N>(grad_out.row<T>(from) + block * width + c);
        }
        store_or_add(grad_x, grad_x.row<T>(row) + c, sum, accumulate);
      });
    });
  }

  // Blocks are read along a diagonal, which a CPU's prefetcher follows poorly.
  template <int N>
  KERNEL_INLINE void prefetch_below([[maybe_unused]] int64_t row,
                                    [[maybe_unused]] int64_t column) const {
#ifndef __CUDACC__
    constexpr int64_t kRowsAhead = 4;
    if constexpr (N * sizeof(T) >= 64)
      prefetch<N * sizeof(T), Prefetch::kToL2>(
          grad_out.row<T>(lesser(row + kRowsAhead, grad_out.rows - 1)), column);
#endif
  }
};

// The blocks that one padding row was copied to, over a range of sequences.
template <class T>
struct PaddingTerms {
  Segments segments;
  Window window;
  Matrix grad_out;
  int64_t width;

  template <int N>
  KERNEL_INLINE Vec<Acc<T>, N> operator()(Lanes<N>, int64_t padding_row, int64_t c, int64_t first,
                                          int64_t last) const {
    Vec<Acc<T>, N> sum{};
    const Window mirrored = window.mirrored();
    const int64_t distance = padding_row - window.rows_before();
    for (int64_t i = first; i < last; ++i) {
      const Segment sequence = segments[i];
      const int64_t at = distance + (distance < 0 ? sequence.begin : sequence.end);
      const Range taps = mirrored.taps_inside(at, sequence);
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
        const int64_t block = window.length - 1 - tap;
        sum = sum + load<N>(grad_out.row<T>(at + mirrored.start + tap) + block * width + c);
      }
    }
    return sum;
  }
};

// `out` holds the result's rows from `first_row` on, so that callers can work tile by tile.
inline void context_projection_out(const Tensor& out, const Tensor& x,
                                   const OptionalTensor& padding, const Tensor& offsets,
                                   int64_t start, int64_t length, int64_t first_row,
                                   bool accumulate) {
  Call call(x);
  const Window window = Window::checked(start, length);
  const Matrix rows = call.input("x", x);
  const Matrix pads = call.input("padding_weight", padding, {window.padding_rows(), rows.width});
  Matrix result = call.result("out", out);
  result.streams &=
      rows.width * x.element_size() % 64 == 0;  // Each block must be whole cache lines.
  require(result.width % length == 0 && result.width / length == rows.width, "out has width ",
          result.width, ", expected context_length times ", rows.width);
  require(0 <= first_row && first_row <= rows.rows - result.rows, "out does not fit the rows of x");
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  call.dispatch([&]<class T>() {
    call.for_rows<T>({result.rows, rows.width, length, kStrip},
                     ProjectRows<T>{segments, window, result, rows, pads, first_row, accumulate});
  });
}

inline void context_projection_backward_out(const OptionalTensor& grad_x,
                                            const OptionalTensor& grad_padding,
                                            const Tensor& grad_out, const Tensor& offsets,
                                            int64_t start, int64_t length, bool accumulate) {
  Call call(grad_out);
  const Window window = Window::checked(start, length);
  const Matrix grad = call.input("grad_out", grad_out);
  require(grad.width % length == 0, "grad_out has width ", grad.width,
          ", expected a multiple of context_length");
  const int64_t width = grad.width / length;
  const Matrix rows = grad_x ? call.result("grad_x", *grad_x, {grad.rows, width}) : Matrix{};
  const Matrix pads = call.output("grad_padding", grad_padding, {window.padding_rows(), width});
  const Segments segments = call.segments("offsets", offsets, grad.rows);
  // Groups are made large enough that their partial sums stay smaller than grad_out.
  const int64_t most_groups = greater<int64_t>(1, grad.rows / (pads.rows + 1));
  const int64_t group_size = greater<int64_t>(16, ceil_div(segments.count, most_groups));
  call.dispatch([&]<class T>() {
    call.for_rows<T>({rows.rows, width, length, kStrip},
                     GatherBlocks<T>{segments, window.mirrored(), rows, grad, accumulate});
    sum_over_batch<T>(call, PaddingTerms<T>{segments, window, grad, width}, segments.count,
                      group_size, pads, accumulate);
  });
}

PADDLE_OPS_KERNELS(library) {
  library.impl("context_projection_out", TORCH_BOX(&context_projection_out));
  library.impl("context_projection_backward_out", TORCH_BOX(&context_projection_backward_out));
}

}  // namespace paddle_ops
