// Segments or a sparse pattern as an entry's argument, to be walked by rows or by columns.
#pragma once

#include "backend/call.h"
#include "core/gather.h"
#include "core/sort.h"

namespace paddle_ops {

// What `for_entry` in segments/plans.py gives.
struct PatternArguments {
  using Fields = std::tuple<Tensor, OptionalTensor, OptionalTensor, int64_t, bool, int64_t,
                            OptionalTensor, int64_t>;
  Tensor offsets;
  OptionalTensor indices, order;
  int64_t minor;
  bool transposed;
  int64_t longest;           // The longest segment, or kAny. A wrong one costs only time.
  OptionalTensor transpose;  // From `transpose_pattern`. Without it, each call derives its own.
  int64_t transpose_longest;
};

// These come last in a schema. A default costs a quarter of an argument that Python passes.
inline const std::string kPattern =
    "Tensor offsets, Tensor? indices=None, Tensor? order=None, int minor=0, bool transposed=False, "
    "int longest=-1, Tensor? transpose=None, int transpose_longest=-1";

// Entries, one segment after another.
struct Lists {
  Segments segments;
  Indices indices, order;
};

// Slack gets the minor index `limit`, which compress_keys sorts to the end again.
struct ListCoordinates {
  Segments segments;
  Indices indices, order;
  int32_t *major, *minor;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    segments.for_parts(Alone{}, begin, end,
                       [&](const Segment& segment, int64_t first, int64_t last) {
                         const bool is_slack = segment.index == segments.count;
                         for (int64_t e = first; e < last; ++e) {
                           major[order[e]] = is_slack ? 0 : segment.index;
                           minor[order[e]] = is_slack ? indices.limit : indices[e];
                         }
                       });
  }
};

// Writes each entry's segment and index, in the caller's order.
inline void list_coordinates(Call& call, const Lists& lists, int32_t* major, int32_t* minor) {
  require_index_size("the number of segments", lists.segments.count);
  if (!kOnGpu && lists.order) {  // An order that repeats an entry leaves another unwritten.
    std::fill_n(major, lists.segments.entries, 0);
    std::fill_n(minor, lists.segments.entries, 0);
  }
  call.for_items(lists.segments.entries,
                 ListCoordinates{lists.segments, lists.indices, lists.order, major, minor});
}

// A transpose is one array of int32: its int64 offsets, its indices, then its order.
struct TransposeLayout {
  int64_t segments, entries;

  int64_t size() const { return 2 * (segments + 1 + entries); }
  int64_t indices() const { return 2 * (segments + 1); }
  int64_t order() const { return indices() + entries; }
};

inline void write_transpose(Call& call, const Lists& stored, int32_t* to) {
  const TransposeLayout layout{stored.indices.limit, stored.segments.entries};
  int32_t *major = call.scratch<int32_t>(2, layout.entries), *minor = major + layout.entries;
  list_coordinates(call, stored, major, minor);
  compress_keys(call, {minor, layout.segments + 1}, major, layout.entries,
                reinterpret_cast<int64_t*>(to), to + layout.indices(), to + layout.order());
}

class Pattern {
 public:
  // `entries` is their number if the pattern has no indices, and otherwise that or kAny.
  Pattern(Call& call, const PatternArguments& given, int64_t entries = kAny,
          Slack slack = Slack::kAllowed)
      : call_(call),
        given_(given),
        entries_(given.indices ? entry_count("indices", *given.indices) : entries),
        slack_(given.indices ? slack : Slack::kRefused) {
    require(given.indices || (entries != kAny && !given.transposed), "indices are missing");
    require(entries == kAny || entries == entries_, "there are ", entries_, " entries, expected ",
            entries);
    require_index_size("the size that indices refer to", given.minor);
    major_ = count_of("offsets", given.offsets) - 1;
  }

  int64_t entries() const { return entries_; }
  int64_t rows() const { return given_.transposed ? given_.minor : major_; }
  int64_t columns() const { return given_.transposed ? major_ : given_.minor; }
  bool is_transposed() const { return given_.transposed; }
  bool has_order() const { return given_.order.has_value(); }

  // Only the segment loop can check indices kOnUse.
  Lists stored(Report report = Report::kInKernel) const {
    Lists lists{call_.segments("offsets", given_.offsets, entries_, slack_)};
    expect_longest(lists.segments, given_.longest);
    if (given_.indices)
      lists.indices = call_.indices("indices", *given_.indices, entries_, given_.minor, report);
    lists.order = call_.order(given_.order, entries_, report);
    return lists;
  }

  Lists by_rows(Report report = Report::kInKernel) const {
    return given_.transposed ? transpose(report) : stored(report);
  }

  Lists by_columns(Report report = Report::kInKernel) const {
    return given_.transposed ? stored(report) : transpose(report);
  }

 private:
  // The CPU finds the longest segment as it checks the offsets.
  static void expect_longest(Segments& segments, int64_t longest) {
    if (kOnGpu && longest >= 0) segments.longest = lesser(segments.longest, longest);
  }

  Lists transpose(Report report) const {
    const TransposeLayout layout{given_.minor, entries_};
    const int32_t* data = nullptr;
    if (given_.transpose) {
      data = call_.index_array<int32_t>("transpose", *given_.transpose, layout.size());
      require(reinterpret_cast<uintptr_t>(data) % 8 == 0, "transpose is not aligned");
    } else {
      const Lists lists = stored();
      int32_t* derived = call_.scratch<int32_t>(layout.size());
      write_transpose(call_, lists, derived);
      data = derived;
    }
    Lists lists{call_.segments("offsets", reinterpret_cast<const int64_t*>(data), layout.segments,
                               entries_, slack_),
                call_.indices("indices", data + layout.indices(), entries_, major_, report),
                call_.indices("order", data + layout.order(), entries_, entries_, report)};
    expect_longest(lists.segments, given_.transpose_longest);
    return lists;
  }

  Call& call_;
  const PatternArguments& given_;
  int64_t entries_, major_;
  Slack slack_;
};

// Entry e reads row `lists.indices[e]` of the source, or row e if there are no indices.
inline Gather make_gather(const Matrix& source, const Lists& lists, int64_t heads = 1) {
  const int64_t entries = lists.segments.entries;
  require(entries <= kMaxIndex, "cannot reduce ", entries, " rows; the limit is ", kMaxIndex);
  const int64_t rows = lists.indices ? lists.indices.limit : entries;
  require(entries == 0 || source.rows == rows, "the dense operand has ", source.rows,
          " rows, expected ", rows);
  Gather gather;
  gather.segments = lists.segments, gather.rows = lists.indices, gather.order = lists.order;
  gather.source = source, gather.heads = heads;
  return gather;
}

}  // namespace paddle_ops
