// The input side of the segment loop: which row each entry contributes, and with what weight.
#pragma once

#include "core/segments.h"
#include "core/views.h"

namespace paddle_ops {

enum class Reduction { kNone, kSum, kMax };

struct Gather {
  Segments segments;
  Matrix source;
  Indices rows;                   // The source row of each entry.
  Indices order;                  // Each entry's position in `weights` and in per-entry results.
  const void* weights = nullptr;  // [entries, heads]; all ones if absent.
  int64_t heads = 1;              // The width is cut into this many equal parts.
  bool negated = false;           // Turns a maximum into a minimum.

  // If present, an entry counts only in the columns where `winners` holds its position.
  // Its rows are the segments, or, when the roles are transposed, the source's rows.
  Matrix winners;
  bool winners_by_segment = true;

  SHARED_INLINE int64_t head_width() const { return heads ? source.width / heads : 0; }
};

// Per entry and head, the dot product of its source row with its segment's row of `held`.
struct Dots {
  Matrix held;
  void* out = nullptr;  // [entries, heads], in the caller's order.
  bool accumulate = false;
};

}  // namespace paddle_ops
