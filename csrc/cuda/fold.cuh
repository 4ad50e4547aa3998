// Runs a fold (see core/fold.h) on CUDA. A thread takes 16 bytes of a row, so a warp works on
// several segments if rows are narrow. Long segments are cut into parts, whose states a second
// kernel merges in a fixed order.
#pragma once

#include "core/fold.h"
#include "cuda/parts.cuh"
#include "ops/pattern.h"

namespace paddle_ops {

// A row's threads: for each head, tiles of 2^bits lanes with `pack` columns each.
struct LaneLayout {
  uint32_t heads, tiles;
  int32_t bits, pack;

  SHARED_INLINE int64_t threads() const { return int64_t(heads) * tiles << bits; }
  KERNEL_INLINE int64_t item() const { return (thread_index() >> bits) / (heads * tiles); }

  KERNEL_INLINE Lane lane(int64_t item) const {
    const uint32_t within = thread_index() - item * threads(), per_head = tiles << bits;
    return {int32_t(within % per_head * pack), int32_t(within / per_head), bits};
  }
};

template <class State>
struct FoldWork {
  Lists lists;
  LaneLayout layout;
  int64_t slots;
  int32_t* owners;  // The segment that has a part in each slot, or -1.
  State* states;    // One for each thread of each slot.
};

// The indices of the next entries. They are read one batch before their rows, and checked together.
template <int kCount>
struct EntryBatch {
  int32_t index[kCount] = {}, position[kCount] = {};

  KERNEL_INLINE EntryBatch(const Lists& lists, uint32_t first, int32_t left) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < left) index[i] = lists.indices.data[first + i];
      if (i < left) position[i] = lists.order ? lists.order.data[first + i] : first + i;
    }
  }

  KERNEL_INLINE void assert_valid(const Lists& lists) const {
    uint32_t last_index = 0, last_position = 0;
    UNROLL for (int i = 0; i < kCount; ++i) {
      last_index = greater<uint32_t>(last_index, index[i]);
      last_position = greater<uint32_t>(last_position, position[i]);
    }
    DEVICE_ASSERT(last_index < lists.indices.limit && last_position < lists.segments.entries &&
                  "paddle_ops: an index is out of range");
  }
};

// The warp loops until its longest part is done, which it would wait for anyway. So a fold can
// shuffle with a constant mask.
template <class Fold>
KERNEL_INLINE typename Fold::State fold_part(const Fold& fold, const Lists& lists,
                                             const Segment& part, const Lane& lane) {
  constexpr int kBatch = Fold::kBatch;
  uint32_t first = part.begin;
  int32_t left = part.length();
  EntryBatch<kBatch> next(lists, first, left);
  typename Fold::Held held{};
  if (left > 0) held = fold.hold(part.index, lane);
  typename Fold::State state = fold.start(part);
  for (; __any_sync(kWholeWarp, left > 0); first += kBatch, left -= kBatch) {
    const EntryBatch<kBatch> batch = next;
    if (left > 0) batch.assert_valid(lists);
    const auto entry = [&](int i) {
      return Entry{int32_t(first + i), batch.index[i], batch.position[i], i < left};
    };
    typename Fold::Loaded loaded[kBatch] = {};
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (i < left) loaded[i] = fold.load(entry(i), lane);
    }
    next = EntryBatch<kBatch>(lists, first + kBatch, greater(left, 0) - kBatch);
    UNROLL for (int i = 0; i < kBatch; ++i) fold.add(state, held, loaded[i], entry(i), lane);
  }
  return state;
}

// Parts come first, since they take longest.
template <class Fold>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<double>)
    fold_kernel(const Fold fold, const FoldWork<typename Fold::State> work) {
  const Segments& segments = work.lists.segments;
  if (thread_index() < 2) assert_offset(segments, threadIdx.x * segments.count);
  const int64_t item = work.layout.item();
  const Lane lane = work.layout.lane(item);
  Segment part;
  if (item < work.slots) {
    const Segment segment = segments.holding(item * kChunk);
    const Parts parts(segment);
    const uint32_t i = item - parts.first_slot;
    if (segment.index < segments.count && i < parts.count) part = parts.part(segment, i);
    if (lane.head == 0 && lane.column == 0) work.owners[item] = part.index;
  } else if (item - work.slots < segments.count) {
    const Segment segment = segments[item - work.slots];
    if (work.slots == 0 || segment.length() <= kChunk) part = segment;
  }
  const typename Fold::State state = fold_part(fold, work.lists, part, lane);
  if (part.index < 0) return;
  if (item < work.slots) {
    work.states[thread_index()] = state;
  } else {
    fold.finish(part, state, lane);
  }
}

enum class Merge { kGroups, kAfterGroups, kAll };

// kGroups merges each group of a very long segment's parts into the group's first slot.
template <class Fold>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<double>)
    merge_kernel(const Fold fold, const FoldWork<typename Fold::State> work, Merge merge) {
  const int64_t slot = work.layout.item();
  if (slot >= work.slots || work.owners[slot] < 0) return;
  const Segment segment = work.lists.segments[work.owners[slot]];
  const Parts parts(segment);
  const uint32_t i = slot - parts.first_slot, size = parts.group_size();
  const bool has_groups = merge != Merge::kAll && parts.count > size;
  const bool is_last = merge != Merge::kGroups;
  if (is_last ? i != 0 : !has_groups || i % size != 0) return;
  const uint32_t step = is_last && has_groups ? size : 1;
  const uint32_t end = is_last ? parts.count : lesser(size, parts.count - i);
  auto* states = work.states + thread_index();
  typename Fold::State state = *states;
  _Pragma("unroll 4") for (uint32_t k = step; k < end; k += step) {
    state = fold.merge(state, states[k * work.layout.threads()]);
  }
  if (is_last) {
    fold.finish(segment, state, work.layout.lane(slot));
  } else {
    *states = state;
  }
}

template <class Fold>
void launch_fold(Call& call, const Lists& lists, const LaneLayout& layout, const Fold& fold) {
  using State = typename Fold::State;
  constexpr int64_t kLongestWithoutGroups = 33 * kChunk;
  const Segments& segments = lists.segments;
  require_index_size("the number of segments", segments.count);
  require_index_size("the width", layout.threads() * layout.pack);
  const int64_t slots = segments.slots(), threads = layout.threads();
  // One allocation, since each goes through the dispatcher.
  auto* states = reinterpret_cast<State*>(
      call.scratch<char>(slots, threads * sizeof(State) + sizeof(int32_t)));
  const FoldWork<State> work{lists, layout, slots,
                             reinterpret_cast<int32_t*>(states + slots * threads), states};
  call.launch(fold_kernel<Fold>, (slots + segments.count) * threads, fold, work);
  const bool has_groups = segments.longest > kLongestWithoutGroups;
  if (has_groups) call.launch(merge_kernel<Fold>, slots * threads, fold, work, Merge::kGroups);
  call.launch(merge_kernel<Fold>, slots * threads, fold, work,
              has_groups ? Merge::kAfterGroups : Merge::kAll);
}

// Runs Fold<T, N>{arguments} on all columns, each by itself.
template <template <class, int> class Fold, class T, class Arguments>
void fold_columns(Call& call, const Lists& lists, int64_t width, const Arguments& arguments) {
  if (width == 0) return;
  require_index_size("the width", width);
  call.with_packs<T>(width, [&]<int N>() {
    launch_fold(call, lists, {1, uint32_t(width / N), 0, N}, Fold<T, N>{arguments});
  });
}

}  // namespace paddle_ops
