// Which kernels serve a job on CUDA, and in what shape.
#pragma once

#include "core/config.h"

namespace paddle_ops {

inline bool scatters_column(int64_t, int64_t) { return false; }
inline bool fuses_gradients(int64_t) { return false; }
inline bool tiles_samples(int64_t, int64_t) { return false; }

}  // namespace paddle_ops
