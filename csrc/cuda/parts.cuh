// How the segment loop shares a long segment among teams, with no plan and so no host sync.
#pragma once

#include "core/segments.h"

namespace paddle_ops {

// Slot s belongs to the segment that holds entry s * kChunk. A segment of more than kChunk entries
// is cut into equal parts, one for each of its first slots. The cuts follow from its length alone.
struct Parts {
  uint32_t first_slot, count;

  KERNEL_INLINE explicit Parts(const Segment& segment)
      : first_slot(uint32_t(segment.begin) / kChunk + 1),
        count((greater<uint32_t>(segment.length(), 1) - 1) / kChunk) {}

  KERNEL_INLINE Segment part(const Segment& segment, uint32_t i) const {
    const uint32_t length = segment.length(), size = length / count, longer = length % count;
    const int64_t begin = segment.begin + i * size + lesser(i, longer);
    return {segment.index, begin, begin + size + (i < longer)};
  }

  // Parts are combined in groups, and then the groups. Both steps take about equally long.
  KERNEL_INLINE uint32_t group_size() const {
    constexpr uint32_t kSmallest = 32;
    return greater(kSmallest, 1u << (32 - __clz(count)) / 2);
  }
};

// What the loop's first kernel tells its second about a slot.
struct alignas(16) Slot {
  int64_t segment;       // The one that has a part here, or -1.
  uint32_t groups_done;  // Counted in a segment's first slot.
};

}  // namespace paddle_ops
