// Lays packed sequences out so that a library can do a convolution's arithmetic: as one long
// sequence with gaps, or as a tile of windows.
#pragma once

#include "backend/move_rows.h"
#include "ops/conv_taps.h"

namespace paddle_ops {

// In the long sequence, `gap` outputs that nobody wants follow those of each real sequence.
struct Slots {
  int64_t gap, stride, span;

  Slots(int64_t length, int64_t stride, int64_t dilation, int64_t gap) : gap(gap), stride(stride) {
    require_steps(stride, dilation);
    span = (length - 1) * dilation + 1;
    require_index_size("gap", gap);
  }

  // The input that the first window of sequence i starts at, given the offsets of the outputs.
  KERNEL_INLINE int64_t begin(int64_t i, int64_t first_output) const {
    return (first_output + i * gap) * stride;
  }

  // How many inputs the windows of a sequence cover. They may run into the next one's zeros.
  KERNEL_INLINE int64_t reach(const Segment& outputs) const {
    return outputs.length() ? (outputs.length() - 1) * stride + span : 0;
  }
};

struct IntoSlots : ConvTaps {
  Slots slots;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam& team, int64_t row, Segment& slot) const {
    const auto begin = [&](int64_t i) { return slots.begin(i, segments.offsets[i]); };
    if (row >= slot.end && slot.index < segments.count) {
      const auto ends_later = [&](int64_t i) { return begin(i + 1) > row; };
      int64_t i = slot.index + 1;
      if (i < segments.count && !ends_later(i)) i = team.search(i, segments.count, ends_later);
      slot = {i, begin(i), i < segments.count ? begin(i + 1) : 0};
    }
    if (slot.index == segments.count) return nullptr;
    const bool is_read = row - slot.begin < slots.reach(segments[slot.index]);
    return is_read ? at<char>(sources[slot.index], row - slot.begin + start) : nullptr;
  }
};

// The transpose of IntoSlots, so its `segments` are the inputs and its `sources` the outputs.
struct OutOfSlots {
  Segments segments, sources;
  Matrix gapped;
  Slots slots;
  int64_t start;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam& team, int64_t row, Segment& sequence) const {
    sequence = segments.advance(sequence, row, team);
    const Segment outputs = sources[sequence.index];
    const int64_t inside = row - sequence.begin - start;
    const int64_t at = slots.begin(sequence.index, outputs.begin) + inside;
    const bool is_read = 0 <= inside && inside < slots.reach(outputs);
    return is_read && uint64_t(at) < uint64_t(gapped.rows) ? gapped.row<char>(at) : nullptr;
  }
};

// Each tap of each output is a row of its own here.
struct IntoWindows : ConvTaps {
  int64_t first_row;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam& team, int64_t item, Segment& sequence) const {
    const int64_t row = first_row + item / length;
    sequence = segments.advance(sequence, row, team);
    return source<char>(sources[sequence.index], row - sequence.begin, item % length);
  }
};

inline ConvTaps taps_in_bytes(Call& call, const ConvArguments& given) {
  require_movable(given.x);
  ConvTaps taps(call, given);
  taps.x = as_bytes(taps.x, given.x.element_size());
  taps.padding = as_bytes(taps.padding, given.x.element_size());
  return taps;
}

// `rows` rows, of which those that no sequence takes are zero.
inline Tensor insert_gaps(const ConvArguments& given, int64_t gap, int64_t rows) {
  Call call(given.x);
  const ConvTaps taps = taps_in_bytes(call, given);
  const Slots slots(taps.length, taps.stride, taps.dilation, gap);
  Result out = call.result(with_rows(given.x, rows));
  out.streams = false;  // The library reads it next.
  move_rows(call, out, given.x.element_size(), IntoSlots{taps, slots});
  return out.tensor;
}

// `total` rows that `offsets` cuts. Those that no window covers are zero.
inline Tensor remove_gaps(const Tensor& gapped, const Tensor& offsets, int64_t total,
                          const Tensor& out_offsets, int64_t out_rows, int64_t start,
                          int64_t length, int64_t stride, int64_t dilation, int64_t gap) {
  Call call(gapped);
  require_movable(gapped);
  const Matrix rows = as_bytes(call.input("gapped", gapped), gapped.element_size());
  const Segments inputs = call.segments("offsets", offsets, total);
  const auto* bounds = call.index_array<int64_t>("offsets", out_offsets, inputs.count + 1);
  const Segments outputs = call.segments("offsets", bounds, inputs.count, out_rows);
  const Slots slots(Window::checked(start, length).length, stride, dilation, gap);
  const Result out = call.result(with_rows(gapped, total));
  move_rows(call, out, gapped.element_size(), OutOfSlots{inputs, outputs, rows, slots, start});
  return out.tensor;
}

// [count, length, width]: the windows of the outputs from `first_row` on.
inline Tensor conv_windows(const ConvArguments& given, int64_t first_row, int64_t count) {
  Call call(given.x);
  const ConvTaps taps = taps_in_bytes(call, given);
  require(0 <= count && 0 <= first_row && first_row <= given.out_rows - count,
          "the tile does not fit the result");
  const int64_t size = given.x.element_size(), width = taps.x.width / size;
  const Result out = call.result({count, taps.length, width});
  move_rows(call, {out.data, count * taps.length, width, width}, size,
            IntoWindows{taps, first_row});
  return out.tensor;
}

PADDLE_OPS_ENTRIES(conv_layouts) {
  entries.add<&insert_gaps>("insert_gaps", "(" + kConv + ", int gap, int rows) -> Tensor");
  entries.add<&remove_gaps>(
      "remove_gaps",
      "(Tensor gapped, Tensor offsets, int total, Tensor out_offsets, int out_rows, int start, "
      "int length, int stride, int dilation, int gap) -> Tensor");
  entries.add<&conv_windows>("conv_windows", "(" + kConv + ", int first_row, int count) -> Tensor");
}

}  // namespace paddle_ops
