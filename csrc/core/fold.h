// What a fold over the entries of each segment sees. Unlike the segment loop, which weighs the
// rows of one operand, a fold may read several operands and keep any state. It is a class with:
//
//   State start(part)                       the state before the first entry of a part of a segment
//   Held hold(segment index, lane)          what all of a segment's entries need
//   Loaded load(entry, lane)                the reads of one entry, which CUDA issues in batches
//   void add(state, held, loaded, entry, lane)
//   State merge(earlier, later)             for the parts of a long segment
//   void finish(segment, state, lane)
#pragma once

#include "core/portable.h"

namespace paddle_ops {

struct Entry {
  int32_t stored;    // Its place in the lists.
  int32_t index;     // The row or column at its other end.
  int32_t position;  // Its place in the caller's order.
  bool is_real;      // A GPU lane that has run out still adds, so that its warp can shuffle.
};

// The columns that one thread, or one tile of registers, works on.
struct Lane {
  int32_t column;  // Within the head.
  int32_t head = 0;
  int32_t bits = 0;  // 2^bits adjacent GPU lanes share the head.
};

}  // namespace paddle_ops
