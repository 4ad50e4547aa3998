// Checks the arguments that every user of the segment loop has.
#pragma once

#include "core/backend.h"

namespace paddle_ops {

// Without `indices`, entry e reads row e of the source.
inline Gather make_gather(Call& call, const Matrix& source, const Tensor& offsets,
                          const OptionalTensor& indices, const OptionalTensor& order,
                          const OptionalTensor& weights, int64_t heads, bool result_is_fresh) {
  const Report report = result_is_fresh ? Report::kOnUse : Report::kInKernel;
  Gather gather;
  gather.source = source;
  require(heads > 0 ? gather.source.width % heads == 0 : heads == 0 && gather.source.width == 0,
          "a width of ", gather.source.width, " cannot be cut into ", heads, " heads");
  gather.heads = heads;
  const int64_t entries = indices ? entry_count("indices", *indices) : gather.source.rows;
  require(entries <= kMaxIndex, "cannot reduce ", entries, " rows; the limit is ", kMaxIndex);
  gather.segments =
      call.segments("offsets", offsets, entries, indices ? Slack::kAllowed : Slack::kRefused);
  if (indices) gather.rows = call.indices("indices", *indices, entries, gather.source.rows, report);
  gather.order = call.order(order, entries, report);
  if (weights) gather.weights = call.array<void>("values", *weights, {entries, heads});
  return gather;
}

template <class... Rest>
Gather make_gather(Call& call, const Tensor& source, const Rest&... rest) {
  return make_gather(call, call.input("the dense operand", source), rest...);
}

}  // namespace paddle_ops
