// Fills each row of a result with a copy of the row that a map names.
#pragma once

#include "backend/call.h"
#include "core/bytes.h"
#include "core/config.h"

namespace paddle_ops {

struct WholePacks {
  using Word = uint4;
  static constexpr int size = 16;

  static KERNEL_INLINE Word of(Fill fill) {
    const uint32_t low = fill.bits, high = fill.bits >> 32;
    return {low, high, low, high};
  }
  KERNEL_INLINE Word read(const char* from) const { return *reinterpret_cast<const Word*>(from); }
  KERNEL_INLINE void write(char* to, Word word) const { *reinterpret_cast<Word*>(to) = word; }
};

// One kernel serves all element sizes, since every thread takes the same branch.
struct SingleElements {
  using Word = uint64_t;
  int size;

  static KERNEL_INLINE Word of(Fill fill) { return fill.bits; }
  KERNEL_INLINE Word read(const char* from) const {
    if (size == 4) return *reinterpret_cast<const uint32_t*>(from);
    if (size == 8) return *reinterpret_cast<const uint64_t*>(from);
    return size == 2 ? *reinterpret_cast<const uint16_t*>(from) : Word(*from);
  }
  KERNEL_INLINE void write(char* to, Word word) const {
    if (size == 4) *reinterpret_cast<uint32_t*>(to) = word;
    if (size == 8) *reinterpret_cast<uint64_t*>(to) = word;
    if (size == 2) *reinterpret_cast<uint16_t*>(to) = word;
    if (size == 1) *to = char(word);
  }
};

// A team finds the sources of several rows first, so that all of their loads are in flight at once.
template <class Access, class Map>
__global__ void __launch_bounds__(kBlock)
    move_rows_kernel(const Map map, Matrix out, Access access, Fill fill, TeamShape team,
                     int64_t strip) {
  constexpr int kBatch = 4;
  assert_offsets_of(map);
  if constexpr (requires { map.sources; }) assert_offsets_of(map.sources);
  const int64_t begin = team.index() * strip, end = lesser(out.rows, begin + strip);
  Segment cursor;
  for (int64_t row = begin; row < end; row += kBatch) {
    const char* from[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      from[i] = row + i < end ? map(team, row + i, cursor) : nullptr;
    }
    for (int64_t c = team.lane() * access.size; c < out.width; c += team.lanes() * access.size) {
      typename Access::Word words[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        words[i] = from[i] ? access.read(from[i] + c) : Access::of(fill);
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (row + i < end) access.write(out.row<char>(row + i) + c, words[i]);
      }
    }
  }
}

// map(team, row, cursor) gives the bytes to copy, or null for `fill`. It sees rows in rising order,
// and may keep its place in `cursor`. `out` counts elements of `size` bytes.
template <class Map>
void move_rows(Call& call, const Matrix& out, int64_t size, const Map& map, Fill fill = {}) {
  if (!out) return;
  const Matrix bytes = as_bytes(out, size);
  const auto run = [&]<class Access>(Access access) {
    const TeamShape team = TeamShape::covering(bytes.width / access.size);
    // Small teams take short strips, so that a warp's accesses stay adjacent.
    const int64_t strip =
        greater<int64_t>(1, chosen("move_strip", lesser(16, greater(4, team.lanes()))));
    call.launch(move_rows_kernel<Access, Map>, ceil_div(out.rows, strip) * team.lanes(), map, bytes,
                access, fill, team, strip);
  };
  if (call.packs(16 / size)) return run(WholePacks{});
  run(SingleElements{int(size)});
}

}  // namespace paddle_ops
