// Sequence convolution as matrix products over lists of row pointers. No window is ever copied,
// and taps that would read zeros are left out of the lists. ops/conv_layouts.h has the other
// routes.
#include <algorithm>

#include "ops/conv_taps.h"

namespace paddle_ops {
namespace {

// A tile of kRows x kRegisters accumulators, plus one row of the right operand, fills the
// registers.
constexpr int kRows = 6, kRegisters = kRegisterBytes == 64 ? 4 : 2;
constexpr int64_t kBlockRows = 240;  // Rows per pass over the weights; their results stay in L2.
constexpr int64_t kDepth = 128;      // Keeps a panel of the right operand in L1.

template <class A>
constexpr int kPanel = kRegisters * kRegisterLanes<A>;

// sums[r][0:count] += left(r, k) * panel[k] for k < depth.
template <class A, int N, class Left>
KERNEL_INLINE void multiply_tile(A* const (&sums)[kRows], Left left, const A* panel,
                                 int64_t depth) {
  Vec<A, N> tile[kRows] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const Vec<A, N> right = load<N>(panel + k * N);
    UNROLL for (int r = 0; r < kRows; ++r) tile[r] = tile[r] + right * left(r, k);
  }
  UNROLL for (int r = 0; r < kRows; ++r) store(sums[r], load<N>(sums[r]) + tile[r]);
}

// Calls f(Lanes<N>) with the panel width for `width` columns: narrow results waste fewer lanes.
template <class A, class F>
void with_panel(int64_t width, F f) {
  if (ceil_div(width, kRegisterLanes<A>) * 2 <= kRegisters) return f(Lanes<kRegisterLanes<A>>{});
  f(Lanes<kPanel<A>>{});
}

// Copies up to N columns, and zeros for those past the end of the row.
template <int N, class A>
KERNEL_INLINE void pack_row(A* to, const A* from, int64_t available) {
  if (available >= N) return store(to, load<N>(from));
  std::fill(std::copy_n(from, available, to), to + N, A(0));
}

// Lists the rows in [begin, end) for which `tap` reads something, and what they read.
template <class A>
int64_t list_reads(const ConvTaps& conv, int64_t tap, int64_t begin, int64_t end, int64_t* rows,
                   const A** sources) {
  int64_t count = 0;
  conv.segments.for_parts(
      Alone{}, begin, end, [&](const Segment& sequence, int64_t first, int64_t last) {
        const Segment from = conv.sources[sequence.index];
        if (conv.transposed) {  // Every output that the tap belongs to has read one of the rows.
          const int64_t origin = sequence.begin + conv.start + tap * conv.dilation;
          int64_t t = ceil_div(greater<int64_t>(0, first - origin), conv.stride);
          for (; t < from.length() && origin + t * conv.stride < last; ++t, ++count) {
            rows[count] = origin + t * conv.stride;
            sources[count] = conv.x.row<A>(from.begin + t);
          }
          return;
        }
        for (int64_t row = first; row < last; ++row) {
          rows[count] = row;
          sources[count] = conv.source<A>(from, row - sequence.begin, tap);
          count += sources[count] != nullptr;
        }
      });
  return count;
}

template <class A, int N>
void convolve(Call& call, const ConvTaps& conv, const Matrix& weight, const Matrix& bias,
              const Matrix& out) {
  const int64_t depth = conv.x.width, panels = ceil_div(out.width, N);
  A* packed = call.scratch<A>(weight.rows, panels * N);
  parallel_ranges(weight.rows, out.width, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      for (int64_t p = 0; p < panels; ++p) {
        pack_row<N>(packed + (p * weight.rows + k) * N, weight.row<A>(k) + p * N,
                    out.width - p * N);
      }
    }
  });

  const int64_t items = ceil_div(out.rows, kBlockRows) * panels;
  const Schedule schedule(items, double(out.rows) * weight.rows * out.width / 8);
  constexpr int64_t kBufferSize = (kBlockRows + 1) * N;  // The spare row absorbs a short last tile.
  A* buffers = call.scratch<A>(schedule.workers, kBufferSize);
  schedule.run([&](int64_t task, int64_t worker) {
    A* buffer = buffers + worker * kBufferSize;
    int64_t rows[kBlockRows + kRows];
    const A* sources[kBlockRows + kRows];
    for (int64_t item = schedule.start(task, items); item < schedule.start(task + 1, items);
         ++item) {
      const int64_t p = item % panels, begin = item / panels * kBlockRows;
      const int64_t end = lesser(out.rows, begin + kBlockRows),
                    columns = lesser<int64_t>(N, out.width - p * N);
      std::fill_n(buffer, kBufferSize, A(0));
      for (int64_t row = begin; bias && row < end; ++row) {
        pack_row<N>(buffer + (row - begin) * N, bias.row<A>(0) + p * N, columns);
      }
      for (int64_t tap = 0; tap < conv.length; ++tap) {
        const int64_t count = list_reads(conv, tap, begin, end, rows, sources);
        std::fill_n(rows + count, kRows, begin + kBlockRows);
        std::fill_n(sources + count, kRows, sources[0]);
        for (int64_t k0 = 0; k0 < depth; k0 += kDepth) {
          const A* panel = packed + (p * weight.rows + tap * depth + k0) * N;
          for (int64_t i = 0; i < count; i += kRows) {
            A* sums[kRows];
            const A* left[kRows];
            UNROLL for (int r = 0; r < kRows; ++r) {
              sums[r] = buffer + (rows[i + r] - begin) * N;
              left[r] = sources[i + r] + k0;
            }
            multiply_tile<A, N>(
                sums, [&](int r, int64_t k) { return left[r][k]; }, panel,
                lesser(kDepth, depth - k0));
          }
        }
      }
      for (int64_t row = begin; row < end; ++row) {
        std::copy_n(buffer + (row - begin) * N, columns, out.row<A>(row) + p * N);
      }
    }
  });
}

// An item is one tap and a strip of panels, over a group of rows. Groups are fixed by the shapes
// alone and added in order, so the result does not depend on the thread count.
template <class A, int N>
void convolve_backward_weight(Call& call, const ConvTaps& conv, const Matrix& grad,
                              const Matrix& out) {
  constexpr int64_t kEnoughItems = 64, kFewestGroupRows = 2048;
  // Reading x down its columns misses L1, so narrow panels share one reading.
  constexpr int64_t kStrip = kRegisterBytes == 64 ? 1 : 8;
  const int64_t depth = conv.x.width, taps = conv.length, panels = ceil_div(out.width, N);
  const int64_t strips = ceil_div(panels, kStrip), parts = taps * panels;
  const int64_t groups =
      std::clamp<int64_t>(grad.rows / kFewestGroupRows, 1, ceil_div(kEnoughItems, taps * strips));
  const int64_t group_rows = ceil_div(grad.rows, groups), part_size = (depth + 1) * N,
                items = groups * taps * strips;
  A* partials = call.scratch<A>(groups * parts, part_size);

  Schedule schedule(items, double(grad.rows) * out.rows * out.width / 8);
  schedule.tasks = items;
  A* buffers = call.scratch<A>(schedule.workers, kStrip * kDepth * N);
  schedule.run([&](int64_t item, int64_t worker) {
    const int64_t tap = item / strips % taps, first = item / strips / taps * group_rows;
    const int64_t last = lesser(grad.rows, first + group_rows);
    const int64_t first_panel = item % strips * kStrip, used = lesser(kStrip, panels - first_panel);
    A* strip = buffers + worker * kStrip * kDepth * N;
    A* partial = partials + (item / strips * panels + first_panel) * part_size;
    int64_t rows[kDepth + 1];
    const A* sources[kDepth + 1];
    std::fill_n(partial, used * part_size, A(0));
    for (int64_t begin = first; begin < last; begin += kDepth) {
      const int64_t count =
          list_reads(conv, tap, begin, lesser(last, begin + kDepth), rows, sources);
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t p = 0, column = first_panel * N; p < used; ++p, column += N)
          pack_row<N>(strip + (p * kDepth + k) * N, grad.row<A>(rows[k]) + column,
                      out.width - column);
      }
      for (int64_t d = 0; d < depth; d += kRows) {
        const auto multiply = [&](int64_t p, auto left) {
          A* sums[kRows];
          UNROLL for (int r = 0; r < kRows; ++r) sums[r] =
              partial + p * part_size + lesser(d + r, depth) * N;
          multiply_tile<A, N>(sums, left, strip + p * kDepth * N, count);
        };
        A kept[kDepth][kRows];
        const auto keep = [&](int r, int64_t k, A value) {
          if constexpr (kStrip > 1) kept[k][r] = value;
          return value;
        };
        if (d + kRows <= depth) {
          multiply(0, [&](int r, int64_t k) { return keep(r, k, sources[k][d + r]); });
        } else {
          multiply(0, [&](int r, int64_t k) {
            return keep(r, k, sources[k][lesser(d + r, depth - 1)]);
          });
        }
        for (int64_t p = 1; p < used; ++p)
          multiply(p, [&](int r, int64_t k) { return kept[k][r]; });
      }
    }
  });

  parallel_ranges(out.rows, double(groups) * out.width, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      for (int64_t p = 0; p < panels; ++p) {
        const A* partial = partials + (k / depth * panels + p) * part_size + k % depth * N;
        Vec<A, N> sum{};
        for (int64_t group = 0; group < groups; ++group)
          sum = sum + load<N>(partial + group * parts * part_size);
        A lanes[N];
        store(lanes, sum);
        std::copy_n(lanes, lesser<int64_t>(N, out.width - p * N), out.row<A>(k) + p * N);
      }
    }
  });
}

template <class F>
void dispatch_panel(Call& call, int64_t width, F f) {
  call.dispatch([&]<class T>() {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      if (width > 0) with_panel<T>(width, [&]<int N>(Lanes<N>) { f.template operator()<T, N>(); });
    } else {
      fail("expected float32 or float64");
    }
  });
}

Tensor sequence_conv(const ConvArguments& given, const Tensor& weight, const OptionalTensor& bias) {
  Call call(given.x);
  const ConvTaps conv(call, given);
  const Matrix filter = call.input("weight", weight, {conv.length * conv.x.width});
  const Matrix added = call.input_row("bias", bias, filter.width);
  const Result out = call.result({given.out_rows, filter.width});
  dispatch_panel(call, out.width,
                 [&]<class A, int N>() { convolve<A, N>(call, conv, filter, added, out); });
  return out.tensor;
}

Tensor sequence_conv_backward_weight(const ConvArguments& given, const Tensor& grad_out) {
  Call call(given.x);
  const ConvTaps conv(call, given);
  const Matrix grad = call.input("grad_out", grad_out, {given.out_rows});
  const Result out = call.result({conv.length * conv.x.width, grad.width});
  dispatch_panel(call, out.width,
                 [&]<class A, int N>() { convolve_backward_weight<A, N>(call, conv, grad, out); });
  return out.tensor;
}

}  // namespace

PADDLE_OPS_ENTRIES(sequence_conv) {
  entries.add<&sequence_conv>("sequence_conv",
                              "(" + kConv + ", Tensor weight, Tensor? bias) -> Tensor");
  entries.add<&sequence_conv_backward_weight>("sequence_conv_backward_weight",
                                              "(" + kConv + ", Tensor grad_out) -> Tensor");
}

}  // namespace paddle_ops
