// Operators on indices alone: validation, grouping, and conversion between pattern formats.
#pragma once

#include "core/config.h"
#include "ops/pattern.h"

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

struct MeasureSegments {
  Segments segments;
  int64_t* lengths;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) lengths[i] = segments[i].length();
  }
};

inline Report report_for(bool waits) { return waits ? Report::kAtOnce : Report::kInKernel; }

inline Tensor checked_indices(const Tensor& indices, int64_t limit, const std::string& name,
                              bool waits, bool wide) {
  Call call(indices);
  const int64_t count = entry_count(name.c_str(), indices);
  if (!wide) require_index_size("the size that indices refer to", limit);
  const Result copy = call.result_array({count}, wide ? ScalarType::Long : ScalarType::Int);
  call.dispatch_index([&]<class From>() {
    const auto from = call.indices<From>(name.c_str(), indices, count, limit, report_for(waits));
    if (wide) return call.for_items(count, CopyIndices<From, int64_t>{from, copy.array<int64_t>()});
    call.for_items(count, CopyIndices<From, int32_t>{from, copy.array<int32_t>()});
  });
  return copy.tensor;
}

inline Tensor checked_offsets(const Tensor& offsets, int64_t entries, const std::string& name,
                              bool waits) {
  Call call(offsets);
  const Segments segments =
      call.segments(name.c_str(), offsets, entries, Slack::kRefused, report_for(waits));
  const Result copy = call.result_array({segments.count + 1});
  call.for_items(copy.rows, CopyOffsets{segments, copy.array<int64_t>()});
  return copy.tensor;
}

// Each entry's row and column, in the caller's order.
inline std::tuple<Tensor, Tensor> coordinates(const PatternArguments& given) {
  Call call(given.offsets);
  const Pattern pattern(call, given);
  const Result major = call.result_array({pattern.entries()}, ScalarType::Int),
               minor = call.result_array({pattern.entries()}, ScalarType::Int);
  list_coordinates(call, pattern.stored(), major.array<int32_t>(), minor.array<int32_t>());
  if (given.transposed) return {minor.tensor, major.tensor};
  return {major.tensor, minor.tensor};
}

// The reverse of `coordinates`: offsets, indices and order. Entries of one row keep their order.
inline std::tuple<Tensor, Tensor, Tensor> compress(const Tensor& rows, const Tensor& columns,
                                                   int64_t height) {
  Call call(rows);
  const int64_t count = entry_count("rows", rows);
  require_index_size("the number of segments", height);
  const Indices keys = call.indices("rows", rows, count, height + 1);
  const int32_t* minor = call.index_array<int32_t>("columns", columns, count);
  const Result offsets = call.result_array({height + 1}, ScalarType::Long),
               indices = call.result_array({count}), order = call.result_array({count});
  compress_keys(call, keys, minor, count, offsets.array<int64_t>(), indices.array<int32_t>(),
                order.array<int32_t>());
  return {offsets.tensor, indices.tensor, order.tensor};
}

// The stored lists by their indices, as a TransposeLayout.
inline Tensor transpose_pattern(const PatternArguments& given) {
  Call call(given.offsets);
  const Lists stored = Pattern(call, given).stored();
  const TransposeLayout layout{given.minor, stored.segments.entries};
  const Result transpose = call.result_array({layout.size()}, ScalarType::Int);
  write_transpose(call, stored, transpose.array<int32_t>());
  return transpose.tensor;
}

inline Tensor row_lengths(const PatternArguments& given) {
  Call call(given.offsets);
  const Segments segments = Pattern(call, given).by_rows().segments;
  const Result lengths = call.result_array({segments.count}, ScalarType::Long);
  call.for_items(segments.count, MeasureSegments{segments, lengths.array<int64_t>()});
  return lengths.tensor;
}

// The results of `group_keys`. Unless it `waits`, CUDA leaves them padded.
inline std::tuple<Tensor, Tensor, Tensor> group_rows(const Tensor& rows, int64_t height, bool waits,
                                                     const OptionalTensor& labels) {
  Call call(rows);
  const int64_t count = entry_count("rows", rows);
  Result distinct = call.result_array({count}, ScalarType::Long),
         offsets = call.result_array({count + 1}, ScalarType::Long);
  const Result order = call.result_array({count}, ScalarType::Int);
  int64_t* found = call.scratch<int64_t>(1);
  call.dispatch_index([&]<class Index>() {
    group_keys(call, call.indices<Index>("rows", rows, count, height, report_for(waits)),
               labels ? call.index_array<int32_t>("labels", *labels, count) : nullptr, count,
               distinct.array<int64_t>(), offsets.array<int64_t>(), order.array<int32_t>(), found);
  });
  if (kOnGpu && !waits) return {distinct.tensor, offsets.tensor, order.tensor};
  const int64_t groups = call.fetch(found);
  return {torch::stable::narrow(distinct.tensor, 0, 0, groups),
          torch::stable::narrow(offsets.tensor, 0, 0, groups + 1), order.tensor};
}

// Lets tests and sweeps change PADDLE_OPS_CONFIG for the tensor's device. No other call may run.
inline void reread_config(const Tensor&) { Overrides::current() = Overrides::from_environment(); }

PADDLE_OPS_ENTRIES(indexing) {
  entries.add<&checked_indices>(
      "checked_indices", "(Tensor indices, int limit, str name, bool waits, bool wide) -> Tensor");
  entries.add<&checked_offsets>("checked_offsets",
                                "(Tensor offsets, int entries, str name, bool waits) -> Tensor");
  entries.add<&coordinates>("coordinates", "(" + kPattern + ") -> (Tensor, Tensor)");
  entries.add<&compress>("compress",
                         "(Tensor rows, Tensor columns, int height) -> (Tensor, Tensor, Tensor)");
  entries.add<&transpose_pattern>("transpose_pattern", "(" + kPattern + ") -> Tensor");
  entries.add<&row_lengths>("row_lengths", "(" + kPattern + ") -> Tensor");
  entries.add<&group_rows>(
      "group_rows",
      "(Tensor rows, int height, bool waits, Tensor? labels) -> (Tensor, Tensor, Tensor)");
  entries.add<&reread_config>("reread_config", "(Tensor on_device) -> ()");
}

}  // namespace paddle_ops
