// Fills each row of a result with a copy of the row that a map names.
#pragma once

#include "backend/call.h"
#include "core/bytes.h"

namespace paddle_ops {

inline void fill_bytes(char* to, int64_t bytes, Fill fill) {
  if (fill.bits == 0) return void(std::memset(to, 0, bytes));
  for (; bytes >= 8; bytes -= 8, to += 8) std::memcpy(to, &fill.bits, 8);
  std::memcpy(to, &fill.bits, bytes);
}

// map(team, row, cursor) gives the bytes to copy, or null for `fill`. It sees rows in rising order,
// and may keep its place in `cursor`. `out` counts elements of `size` bytes.
template <class Map>
void move_rows(Call&, const Matrix& out, int64_t size, const Map& map, Fill fill = {}) {
  if (!out) return;
  Matrix bytes = as_bytes(out, size);
  bytes.streams &= bytes.width % 64 == 0;
  parallel_ranges(out.rows, bytes.width / 4 + 16, [&](int64_t begin, int64_t end) {
    const Map local = map;
    const Matrix result = bytes;
    Segment cursor;
    for (int64_t row = begin; row < end; ++row) {
      char* to = result.row<char>(row);
      const char* from = local(Alone{}, row, cursor);
      // Single numbers are common, and too short to pay for a call.
      if (result.width == 4) {
        std::memcpy(to, from ? static_cast<const void*>(from) : &fill.bits, 4);
      } else if (result.width == 8) {
        std::memcpy(to, from ? static_cast<const void*>(from) : &fill.bits, 8);
      } else if (from) {
        Team<char>{}.copy(result, to, from, result.width);
      } else {
        fill_bytes(to, result.width, fill);
      }
    }
  });
}

}  // namespace paddle_ops
