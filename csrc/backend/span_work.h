// What both back ends' loops over spans have in common.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

// Segments whose entries are rows of `width` columns, stored in the caller's order.
struct SpanWork {
  Segments segments;
  Indices order;
  int64_t width;
  bool is_flat;  // One column, and adjacent rows in every operand.
};

// N columns of one entry, in any operand. The second argument of `read` fills unused lanes,
// of which there are none here.
template <class T, int N>
struct Place {
  int64_t row, column;

  KERNEL_INLINE Vec<Acc<T>, N> read(const Matrix& from, Acc<T>) const {
    return load<N>(from.row<T>(row) + column);
  }
  KERNEL_INLINE void write(const Matrix& to, const Vec<Acc<T>, N>& value) const {
    store_result(to, to.row<T>(row) + column, value);
  }
};

}  // namespace paddle_ops
