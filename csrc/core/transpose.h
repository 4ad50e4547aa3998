// Copies a matrix into its transpose, so that kernels can read column-major operands by rows.
#pragma once

#include "core/views.h"

namespace paddle_ops {

class Call;

// Both matrices have the dtype of the call's leading tensor.
void transpose(Call& call, const Matrix& out, const Matrix& x);

}  // namespace paddle_ops
