// What the segment loop's innermost kernels work on: a block of segments, and a tile of columns.
#pragma once

#include "core/views.h"
#include "cpu/entry_lanes.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace paddle_ops {

// What is done with each gathered row. Several can share one pass.
enum Step : unsigned { kSum = 1, kDot = 2, kMax = 4, kMasked = 8 };

inline constexpr int kLookahead = 32;     // No kernel reads its lists further ahead, in entries.
inline constexpr int kFarAhead = 24;      // For Prefetch::kToL2.
inline constexpr int kNarrowBytes = 128;  // Sums or dots alone prefetch such tiles only to L1.
inline constexpr int64_t kFarBytes = 8 << 20;  // A larger source is partly in main memory.

template <int kTileBytes>
inline constexpr int kNearAhead = kTileBytes <= 2 * kNarrowBytes ? 16 : 12;  // For Prefetch::kToL1.

// Entries count from the block's first. All pointers already point at the tile's first column.
template <class T>
struct Tile {
  using A = Acc<T>;

  const int64_t* bounds;  // [segments + 1]
  int64_t segments;
  const int32_t *rows, *positions;  // Like `weights`, readable kLookahead entries past the end.
  Matrix source;
  Prefetch prefetch;

  // Indices are checked as they are used: a pass of its own would wait for them with nothing to do.
  uint32_t row_limit, position_limit;
  KERNEL_INLINE bool is_valid(int64_t e, bool with_position) const {
    return uint32_t(rows[e]) < row_limit &&
           (!with_position || uint32_t(positions[e]) < position_limit);
  }

  template <int N>
  KERNEL_INLINE bool are_valid(int64_t e, bool with_position) const {
    if constexpr (N == 1) {
      return is_valid(e, with_position);
    } else {
      return all_below<N>(rows + e, row_limit) &&
             (!with_position || all_below<N>(positions + e, position_limit));
    }
  }

  // Scattered weights are found through `positions`. Fetching them in the kernel hides their cache
  // misses behind those of the rows.
  const A* weights;
  bool scattered;

  // The last register ends where the row does, even if it then overlaps the one before.
  // That serves every width without masked loads, which only AVX-512 has for all dtypes.
  int64_t last_column, overlap;

  template <int kLanes, int kRegisters>
  KERNEL_INLINE int64_t column(int r) const {
    return r == kRegisters - 1 ? last_column : r * kLanes;
  }

  Matrix results;  // For kSum and kMax. Of A, or of T if `rounds`.
  bool rounds;
  Matrix best;  // Of int32 entry numbers, for kMax.

  Matrix held;  // For kDot, as are the next two.
  A* dots;
  bool adds_dots;

  A* scratch;  // 16 bytes for each of kChunk entries.

  Matrix winners;  // For kMasked.
  bool winners_by_segment;

  // Zero in the columns from `column` on that entry e of segment s did not win.
  template <int N>
  KERNEL_INLINE Vec<A, N> where_won(const Vec<A, N>& term, int64_t s, int64_t e,
                                    int64_t column) const {
    const int32_t* owners = winners.row<int32_t>(winners_by_segment ? s : rows[e]) + column;
    return where_equal(load_as<IntLike<A>, N>(owners), positions[e], term);
  }

  bool has_short_segments;  // For a single column.
};

// A register of bfloat16 widens to its even and its odd columns with one instruction each, half of
// what keeping their order takes. So vectors of two registers stay in that order until they are
// stored.
template <int N, class T>
KERNEL_INLINE Vec<Acc<T>, N> load_columns(const T* from) {
  if constexpr (Vec<Acc<T>, N>::kParts == 2) {
    using Part = typename Vec<float, N>::Part;
    const auto pairs = simd::read<Register<uint32_t, N / 2>>(from);
    return {{simd::bits_as<Part>(pairs << 16), simd::bits_as<Part>(pairs & 0xffff0000)}};
  } else {
    return load<N>(from);
  }
}

template <class T, class A, int N>
KERNEL_INLINE void store_columns(const Matrix& result, T* to, const Vec<A, N>& value) {
  if constexpr (Vec<A, N>::kParts == 1) {
    store_result(result, to, value);
  } else if constexpr (std::is_same_v<T, A>) {
    const auto [low, high] = simd::interleave<N / 2>(value.part[0], value.part[1]);
    store_result(result, to, Vec<A, N>{{low, high}});
  } else {
    const auto even = simd::round_to_high_half<N / 2>(value.part[0]);
    const auto odd = simd::round_to_high_half<N / 2>(value.part[1]);
    const Vec<uint32_t, N / 2> pairs{even >> 16 | (odd & 0xffff0000)};
    store_result(result, reinterpret_cast<uint32_t*>(to), pairs);
  }
}

// Calls f(results, row) with the place for a segment's sums, as a pointer to T or to Acc<T>.
template <class T, class F>
KERNEL_INLINE void with_result_row(const Tile<T>& tile, int64_t segment, F f) {
  const Matrix results = tile.results;
  if constexpr (!std::is_same_v<T, Acc<T>>) {
    if (tile.rounds) return f(results, in_register(results.row<T>(segment)));
  }
  f(results, in_register(results.row<Acc<T>>(segment)));
}

// The column that each lane of load_columns holds.
template <class Int, int N>
KERNEL_INLINE Vec<Int, N> lane_columns() {
  if constexpr (Vec<Int, N>::kParts == 2) {
    const auto even = lane_numbers<Int, N / 2>().part[0] * 2;
    return {{even, even + 1}};
  } else {
    return lane_numbers<Int, N>();
  }
}

// Calls f(flag), with the flag as a constant if `kSpecialised`.
template <bool kSpecialised, class F>
KERNEL_INLINE bool with_flag(bool flag, F f) {
  if constexpr (kSpecialised) {
    return flag ? f(std::true_type{}) : f(std::false_type{});
  } else {
    return f(flag);
  }
}

}  // namespace paddle_ops
