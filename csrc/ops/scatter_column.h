// The one product that bypasses the segment loop, where `scatters_column` says so.
#pragma once

#include "backend/call.h"
#include "core/gather.h"

namespace paddle_ops {

// Adds each entry's weight times its segment's number of `gather.source` to `out[gather.rows[e]]`.
// Its dot is that number times `dots.held[gather.rows[e]]`. `out` and `held` are contiguous.
void scatter_column(Call& call, const Gather& gather, const Matrix& out, bool accumulate,
                    const Dots& dots);

}  // namespace paddle_ops
