// The CPU's sort for bags that take turns among features, each with a table of its own.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

// `group_keys` for the rows of these bags, which it labels by bag or by position. Bag i belongs to
// feature i % features. Returns false, with nothing done, unless each feature's rows come after
// those of the one before and the features make good tasks. The result is the same as that sort's.
bool group_features(Call& call, const Segments& bags, const int32_t* rows, int64_t features,
                    bool by_position, int64_t* distinct, int64_t* offsets, int32_t* order,
                    int64_t* distinct_count);

}  // namespace paddle_ops
