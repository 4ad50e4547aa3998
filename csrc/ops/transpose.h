// The transposed copy as an operator.
#pragma once

#include "core/backend.h"
#include "core/transpose.h"

namespace paddle_ops {

inline void transpose_out(const Tensor& out, const Tensor& x) {
  Call call(x);
  const Matrix source = call.input("x", x);
  transpose(call, call.result("out", out, {source.width, source.rows}), source);
}

PADDLE_OPS_KERNELS(library) { library.impl("transpose_out", TORCH_BOX(&transpose_out)); }

}  // namespace paddle_ops
