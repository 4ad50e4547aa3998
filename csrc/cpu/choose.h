// Which kernels serve a job on the CPU. No choice depends on the number of threads.
#pragma once

#include "core/config.h"
#include "core/gather.h"
#include "cpu/vector.h"

namespace paddle_ops {

// Whether to multiply a single column by a transpose without forming that; see scatter_column.cpp.
// The shorter the transpose's rows are, the fewer threads this route can use.
inline bool scatters_column(int64_t entries, int64_t rows) {
  constexpr int64_t kFewestRowEntries = 8;
  return chosen("scatter", entries / kFewestRowEntries >= rows);
}

// Whether both gradients of a product come from one pass over the transpose. That has to scatter
// the gradient of values into cache lines that threads share, which costs more than rereading
// narrow rows.
inline bool fuses_gradients(int64_t row_bytes) {
  constexpr int64_t kNarrowestBytes = 256;
  return chosen("fuse", row_bytes >= kNarrowestBytes);
}

// Whether a linear layer takes its batch in tiles; see sample_tiles.cpp. A tile must fit in L2,
// and a wide layer needs more samples to pay for putting its values in order.
inline bool tiles_samples(int64_t samples, int64_t features) {
  constexpr int64_t kNarrow = 1024, kMostFeatures = (128 << 10) / kRegisterBytes;
  const int64_t fewest_samples = features <= kNarrow ? 128 : 512;
  return chosen("tiles", samples >= fewest_samples && features <= kMostFeatures);
}

}  // namespace paddle_ops
