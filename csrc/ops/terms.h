// A table's gradient as terms that are yet to be summed, and their sort by table row.
#pragma once

#include "ops/group_features.h"
#include "ops/pattern.h"

namespace paddle_ops {

// `Terms` in rows/update.py describes the fields.
struct Terms {
  using Fields = std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                            bool, int64_t>;
  Tensor values;
  OptionalTensor rows, offsets, weights, winners;
  bool averages;
  int64_t features;
};

inline const std::string kTerms =
    "Tensor values, Tensor? rows, Tensor? offsets, Tensor? weights, Tensor? winners, bool "
    "averages, "
    "int features";

// Segment i sums the terms of table row `rows[i]`, times `scale`. On CUDA, the last segments may
// have rows past the table, and mean nothing.
struct SortedTerms {
  Gather gather;
  const int64_t* rows;
  double scale = 1;
};

struct CountUp {
  int64_t* to;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = i;
  }
};

// Keeps 1 / length among float16's normal numbers, for a bag of any length.
template <class T>
inline constexpr float kShareScale = std::is_same_v<T, Half> ? 1 << 15 : 1;

// Each term's bag and, for a mean, its share. `keys` are the rows, with slack past the table.
template <class T>
struct LabelTerms {
  Segments segments;
  Indices rows;
  int32_t *bags, *keys;
  T* shares;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    segments.for_parts(Alone{}, begin, end, [&](const Segment& bag, int64_t first, int64_t last) {
      const bool is_slack = bag.index == segments.count;
      for (int64_t e = first; e < last; ++e) {
        bags[e] = is_slack ? 0 : bag.index;
        if (keys) keys[e] = is_slack ? rows.limit : rows[e];
        if (shares) store(shares + e, splat<1>(Acc<T>(kShareScale<T>) / bag.length()));
      }
    });
  }
};

struct PickBags {
  const int32_t *bags, *order;
  int32_t* picked;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t e = begin; e < end; ++e) picked[e] = bags[order[e]];
  }
};

// `group` takes the last four arguments of `group_keys`. The gather's rows are its order: they say
// where each sorted key stood, or hold its label.
template <class Group>
SortedTerms sort_rows(Call& call, const Matrix& source, int64_t count, Group group) {
  // One allocation: the distinct rows, their offsets, their number and the order.
  int64_t* distinct = call.scratch<int64_t>(2 * count + 2 + ceil_div(count, 2));
  int64_t *offsets = distinct + count, *found = offsets + count + 1;
  auto* order = reinterpret_cast<int32_t*>(found + 1);
  group(distinct, offsets, order, found);
  const Segments runs = call.segments("the runs", offsets, kOnGpu ? count : *found, count);
  return {make_gather(source, {runs, {order, source.rows}}), distinct};
}

inline SortedTerms sort_bag_terms(Call& call, const Matrix& source, const Terms& terms,
                                  int64_t height) {
  require_index_size("the number of table rows", height);
  require_index_size("the number of bags", source.rows);
  require(!(terms.weights && terms.averages), "a mean takes no weights");
  const int64_t given = entry_count("rows", *terms.rows);
  const Segments bags = call.segments("offsets", *terms.offsets, given, Slack::kAllowed);
  require(bags.count == source.rows, "the gradient has ", source.rows, " rows, expected ",
          bags.count);
  // The CPU can leave the slack out. CUDA would have to wait for its size, so sorts it to the end.
  const int64_t count = bags.count == 0 ? 0 : kOnGpu ? given : bags.offsets[bags.count];
  const Indices rows = call.indices("rows", *terms.rows, given, height);
  int32_t* labels = call.scratch<int32_t>(kOnGpu ? 2 : 1, count);
  int32_t* keys = kOnGpu ? labels + count : nullptr;
  const void* weights = call.array<void>("weights", terms.weights, {given, 1});
  double scale = 1;
  const auto label = [&]<class T>() {
    T* shares = terms.averages ? call.scratch<T>(count) : nullptr;
    if (shares) weights = shares, scale /= kShareScale<T>;
    call.for_items(count, LabelTerms<T>{bags, rows, labels, keys, shares});
  };

  // Where nothing is looked up by position, the sort can carry the bags instead.
  const bool needs_order = weights || terms.winners || terms.averages;
  if (needs_order) call.dispatch(label);
  SortedTerms sorted = sort_rows(call, source, count, [&](auto... results) {
    if constexpr (!kOnGpu) {
      if (group_features(call, bags, rows.data, terms.features, needs_order, results...)) return;
    }
    if (!needs_order) call.dispatch(label);
    group_keys(call, kOnGpu ? Indices{keys, height + 1} : rows, needs_order ? nullptr : labels,
               count, results...);
  });
  if (!needs_order) return sorted;
  Gather& gather = sorted.gather;
  int32_t* picked = call.scratch<int32_t>(count);
  call.for_items(count, PickBags{labels, gather.rows.data, picked});
  gather.order = {gather.rows.data, count}, gather.rows.data = picked, gather.weights = weights;
  gather.winners =
      call.input("winners", terms.winners, {source.rows, source.width, ScalarType::Int});
  gather.winners_by_segment = false;
  sorted.scale = scale;
  return sorted;
}

// Checks the terms of a table's gradient and sorts them. Nothing here waits for the device.
inline SortedTerms sort_terms(Call& call, const Terms& terms, const Matrix& table) {
  const Matrix source = call.input("the gradient", terms.values, {kAny, table.width});
  if (terms.offsets && terms.rows) return sort_bag_terms(call, source, terms, table.rows);
  require(!terms.offsets && !terms.weights && !terms.winners && !terms.averages,
          "the terms of bags need rows and offsets");
  const int64_t count = terms.rows ? entry_count("rows", *terms.rows) : table.rows;
  require(source.rows == count, "the gradient has ", source.rows, " rows, expected ", count);
  if (!terms.rows) {
    int64_t* numbers = call.scratch<int64_t>(count + 1);
    call.for_items(count + 1, CountUp{numbers});
    return {make_gather(source, {{numbers, count, count, false, 1}}), numbers};
  }
  const auto sort = [&]<class Index>(Index) {
    const auto rows = call.indices<Index>("rows", *terms.rows, count, table.rows);
    return sort_rows(call, source, count,
                     [&](auto... results) { group_keys(call, rows, nullptr, count, results...); });
  };
  return terms.rows->scalar_type() == ScalarType::Int ? sort(int32_t{}) : sort(int64_t{});
}

}  // namespace paddle_ops
