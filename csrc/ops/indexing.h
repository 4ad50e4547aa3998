// Operators on indices alone: validation, grouping, and conversion between pattern formats.
#pragma once

#include "core/backend.h"

namespace paddle_ops {

template <class From, class To>
struct CopyIndices {
  IndexList<From> from;
  To* to;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = from[i];
  }
};

struct CopyOffsets {
  Segments segments;
  int64_t* to;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = segments.offsets[i];
  }
};

// Slack gets the minor index `limit`, which compress_out sorts to the end again.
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

inline Report report_for(bool waits) { return waits ? Report::kAtOnce : Report::kInKernel; }

inline void require_index_size(const char* what, int64_t size) {
  require(0 <= size && size <= kMaxIndex, what, " is ", size, ", but the limit is ", kMaxIndex);
}

inline void checked_indices_out(const Tensor& out, const Tensor& indices, int64_t limit,
                                std::string name, bool waits) {
  Call call(indices);
  const int64_t count = entry_count(name.c_str(), indices);
  call.dispatch_index([&]<class From>() {
    const auto copy_to = [&]<class To>(To* to) {
      const auto from = call.indices<From>(name.c_str(), indices, count, limit, report_for(waits));
      call.for_items(count, CopyIndices<From, To>{from, to});
    };
    if (out.scalar_type() == ScalarType::Long)
      return copy_to(call.index_output<int64_t>("out", out, count));
    require_index_size("the size that indices refer to", limit);
    copy_to(call.index_output<int32_t>("out", out, count));
  });
}

inline void checked_offsets_out(const Tensor& out, const Tensor& offsets, int64_t entries,
                                std::string name, bool waits) {
  Call call(offsets);
  const Segments segments =
      call.segments(name.c_str(), offsets, entries, Slack::kRefused, report_for(waits));
  call.for_items(segments.count + 1,
                 CopyOffsets{segments, call.index_output<int64_t>("out", out, segments.count + 1)});
}

// Each entry's row and column, in the caller's order.
inline void coordinates_out(const Tensor& major, const Tensor& minor, const Tensor& offsets,
                            const Tensor& indices, const OptionalTensor& order, int64_t limit) {
  Call call(indices);
  const int64_t count = entry_count("indices", indices);
  const Segments segments = call.segments("indptr", offsets, count, Slack::kAllowed);
  require_index_size("the number of segments", segments.count);
  require_index_size("the size that indices refer to", limit);
  call.for_items(count, ListCoordinates{segments, call.indices("indices", indices, count, limit),
                                        call.order(order, count),
                                        call.index_output<int32_t>("major", major, count),
                                        call.index_output<int32_t>("minor", minor, count)});
}

// The reverse of coordinates_out; entries of one segment keep their order.
inline void compress_out(const Tensor& offsets, const Tensor& indices, const Tensor& order,
                         const Tensor& major, const Tensor& minor) {
  Call call(major);
  const int64_t count = entry_count("major", major), boundaries = count_of("offsets", offsets);
  require_index_size("the number of segments", boundaries - 1);
  compress_keys(call, call.indices("major", major, count, boundaries),
                call.index_array<int32_t>("minor", minor, count), count,
                call.index_output<int64_t>("offsets", offsets, boundaries),
                call.index_output<int32_t>("indices", indices, count),
                call.index_output<int32_t>("order", order, count));
}

inline void group_rows_out(const Tensor& distinct, const Tensor& offsets, const Tensor& order,
                           const Tensor& distinct_count, const Tensor& rows, int64_t height,
                           bool waits, const OptionalTensor& labels) {
  Call call(rows);
  const int64_t count = entry_count("rows", rows);
  call.dispatch_index([&]<class Index>() {
    group_keys(call, call.indices<Index>("rows", rows, count, height, report_for(waits)),
               labels ? call.index_array<int32_t>("labels", *labels, count) : nullptr, count,
               call.index_output<int64_t>("distinct", distinct, count),
               call.index_output<int64_t>("offsets", offsets, count + 1),
               call.index_output<int32_t>("order", order, count),
               call.index_output<int64_t>("count", distinct_count, 1));
  });
}

PADDLE_OPS_KERNELS(library) {
  library.impl("checked_indices_out", TORCH_BOX(&checked_indices_out));
  library.impl("checked_offsets_out", TORCH_BOX(&checked_offsets_out));
  library.impl("coordinates_out", TORCH_BOX(&coordinates_out));
  library.impl("compress_out", TORCH_BOX(&compress_out));
  library.impl("group_rows_out", TORCH_BOX(&group_rows_out));
}

}  // namespace paddle_ops
