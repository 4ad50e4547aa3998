// Chooses the tile kernels for a job, and cuts its rows into their tiles.
#pragma once

#include <array>
#include <vector>

#include "core/config.h"
#include "core/gather.h"
#include "cpu/column.h"
#include "cpu/dot_tile.h"
#include "cpu/gradients_tile.h"
#include "cpu/panels.h"
#include "cpu/reduce_tile.h"

namespace paddle_ops {

// What L2 can be trusted to hold. Processors without AVX-512 often have only 512 KB of it.
inline constexpr int64_t kCachedBytes = kRegisterBytes == 64 ? 3 << 18 : 3 << 17;
// Rows within this span need no prefetch. The smaller L2 loses some of them to passing indices.
inline constexpr int64_t kNearBytes = kRegisterBytes == 64 ? kCachedBytes : kCachedBytes / 2;
inline constexpr int64_t kSlabBytes = 6 << 20;  // This core's share of L3.

// A few of a block's rows tell how widely they are spread, and so whether L2 may hold them. Rows
// that follow a recent one, as along a matrix's diagonals, are in L1 or on their way there.
template <class T>
Prefetch choose_prefetch(const Matrix& source, const int32_t* rows, int64_t count) {
  constexpr int kSamples = 8, kRecent = 16;
  const double row_bytes = source.width * sizeof(T);
  if (count == 0 || source.width == 1) return Prefetch::kNone;
  // Wide rows have time for it, and gain even if they are adjacent.
  if (row_bytes > kNarrowBytes && source.rows * row_bytes > kFarBytes) return Prefetch::kToL2;
  int32_t least = rows[0], most = least, followers = 0;
  for (int i = 1; i <= kSamples; ++i) {
    const int64_t e = (count - 1) * i / kSamples;
    least = lesser(least, rows[e]), most = greater(most, rows[e]);
    if (e < kRecent) continue;
    int follows = 0;
    for (int back = -kRecent; back < 0; ++back)
      follows |= uint32_t(rows[e]) - uint32_t(rows[e + back]) <= 1;
    followers += follows;
  }
  const int64_t near = followers >= kSamples * 3 / 4 ? kFarBytes : kNearBytes;
  return (double(most) - least) * row_bytes > near ? Prefetch::kToL1 : Prefetch::kNone;
}

// Returns false at the first index that is out of range. Only the common cases are specialised.
template <class T, unsigned kSteps, int kLanes, int kRegisters>
bool run_tile(const Tile<T>& tile) {
  constexpr bool kIsCommon = kLanes >= 4 && !(kSteps & (kMax | kMasked));
  constexpr int64_t kLongMean = 24;  // Shorter segments mispredict more in four turns than in one.
  if constexpr (kSteps & kDot && kIsCommon && kRegisters * kLanes * sizeof(T) > kNarrowBytes) {
    if (tile.prefetch == Prefetch::kToL2)
      return dot_tile<T, kSteps, kLanes, kRegisters, Prefetch::kToL2>(tile, std::true_type{});
  }
  return with_flag<kIsCommon>(tile.prefetch != Prefetch::kNone, [&](auto prefetches) {
    if constexpr (kSteps & kDot) {
      return dot_tile<T, kSteps, kLanes, kRegisters, Prefetch::kToL1>(tile, prefetches);
    } else if constexpr (std::is_same_v<T, Acc<T>>) {
      if constexpr (kCanShareWeightLoads<T, kSteps, kLanes, kRegisters>) {
        if (!tile.scattered &&
            tile.bounds[tile.segments] - tile.bounds[0] >= kLongMean * tile.segments)
          return reduce_tile<T, kSteps, kLanes, kRegisters, true>(tile, prefetches,
                                                                  std::false_type{});
      }
      return with_flag<kIsCommon>(tile.scattered, [&](auto scattered) {
        return reduce_tile<T, kSteps, kLanes, kRegisters>(tile, prefetches, scattered);
      });
    } else {
      return reduce_tile<T, kSteps, kLanes, kRegisters>(tile, prefetches, std::false_type{});
    }
  });
}

// The next tile of a row: its kernel, and the columns that it covers.
template <class T>
struct TileShape {
  bool (*run)(const Tile<T>&);
  int64_t columns, last_column, overlap;
};

template <class T, unsigned kSteps>
inline constexpr int kWidestLanes =
    kRegisterLanes<Acc<T>> * (std::is_same_v<T, BFloat16> && !(kSteps & (kMax | kMasked)) ? 2 : 1);

// Takes the widest registers that fit in `width`, and as many as `remaining` columns need.
template <class T, unsigned kSteps, int kLanes = kWidestLanes<T, kSteps>>
TileShape<T> choose_tile(int64_t width, int64_t remaining, bool is_indexed) {
  if constexpr (kLanes == 1 && (kSteps == kSum || kSteps == kDot)) {
    if (width == 1) return {run_column<T, kSteps>, 1, 0, 0};
  }
  if constexpr (kLanes > 1) {
    if (width < kLanes)
      return choose_tile<T, kSteps, kLanes / 2 < 4 ? 1 : kLanes / 2>(width, remaining, is_indexed);
  }
  const auto shape = [&](auto run, int64_t columns) -> TileShape<T> {
    return {run, columns, columns - kLanes, -columns & (kLanes - 1)};
  };
  if constexpr (kSteps == (kSum | kDot)) {
    return shape(run_gradients<T, kLanes>, lesser(remaining, kGradientsColumns));
  } else {
    // AVX2 has to keep some of 16 on the stack, rather than fetch each row in two parts.
    constexpr bool kSpills = kRegisterBytes == 32 && std::is_same_v<T, float>;
    constexpr int kWidest = kSteps & (kMax | kMasked) ? 4 : kSpills ? 16 : 8;
    constexpr int kMost = kLanes == kWidestLanes<T, kSteps>
                              ? kWidest * kRegisterLanes<Acc<T>> / kLanes
                          : kLanes == 1 ? 3
                                        : 2;
    static constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{&run_tile<T, kSteps, kLanes, I + 1>...};
    }(std::make_integer_sequence<int, kMost>());
    int64_t registers = lesser<int64_t>(ceil_div(remaining, kLanes), kMost);
    // Sums on the stack wait for their own stores, which pays only if rows follow each other.
    if (kSteps == kSum && registers > 14 && is_indexed) registers = 8;
    return shape(kKernels[registers - 1], lesser(remaining, registers * kLanes));
  }
}

template <class T>
std::vector<TileShape<T>> choose_tiles(const Gather& gather, Reduction reduction, bool dots,
                                       bool panels) {
  if constexpr (std::is_same_v<T, Acc<T>>) {
    if (panels) {
      const TileShape<T> shape{dots ? run_panels<T, kDot> : run_panels<T, kSum>, kPanelColumns<T>,
                               0, 0};
      return std::vector(gather.source.width / shape.columns, shape);
    }
  }
  const auto cut = [&]<unsigned kSteps>() {
    std::vector<TileShape<T>> shapes;
    const int64_t width = gather.head_width();
    for (int64_t column = 0; column < width; column += shapes.back().columns) {
      shapes.push_back(choose_tile<T, kSteps>(width, width - column, bool(gather.rows)));
    }
    return shapes;
  };
  if (reduction == Reduction::kMax) return cut.template operator()<kMax>();
  if (gather.winners)
    return dots ? cut.template operator()<kDot | kMasked>()
                : cut.template operator()<kSum | kMasked>();
  if (reduction == Reduction::kNone) return cut.template operator()<kDot>();
  return dots ? cut.template operator()<kSum | kDot>() : cut.template operator()<kSum>();
}

// Whether sums and dots can use the caller's lists as they are, with no workspace between.
template <class T>
bool reads_in_place(const Gather& gather, Reduction reduction) {
  return std::is_same_v<T, Acc<T>> && gather.heads == 1 && gather.rows && !gather.winners &&
         (reduction == Reduction::kNone || (reduction == Reduction::kSum && gather.weights));
}

// Decided for the whole job, since the two kernels round differently and blocks vary with threads.
inline bool is_column_of_short_segments(const Gather& gather) {
  constexpr int64_t kShortMean = 12;
  return gather.head_width() == 1 &&
         chosen("short_column", gather.segments.entries < kShortMean * gather.segments.count);
}

// A guess from the first entries.
inline bool seems_sorted(const Gather& gather) {
  const int64_t sample = lesser<int64_t>(gather.segments.entries, 64);
  int64_t falls = 0;
  for (int64_t e = 1; e < sample; ++e) falls += gather.rows.data[e] < gather.rows.data[e - 1];
  return falls * 4 < sample;
}

// A visit to a panel reloads the segment's own row, which takes five entries or so to pay for.
// Narrower tiles, narrower registers, and sums with dots are bound by arithmetic, not by L2.
template <class T>
bool suits_panels(const Gather& gather, Reduction reduction, bool dots) {
  constexpr double kLeastDensity = 1.0 / 12;
  // Segments are not cut into chunks, which few or very long ones need for balance and accuracy.
  constexpr int64_t kFewestSegments = 64, kLongest = 8 * kChunk;
  const Matrix& source = gather.source;
  const Segments& segments = gather.segments;
  if (!reads_in_place<T>(gather, reduction) || (dots && reduction != Reduction::kNone) || !source ||
      source.width % kPanelColumns<T> || segments.longest > kLongest)
    return false;
  // Unsorted entries give the right result, but would all wait for the last panel.
  return chosen("panels", kRegisterBytes == 64 && source.rows > 2 * kPanelRows &&
                              segments.entries >= kLeastDensity * segments.count * source.rows &&
                              segments.count >= kFewestSegments && seems_sorted(gather));
}

// Rows that are read many times are worth copying first if they are so wide that only a slab of
// their columns fits in L2. Returns the slab's width, or 0 for no copy. Aligning rows is no reason
// to copy them: the threads lose more by fetching the copy from each other's caches.
template <class T>
int64_t slab_width(const Gather& gather, bool panels) {
  constexpr int64_t kFewestReads = 16;
  constexpr int64_t kUnit = 128;  // Narrower slabs seldom repay their passes over the entries.
  const Matrix& source = gather.source;
  if (!source || gather.winners || gather.heads > 1 ||
      gather.segments.entries < kFewestReads * source.rows)
    return 0;
  // The tiles of wider rows would crowd into a few of L1's sets.
  if (panels) return source.width > kPanelColumns<T> ? kPanelColumns<T> : 0;
  const int64_t column_bytes = source.rows * sizeof(T);
  const int64_t fitting = greater<int64_t>(1, kCachedBytes / column_bytes / kUnit) * kUnit;
  return source.width >= fitting + kUnit && fitting * column_bytes <= kSlabBytes ? fitting : 0;
}

}  // namespace paddle_ops
