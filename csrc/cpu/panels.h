// The tile kernel for patterns so dense that neighbouring segments share many of their rows.
//
// The ordinary kernel fetches a row from L2 for every entry. This one cuts the source into panels
// that fit L1, and takes a whole block of segments through one panel before the next. A segment
// pauses at its first entry beyond the panel, so entries keep their order and need no plan.
#pragma once

#include "cpu/tile.h"

namespace paddle_ops {

inline constexpr int kPanelRegisters = 8;
template <class T>
inline constexpr int64_t kPanelColumns = kPanelRegisters * kRegisterLanes<T>;
inline constexpr uint32_t kPanelRows = (32 << 10) / (kPanelRegisters * kRegisterBytes);
inline constexpr int64_t kPanelSegments = 128;  // The most in a block.

// The entries that a segment has left.
struct Cursor {
  uint32_t next, end;
};
inline constexpr int kCursorsAhead = 4;

// Takes every segment up to its first row at or beyond `stop`.
template <class T, Step kStep, bool kScattered>
[[gnu::flatten, gnu::noinline]] bool sweep_panel(const Tile<T>& tile, Cursor* cursor, uint32_t stop,
                                                 bool is_first) {
  constexpr int N = kPanelColumns<T>, kListBytes = 128;
  const int32_t *rows = tile.rows, *positions = tile.positions;
  const T *source = tile.source.template row<T>(0), *weights = tile.weights;
  const int64_t stride = tile.source.stride;
  const Matrix& own_rows = kStep == kSum ? tile.results : tile.held;
  T* own_row = own_rows.row<T>(0);

  for (const Cursor* last = cursor + tile.segments; cursor < last; ++cursor) {
    const uint32_t later = cursor[kCursorsAhead].next;
    prefetch<kListBytes>(rows, later);
    if constexpr (kScattered) {
      prefetch<kListBytes>(positions, later);
    } else if constexpr (kStep == kSum) {
      prefetch<kListBytes>(weights, later);
    }
    prefetch<N * sizeof(T)>(own_row, 2 * own_rows.stride);
    Vec<T, N> own{};
    if (kStep == kDot || !is_first) own = load<N>(own_row);

    int64_t e = cursor->next;
    for (const int64_t end = cursor->end; e < end && uint32_t(rows[e]) < stop; ++e) {
      const int64_t place = kScattered ? uint32_t(positions[e]) : e;
      if (kScattered && place >= tile.position_limit) [[unlikely]]
        return false;
      const T* row = source + uint32_t(rows[e]) * stride;
      if constexpr (kStep == kSum) {
        own = own + load<N>(row) * weights[place];
      } else {
        const T dot = sum_lanes(load<N>(row) * own);
        tile.dots[place] = tile.adds_dots ? tile.dots[place] + dot : dot;
      }
    }
    cursor->next = e;
    if constexpr (kStep == kSum) store(own_row, own);
    own_row += own_rows.stride;
  }
  return true;
}

// Needs no lookahead or scratch, and stores dots where they belong, at `positions` if `scattered`.
template <class T, Step kStep>
bool run_panels(const Tile<T>& tile) {
  const auto sweep = tile.scattered ? sweep_panel<T, kStep, true> : sweep_panel<T, kStep, false>;
  const auto bound = [&](int64_t s) { return uint32_t(tile.bounds[s] - tile.bounds[0]); };
  Cursor cursors[kPanelSegments + kCursorsAhead] = {};
  for (int64_t s = 0; s < tile.segments; ++s) cursors[s] = {bound(s), bound(s + 1)};
  for (uint32_t start = 0; start < tile.row_limit; start += kPanelRows) {
    if (!sweep(tile, cursors, lesser(start + kPanelRows, tile.row_limit), start == 0)) return false;
  }
  // An index that is out of range lies beyond every panel.
  return std::all_of(cursors, cursors + tile.segments, [](Cursor c) { return c.next == c.end; });
}

}  // namespace paddle_ops
