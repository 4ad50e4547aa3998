// Integers that follow from offsets: a number for each row, and a convolution's lengths.
#pragma once

#include "ops/conv_taps.h"

namespace paddle_ops {

struct NumberRows {
  Segments segments;
  int64_t* out;
  bool by_position;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    segments.for_entries(Alone{}, begin, end, [&](int64_t row, const Segment& sequence) {
      out[row] = by_position ? row - sequence.begin : sequence.index;
    });
  }
};

// Each row's position in its sequence, or else the number of that sequence.
inline Tensor number_rows(const Tensor& offsets, int64_t total, bool by_position) {
  Call call(offsets);
  const Segments segments = call.segments("offsets", offsets, total);
  const Result out = call.result_array({total});
  call.for_items(total, NumberRows{segments, out.array<int64_t>(), by_position});
  return out.tensor;
}

struct CountWindows {
  Segments segments;
  int64_t* out;
  int64_t shortest, stride;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t rows = i > 0 ? segments[i - 1].length() : 0;
      out[i] = rows > 0 && rows >= shortest ? (rows - shortest) / stride + 1 : 0;
    }
  }
};

// A zero, then the windows of each sequence. One of `shortest` rows has exactly one.
inline Tensor window_counts(const Tensor& offsets, int64_t total, int64_t shortest, int64_t stride,
                            bool waits) {
  Call call(offsets);
  require_steps(stride, 1);
  require(-2 * kMaxIndex <= shortest, "the padding exceeds the limit, ", kMaxIndex);
  const Segments segments = call.segments("offsets", offsets, total, Slack::kRefused,
                                          waits ? Report::kAtOnce : Report::kInKernel);
  const Result out = call.result_array({segments.count + 1});
  call.for_items(out.rows, CountWindows{segments, out.array<int64_t>(), shortest, stride});
  return out.tensor;
}

PADDLE_OPS_ENTRIES(numbering) {
  entries.add<&number_rows>("number_rows",
                            "(Tensor offsets, int total, bool by_position) -> Tensor");
  entries.add<&window_counts>(
      "window_counts",
      "(Tensor offsets, int total, int shortest, int stride, bool waits) -> Tensor");
}

}  // namespace paddle_ops
