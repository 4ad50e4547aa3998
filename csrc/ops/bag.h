// Embedding bags: a sparse product whose pattern is a batch of ids, made anew in every call.
#pragma once

#include "ops/epilogues.h"

namespace paddle_ops {

struct BagArguments {
  using Fields = std::tuple<Tensor, OptionalTensor, bool, std::optional<int64_t>>;
  Tensor ids;              // [K] with offsets, or [B, n].
  OptionalTensor offsets;  // int64.
  bool includes_last;      // Whether the offsets end with K.
  std::optional<int64_t> padding;

  int64_t count() const {
    require(ids.dim() == (offsets ? 1 : 2), "input must be [K] with offsets, or [B, n] without");
    const int64_t bags = offsets ? count_of("offsets", *offsets) - includes_last : ids.size(0);
    require(bags >= 0, "offsets is empty, expected at least the leading 0");
    require(ids.numel() <= kMaxIndex, "input has ", ids.numel(), " entries, but the limit is ",
            kMaxIndex);
    return bags;
  }
};

inline const std::string kBags = "Tensor ids, Tensor? offsets, bool includes_last, int? padding";

template <class Index>
struct ListBags {
  IndexList<Index> ids;
  const int64_t* given;  // Null if every bag has `length` ids.
  int64_t given_count, length, bags, entries;
  int64_t* offsets;
  int32_t* indices;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < lesser(end, entries); ++i) indices[i] = ids[i];
    for (int64_t i = begin; i < lesser(end, bags + 1); ++i)
      offsets[i] = i < given_count ? given[i] : i < bags ? i * length : entries;
  }
};

// Each id's bag. Padding gets the bag after the last, which is slack.
struct NumberBags {
  Segments segments;
  const int32_t* ids;
  int64_t padding;
  int32_t* bags;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    segments.for_entries(Alone{}, begin, end, [&](int64_t e, const Segment& bag) {
      bags[e] = ids[e] == padding ? segments.count : bag.index;
    });
  }
};

// Fills `offsets` and `indices`, and with padding `order`. Nothing here waits for the device.
inline Lists list_bags(Call& call, const BagArguments& given, int64_t height, int64_t* offsets,
                       int32_t* indices, int32_t* order) {
  const int64_t bags = given.count(), entries = given.ids.numel();
  require_index_size("the number of table rows", height);
  require_index_size("the number of bags", bags);
  int64_t* all_offsets = given.padding ? call.scratch<int64_t>(bags + 1) : offsets;
  int32_t* all_ids = given.padding ? call.scratch<int32_t>(entries) : indices;
  const auto copy = [&]<class Index>(const Index* data) {
    call.for_items(
        greater(entries, bags + 1),
        ListBags<Index>{
            call.indices("input", data, entries, height),
            given.offsets ? call.index_array<int64_t>("offsets", *given.offsets) : nullptr,
            given.offsets ? bags + given.includes_last : 0, given.offsets ? 0 : given.ids.size(1),
            bags, entries, all_offsets, all_ids});
  };
  if (given.ids.scalar_type() == ScalarType::Int) {
    copy(call.array<int32_t>("input", given.ids, {.dtype = ScalarType::Int}));
  } else {
    copy(call.array<int64_t>("input", given.ids, {.dtype = ScalarType::Long}));
  }
  Lists lists{call.segments("offsets", all_offsets, bags, entries), {indices, height}};
  if (!given.offsets) lists.segments.longest = lesser(entries, given.ids.size(1));
  if (!given.padding) return lists;

  int32_t* keys = call.scratch<int32_t>(entries);
  call.for_items(entries, NumberBags{lists.segments, all_ids, *given.padding, keys});
  compress_keys(call, {keys, bags + 1}, all_ids, entries, offsets, indices, order);
  lists.segments.offsets = offsets, lists.segments.allows_slack = true;
  lists.order = {order, entries};
  return lists;
}

// The offsets, indices and order of the bags. Without padding, the order is empty.
inline std::tuple<Tensor, Tensor, Tensor> bag_pattern(const BagArguments& given, int64_t height) {
  Call call(given.ids);
  const int64_t bags = given.count(), entries = given.ids.numel();
  const Result offsets = call.result_array({bags + 1}, ScalarType::Long),
               indices = call.result_array({entries}, ScalarType::Int),
               order = call.result_array({given.padding ? entries : 0}, ScalarType::Int);
  const Lists lists = list_bags(call, given, height, offsets.array<int64_t>(),
                                indices.array<int32_t>(), order.array<int32_t>());
  if (kOnGpu) call.for_items(bags + 1, OnlyCheck{lists.segments});
  return {offsets.tensor, indices.tensor, order.tensor};
}

inline Gather bag_gather(Call& call, const OptionalTensor& weights, const Tensor& table,
                         const BagArguments& given) {
  const Matrix source = call.input("weight", table);
  const int64_t bags = given.count(), entries = given.ids.numel();
  Gather gather =
      make_gather(source, list_bags(call, given, source.rows, call.scratch<int64_t>(bags + 1),
                                    call.scratch<int32_t>(entries),
                                    given.padding ? call.scratch<int32_t>(entries) : nullptr));
  gather.weights = call.array<void>("per_sample_weights", weights, {entries, 1});
  return gather;
}

inline Tensor embedding_bag(const OptionalTensor& weights, const Tensor& table, int64_t code,
                            const BagArguments& given) {
  Call call(table);
  const Gather gather = bag_gather(call, weights, table, given);
  const Result out = call.result(with_rows(table, gather.segments.count));
  sum_segments(call, gather, out, checked_pooling(code));
  return out.tensor;
}

inline std::tuple<Tensor, Tensor> embedding_bag_max(const Tensor& table,
                                                    const BagArguments& given) {
  Call call(table);
  const Gather gather = bag_gather(call, std::nullopt, table, given);
  return extreme_of_segments(call, gather, with_rows(table, gather.segments.count), false, 0);
}

PADDLE_OPS_ENTRIES(bag) {
  entries.add<&bag_pattern>("bag_pattern",
                            "(" + kBags + ", int height) -> (Tensor, Tensor, Tensor)");
  entries.add<&embedding_bag>(
      "embedding_bag", "(Tensor? weights, Tensor table, int pooling, " + kBags + ") -> Tensor");
  entries.add<&embedding_bag_max>("embedding_bag_max",
                                  "(Tensor table, " + kBags + ") -> (Tensor, Tensor)");
}

}  // namespace paddle_ops
