// The rows around each row of a sequence, as context projection and the convolutions read them.
#pragma once

#include "backend/call.h"
#include "core/config.h"

namespace paddle_ops {

// Adjacent rows that one GPU team takes after searching for their sequence.
inline int64_t team_strip(const char* name, int64_t rows) {
  return kOnGpu ? greater<int64_t>(1, chosen(name, rows)) : 1;
}

struct Range {
  int64_t begin, end;
};

struct Window {
  int64_t start, length;

  static Window checked(int64_t start, int64_t length) {
    require(1 <= length && length <= kMaxIndex, "context_length is ", length,
            ", expected a value in [1, 2^31)");
    require(-kMaxIndex <= start && start <= kMaxIndex, "context_start is ", start,
            ", expected a magnitude below 2^31");
    return {start, length};
  }

  SHARED_INLINE int64_t rows_before() const { return greater<int64_t>(0, -start); }
  SHARED_INLINE int64_t padding_rows() const {
    return rows_before() + greater<int64_t>(0, start + length - 1);
  }

  // The same taps as the rows that they read see them, last tap first.
  SHARED_INLINE Window mirrored() const { return {1 - start - length, length}; }

  // The taps of `row` that stay inside its sequence.
  KERNEL_INLINE Range taps_inside(int64_t row, const Segment& sequence) const {
    return {greater<int64_t>(0, sequence.begin - row - start),
            lesser(length, sequence.end - row - start)};
  }

  // What tap `tap` of `row` reads: a row of x, a row of padding, or null for zeros.
  template <class T>
  KERNEL_INLINE const T* source(const Matrix& x, const Matrix& padding, int64_t row, int64_t tap,
                                const Segment& sequence) const {
    const int64_t at = row + start + tap;
    if (sequence.begin <= at && at < sequence.end) return x.row<T>(at);
    if (!padding) return nullptr;
    return padding.row<T>(rows_before() + at -
                          (at < sequence.begin ? sequence.begin : sequence.end));
  }
};

}  // namespace paddle_ops
