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
  bool accumulate;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_entries(team, begin, end, [&](int64_t row, const Segment& sequence) {
      T* to = out.row<T>(row);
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
        const auto sum = sum_of<T, N>(taps.begin, taps.end, [&](int64_t tap) LAMBDA_INLINE {
          const int64_t from = row + mirrored.start + tap, block = mirrored.length - 1 - tap;
          prefetch_below<N>(from, block * width + c);
          return grad_out.row<T>(from) + block * width + c;
        });
        store_or_add(grad_x, grad_x.row<T>(row) + c, sum, accumulate);
      });
    });
  }

  // Blocks are read along a diagonal, which a CPU's prefetcher follows poorly.
  template <int N>
  KERNEL_INLINE void prefetch_below([[maybe_unused]] int64_t row,
                                    [[maybe_unused]] int64_t column) const {
    constexpr int64_t kRowsAhead = 4;
    if constexpr (N * sizeof(T) >= 64)
      prefetch<N * sizeof(T), Prefetch::kToL2>(
          grad_out.row<T>(lesser(row + kRowsAhead, grad_out.rows - 1)), column);
  }
};

// The blocks that one padding row was copied to, in the sequences that begin in a range of rows.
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
    // Only sequences of this length reach the row, so each step may skip as many rows.
    const int64_t shortest =
        greater<int64_t>(1, distance < 0 ? distance + mirrored.start + 1 : window.start - distance);
    Segment sequence;
    for (int64_t row = first; row < last && row + shortest <= segments.entries;
         row = sequence.end) {
      sequence = segments.advance(sequence, row + shortest - 1, Alone{});
      if (sequence.begin < first || sequence.begin >= last) continue;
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

inline Tensor context_projection(const Target& target, const Tensor& x,
                                 const OptionalTensor& padding, const Tensor& offsets,
                                 int64_t start, int64_t length) {
  Call call(x);
  const Window window = Window::checked(start, length);
  const Matrix rows = call.input("x", x);
  const Matrix pads = call.input("padding_weight", padding, {window.padding_rows(), rows.width});
  require(rows.width <= std::numeric_limits<int64_t>::max() / length, "the result is too wide");
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  Result out = call.result(target, {rows.rows, length * rows.width});
  out.streams &= rows.width * x.element_size() % 64 == 0;  // Each block must be whole cache lines.
  call.dispatch([&]<class T>() {
    call.for_rows<T>({out.rows, rows.width, length, team_strip("project_strip", kStrip)},
                     ProjectRows<T>{segments, window, out, rows, pads, target.accumulate});
  });
  return out.tensor;
}

// The gradient of the padding, or else that of x.
inline Tensor context_projection_backward(const Target& target, const Tensor& grad_out,
                                          const Tensor& offsets, int64_t start, int64_t length,
                                          bool of_padding) {
  Call call(grad_out);
  const Window window = Window::checked(start, length);
  const Matrix grad = call.input("grad_out", grad_out);
  require(grad.width % length == 0, "grad_out has width ", grad.width,
          ", expected a multiple of context_length");
  const int64_t width = grad.width / length;
  const Segments segments = call.segments("offsets", offsets, grad.rows);
  const Result out = call.result(target, {of_padding ? window.padding_rows() : grad.rows, width});
  // Groups are made large enough that their partial sums stay smaller than grad_out.
  const int64_t group_size = greater<int64_t>(kOnGpu ? 128 : 512, out.rows);
  call.dispatch([&]<class T>() {
    if (of_padding) {
      return sum_over_batch<T>(call, PaddingTerms<T>{segments, window, grad, width}, grad.rows,
                               group_size, out, target.accumulate);
    }
    call.for_rows<T>({out.rows, width, length, team_strip("gather_strip", kStrip)},
                     GatherBlocks<T>{segments, window.mirrored(), out, grad, target.accumulate});
  });
  return out.tensor;
}

PADDLE_OPS_ENTRIES(context_projection) {
  entries.add_with_out<&context_projection>(
      "context_projection", "Tensor x, Tensor? padding, Tensor offsets, int start, int length");
  entries.add_with_out<&context_projection_backward>(
      "context_projection_backward",
      "Tensor grad_out, Tensor offsets, int start, int length, bool of_padding");
}

}  // namespace paddle_ops
