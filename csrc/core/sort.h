// Stable grouping of integer keys: the one sort behind merges, optimizers and transposes.
#pragma once

#include "core/views.h"

namespace paddle_ops {

class Call;

// Sorts `count` keys. Each distinct one goes to `distinct`, and order[offsets[i]:offsets[i + 1]]
// says where it stood. CUDA pads both to the full count, with `keys.limit` and empty segments, so
// that nobody has to wait for `distinct_count`. With `labels`, `order` gets labels[position].
template <class Index>
void group_keys(Call& call, IndexList<Index> keys, const int32_t* labels, int64_t count,
                int64_t* distinct, int64_t* offsets, int32_t* order, int64_t* distinct_count);

// Sorts entries by `major` into keys.limit - 1 segments; the largest key marks slack.
void compress_keys(Call& call, Indices major, const int32_t* minor, int64_t count, int64_t* offsets,
                   int32_t* indices, int32_t* order);

}  // namespace paddle_ops
