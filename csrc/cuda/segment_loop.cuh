// The segment loop on CUDA: for each segment, gather rows, reduce them in registers, run an
// epilogue. One kernel takes the short segments and the parts of the long ones, which a second
// combines in a fixed order. No float is ever added atomically.
#pragma once

#include "backend/call.h"
#include "cuda/dots.cuh"
#include "cuda/parts.cuh"
#include "cuda/reducer.cuh"

namespace paddle_ops {

// One segment's result, as an epilogue sees it. It is computed on demand and never stored.
template <class T, int N, class StateAt>
struct Reduced : Team<T, N> {
  int64_t width;
  StateAt state_at;

  // Calls f(column, value), where the value is a Vec of sums or a Best.
  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    this->results(width, state_at, f);
  }
};

template <class AnyReducer, class Epilogue>
struct SegmentLoop {
  AnyReducer reducer;
  Epilogue epilogue;
  Slot* slots;

  SHARED_INLINE const Segments& segments() const { return reducer.reader.gather.segments; }

  template <class Batches, class T, int N>
  KERNEL_INLINE void reduce_if_short(const Team<T, N>& team, const Segment& segment) const {
    if (slots && segment.length() > kChunk) return;
    finish(team, segment,
           [&](int64_t c) { return reducer.template reduce<Batches>(team, segment, c); });
  }

  template <class Batches, class T, int N>
  KERNEL_INLINE void reduce_part(const Team<T, N>& team, uint32_t slot) const {
    const Segment segment = segments().holding(slot * kChunk, team);
    const Parts parts(segment);
    const uint32_t i = slot - parts.first_slot;
    const bool has_part = segment.index < segments().count && i < parts.count;
    if (team.leads()) slots[slot] = {has_part ? segment.index : -1, 0};
    if (!has_part) return;
    const Segment part = parts.part(segment, i);
    reducer.save(team, slot,
                 [&](int64_t c) { return reducer.template reduce<Batches>(team, part, c); });
  }

  // The team of a segment's i-th slot takes its i-th group. The last to be done takes the groups.
  template <class T, int N>
  KERNEL_INLINE void combine_parts(const Team<T, N>& team, uint32_t slot) const {
    const int64_t index = slots[slot].segment;
    if (index < 0) return;
    const Segment segment = segments()[index];
    const Parts parts(segment);
    const uint32_t size = parts.group_size(), groups = (parts.count + size - 1) / size;
    const uint32_t first = parts.first_slot, end = first + parts.count, group = slot - first;
    if (group >= groups) return;
    if (groups > 1) {
      const uint32_t begin = first + group * size;
      reducer.save(team, begin, [&](int64_t c) {
        return reducer.fold(team, segment, begin, lesser(begin + size, end), 1, c);
      });
      if (!team.arrives_last(&slots[first].groups_done, groups)) return;
    }
    finish(team, segment, [&](int64_t c) {
      return reducer.fold(team, segment, first, end, groups > 1 ? size : 1, c);
    });
  }

  template <class T, int N, class StateAt>
  KERNEL_INLINE void finish(const Team<T, N>& team, const Segment& segment,
                            StateAt state_at) const {
    epilogue(segment, Reduced<T, N, StateAt>{team, reducer.partial_values.width, state_at});
  }
};

// Parts come first, since they take longest.
template <class T, int N, class Batches, class Loop>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<T>)
    reduce_kernel(const Loop loop, int64_t slots, TeamShape shape) {
  const Team<T, N> team{shape};
  const Segments& segments = loop.segments();
  // Each team checks its own segment, which leaves the two ends.
  if (thread_index() < 2) assert_offset(segments, threadIdx.x * segments.count);
  const int64_t i = team.index();
  if (i < slots) return loop.template reduce_part<Batches>(team, i);
  if (i - slots < segments.count) loop.template reduce_if_short<Batches>(team, segments[i - slots]);
}

template <class T, int N, class Loop>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<double>)
    combine_kernel(const Loop loop, int64_t slots, TeamShape shape) {
  const Team<T, N> team{shape};
  if (team.index() < slots) loop.combine_parts(team, team.index());
}

template <class T, Reduction kReduction, bool kMasked, class Epilogue>
void launch_segment_loop(Call& call, const Gather& gather, const Epilogue& epilogue) {
  using AnyReducer = Reducer<T, kReduction, kMasked>;
  using Loop = SegmentLoop<AnyReducer, Epilogue>;
  const int64_t slots = gather.segments.slots(), width = gather.source.width;
  if (width == 0) return;
  // One allocation, since each goes through the dispatcher.
  const int64_t row_bytes = width * (sizeof(Acc<T>) + AnyReducer::kIsMax * sizeof(int32_t));
  auto* list = reinterpret_cast<Slot*>(call.scratch<char>(slots, sizeof(Slot) + row_bytes));
  auto* values = reinterpret_cast<Acc<T>*>(list + slots);
  const Loop loop{
      {{gather}, {values, slots, width, width}, {values + slots * width, slots, width, width}},
      epilogue,
      list};
  call.with_packs<T>(gather.head_width(), [&]<int N>() {
    const TeamShape shape = TeamShape::gathering(width / N);
    auto* kernel = reduce_kernel<T, N, LoneBatches<T>, Loop>;
    if constexpr (N > 1 && !kMasked) {
      if (SharedBatches<T>::serves(loop.reducer.reader, shape))
        kernel = reduce_kernel<T, N, SharedBatches<T>, Loop>;
    }
    call.launch(kernel, (slots + gather.segments.count) * shape.lanes(), loop, slots, shape);
    call.launch(combine_kernel<T, N, Loop>, slots * shape.lanes(), loop, slots, shape);
  });
}

// Calls epilogue(segment, reduced) for every segment. Only the plain sums take a mask.
template <class T, Reduction kReduction, class Epilogue>
void reduce_segments(Call& call, const Gather& gather, const Epilogue& epilogue) {
  if constexpr (requires { epilogue.plain_target(); }) {
    if (gather.winners) return launch_segment_loop<T, kReduction, true>(call, gather, epilogue);
  }
  launch_segment_loop<T, kReduction, false>(call, gather, epilogue);
}

// An optimizer's epilogue needs no loop of its own here, since every sum is formed on demand.
template <class T, class Epilogue>
void update_segments(Call& call, const Gather& gather, const Epilogue& epilogue) {
  reduce_segments<T, Reduction::kSum>(call, gather, epilogue);
}

template <class T, Reduction kReduction, class Epilogue>
void reduce_segments(Call& call, const Gather& gather, const Epilogue& epilogue, const Dots& dots) {
  reduce_segments<T, kReduction>(call, gather, epilogue);
  dot_segments<T>(call, gather, dots);
}

}  // namespace paddle_ops
