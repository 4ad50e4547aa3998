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

inline Tensor fetch_rows(const Tensor& source, const Tensor& offsets, int64_t total,
                         std::optional<int64_t> length) {
  Call call(source);
  const Matrix rows = call.input("x", source);
  const Segments segments = call.segments("offsets", offsets, total);
  if (length) check_padded(rows, segments, *length);
  const Result out = call.result(with_rows(source, total));
  call.dispatch([&]<class T>() {
    call.for_rows<T>({out.rows, out.width, 1, kStrip},
                     FetchRows<T>{segments, out, rows, length.value_or(kAny)});
  });
  return out.tensor;
}

inline Tensor sequence_reverse(const Tensor& x, const Tensor& offsets) {
  return fetch_rows(x, offsets, sizes_of(x)[0], std::nullopt);
}

// `padded` is [B * length, ...].
inline Tensor sequence_unpad(const Tensor& padded, const Tensor& offsets, int64_t length,
                             int64_t total) {
  return fetch_rows(padded, offsets, total, length);
}

inline Tensor sequence_pad(const Tensor& x, const Tensor& offsets, int64_t length, double fill) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  Sizes sizes = with_rows(x, length);
  sizes.insert(sizes.begin(), segments.count);
  const Result padded = call.result(sizes);
  Matrix out{padded.data, segments.count * length, rows.width, rows.width};
  out.streams = padded.streams && rows.width * x.element_size() % 64 == 0;
  check_padded(out, segments, length);
  call.dispatch([&]<class T>() {
    call.for_rows<T>({out.rows, out.width, 1, kStrip},
                     PadRows<T>{segments, out, rows, length, Acc<T>(fill)});
  });
  return padded.tensor;
}

PADDLE_OPS_ENTRIES(rearrange) {
  entries.add<&sequence_reverse>("sequence_reverse", "(Tensor x, Tensor offsets) -> Tensor");
  entries.add<&sequence_unpad>("sequence_unpad",
                               "(Tensor padded, Tensor offsets, int length, int total) -> Tensor");
  entries.add<&sequence_pad>("sequence_pad",
                             "(Tensor x, Tensor offsets, int length, float fill) -> Tensor");
}

}  // namespace paddle_ops
