// Rows of any dtype, for kernels that move them without looking at them.
#pragma once

#include "core/arguments.h"

namespace paddle_ops {

// What goes into a row that has no source: one element, repeated to eight bytes.
struct Fill {
  uint64_t bits = 0;
};

inline void require_movable(const Tensor& x) {
  require(x.element_size() <= sizeof(Fill), "x has dtype ", x.scalar_type(),
          ", which is wider than 8 bytes");
}

// The same matrix with its width and stride in bytes.
inline Matrix as_bytes(Matrix matrix, int64_t element_size) {
  matrix.width *= element_size;
  matrix.stride *= element_size;
  return matrix;
}

}  // namespace paddle_ops
