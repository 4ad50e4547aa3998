// Operators that only move rows: reverse, pad and unpad.
#pragma once

#include "ops/row_steps.h"

namespace paddle_ops {

// Each packed row is copied from its mirror image, or, given a `length`, from a padded batch.
template <class T>
struct FetchRows {
  Segments segments;
  Matrix out, source;
  int64_t length;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_entries(team, begin, end, [&](int64_t row, const Segment& sequence) {
      const int64_t t = row - sequence.begin;
      DEVICE_ASSERT((length == kAny || t < length) &&
                    "paddle_ops: a sequence exceeds the padded length");
      const int64_t from = length == kAny ? sequence.end - 1 - t : sequence.index * length + t;
      team.copy(out, out.row<T>(row), source.row<T>(from), out.width);
    });
  }
};

template <class T>
struct PadRows {
  Segments segments;
  Matrix out, x;
  int64_t length;
  Acc<T> fill;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    for (int64_t row = begin, i = begin / length, t = begin % length; row < end; ++row, ++t) {
      if (t == length) t = 0, ++i;
      const Segment sequence = segments[i];
      DEVICE_ASSERT(sequence.length() <= length &&
                    "paddle_ops: a sequence exceeds the padded length");
      if (t < sequence.length()) {
        team.copy(out, out.row<T>(row), x.row<T>(sequence.begin + t), out.width);
      } else {
        fill_row(team, out.row<T>(row), out.width, fill);
      }
    }
  }
};

// `padded` is [B * length, D].
inline void check_padded(const Matrix& padded, const Segments& segments, int64_t length) {
  const bool fits = length > 0 ? padded.rows % length == 0 && padded.rows / length == segments.count
                               : length == 0 && padded.rows == 0;
  require(fits, "the padded batch has ", padded.rows, " rows, expected ", segments.count, " x ",
          length);
  // On CUDA only an upper bound is known, so the kernels assert instead.
  require((kOnGpu && length > 0) || segments.longest <= length, "length is ", length,
          ", but the longest sequence has ", segments.longest, " rows");
}

inline void fetch_rows(const Tensor& out, const Tensor& source, const Tensor& offsets,
                       std::optional<int64_t> length) {
  Call call(source);
  const Matrix rows = call.input("x", source);
  const Matrix result = call.result("out", out, {length ? kAny : rows.rows, rows.width});
  const Segments segments = call.segments("offsets", offsets, result.rows);
  if (length) check_padded(rows, segments, *length);
  call.dispatch([&]<class T>() {
    call.for_rows<T>({result.rows, result.width, 1, kStrip},
                     FetchRows<T>{segments, result, rows, length.value_or(kAny)});
  });
}

inline void sequence_reverse_out(const Tensor& out, const Tensor& x, const Tensor& offsets) {
  fetch_rows(out, x, offsets, std::nullopt);
}

inline void sequence_unpad_out(const Tensor& out, const Tensor& padded, const Tensor& offsets,
                               int64_t length) {
  fetch_rows(out, padded, offsets, length);
}

inline void sequence_pad_out(const Tensor& out, const Tensor& x, const Tensor& offsets,
                             int64_t length, double fill) {
  Call call(x);
  const Matrix rows = call.input("x", x), result = call.result("out", out, {kAny, rows.width});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  check_padded(result, segments, length);
  call.dispatch([&]<class T>() {
    call.for_rows<T>({result.rows, result.width, 1, kStrip},
                     PadRows<T>{segments, result, rows, length, Acc<T>(fill)});
  });
}

PADDLE_OPS_KERNELS(library) {
  library.impl("sequence_reverse_out", TORCH_BOX(&sequence_reverse_out));
  library.impl("sequence_unpad_out", TORCH_BOX(&sequence_unpad_out));
  library.impl("sequence_pad_out", TORCH_BOX(&sequence_pad_out));
}

}  // namespace paddle_ops
