// Products of a pattern with a batch whose samples are rows, as a linear layer's are. CPU only.
#pragma once

#include "ops/pattern.h"

namespace paddle_ops {

// All matrices have a row per sample. For each sample i, segment s and entry e of that segment:
//   sums[i, s] = bias[s] + the sum over e of values[e] * source[i, indices[e]], and
//   dots[e] = the sum over i of held[i, s] * source[i, indices[e]].
struct SampleProducts {
  Lists lists;  // Checked, and not empty.
  Matrix source;
  const void *values, *bias;
  Matrix sums, held = {};  // Either may be left out.
  void* dots = nullptr;
};

void multiply_in_tiles(Call& call, const SampleProducts& products);

}  // namespace paddle_ops
