// The innermost part of the segment loop: a block of segments, a tile of columns held in registers.
#pragma once

#include "common/views.h"
#include "cpu/vector.h"

namespace paddle_ops {

// What is done with each gathered row. Several can share one pass.
enum Step : unsigned { kSum = 1, kDot = 2, kMax = 4, kMasked = 8 };

// Entries count from the block's first. All pointers already point at the tile's first column.
template <class T>
struct Tile {
  using A = Acc<T>;

  const int64_t* bounds;  // [segments + 1]
  int64_t segments;
  const int32_t* rows;  // Readable kPrefetchDistance entries past the end.
  const A* weights;
  Matrix source;
  bool prefetches;

  // The last register ends where the row does, even if it then overlaps the one before.
  // That serves every width without masked loads, which only AVX-512 has for all dtypes.
  int64_t last_column, overlap;

  Matrix results;  // Of A, for kSum and kMax.
  Matrix best;     // Of int32 entry numbers, for kMax.
  Matrix held;     // For kDot, as are the next two.
  A* dots;         // [entries], added to.
  A* unfolded;     // Scratch: 16 bytes per entry.

  Matrix winners;  // For kMasked, as are the next two.
  bool winners_by_segment;
  const int32_t* positions;
};

inline constexpr int kPrefetchDistance = 12;

// Finishing the dot products of a whole block at once keeps the shuffles full width.
template <class A, int kLanes>
[[gnu::noinline]] void add_folded(A* __restrict dots, const A* __restrict lanes, int64_t entries) {
  for (int64_t e = 0; e < entries; ++e) {
    const A* x = lanes + e * kLanes;
    if constexpr (kLanes == 4) dots[e] += (x[0] + x[1]) + (x[2] + x[3]);
    if constexpr (kLanes == 2) dots[e] += x[0] + x[1];
    if constexpr (kLanes == 1) dots[e] += x[0];
  }
}

template <class T, unsigned kSteps, int kLanes, int kRegisters, bool kPrefetch>
KERNEL_INLINE void walk_tile(const Tile<T> tile) {
  using A = Acc<T>;
  using Int = IntLike<A>;
  using V = Vec<A, kLanes>;
  constexpr int kLast = kRegisters - 1, kUnfolded = lesser<int>(kLanes, 16 / sizeof(A));
  // A narrow tile would wait on its own additions, so it keeps two sums and alternates.
  constexpr int kStreams = kRegisters <= 2 && !(kSteps & (kMax | kMasked)) ? 2 : 1;
  constexpr int kTileBytes = kRegisters * kLanes * sizeof(T);

  const auto column = [&](int r) { return r == kLast ? tile.last_column : r * kLanes; };
  const auto is_new =
      map([&](auto lane) { return lane >= Int(tile.overlap) ? lane * 0 + 1 : lane * 0; },
          lane_numbers<Int, kLanes>());
  const int64_t base = tile.bounds[0];
  int64_t e = 0;

  for (int64_t s = 0; s < tile.segments; ++s) {
    const int64_t end = tile.bounds[s + 1] - base;
    V sums[kStreams][kRegisters] = {}, held[kRegisters];
    Best<A, kLanes> best[kRegisters];
    UNROLL for (int r = 0; r < kRegisters; ++r) {
      if constexpr (kSteps & kDot) held[r] = load<kLanes>(tile.held.template row<T>(s) + column(r));
      if constexpr (kSteps & kMax)
        best[r] = {splat<kLanes>(-kInfinity<A>), splat<kLanes>(Int(base + e))};
    }

    const auto visit = [&](V(&sum)[kRegisters]) {
      const T* row = tile.source.template row<T>(tile.rows[e]);
      if constexpr (kPrefetch) {
        const auto ahead = uintptr_t(tile.source.data) +
                           tile.rows[e + kPrefetchDistance] * tile.source.stride * sizeof(T);
        UNROLL for (int byte = 0; byte < kTileBytes; byte += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
        }
      }
      const auto counted = [&](const V& term, int r) {
        if constexpr (kSteps & kMasked) {
          const int64_t owner = tile.winners_by_segment ? s : tile.rows[e];
          const int32_t* winners = tile.winners.template row<int32_t>(owner) + column(r);
          return where_equal(load_as<Int, kLanes>(winners), tile.positions[e], term);
        } else {
          return term;
        }
      };
      const V weight = splat<kLanes>(kSteps & (kSum | kMax) ? tile.weights[e] : A(0));
      V dot;
      UNROLL for (int r = kLast; r >= 0; --r) {
        const V x = load<kLanes>(row + column(r));
        if constexpr (kSteps & kSum) sum[r] = sum[r] + counted(x * weight, r);
        if constexpr (kSteps & kMax) best[r].challenge({x * weight, splat<kLanes>(Int(base + e))});
        if constexpr (kSteps & kDot) {
          const V product = counted(x * held[r], r);
          dot = r < kLast ? dot + product : kLanes == 1 ? product : where_equal(is_new, 1, product);
        }
      }
      if constexpr (kSteps & kDot)
        store(tile.unfolded + e * kUnfolded, fold<kUnfolded>(dot, Plus{}));
    };

    while (e < end) {
      visit(sums[0]);
      if (++e == end || kStreams == 1) continue;
      visit(sums[kStreams - 1]);
      ++e;
    }

    UNROLL for (int r = 0; r < kRegisters; ++r) {
      if constexpr (kSteps & kSum) {
        const V sum = kStreams == 2 ? sums[0][r] + sums[kStreams - 1][r] : sums[0][r];
        store(tile.results.template row<A>(s) + column(r), sum);
      }
      if constexpr (kSteps & kMax) {
        store(tile.results.template row<A>(s) + column(r), best[r].value);
        store(tile.best.template row<int32_t>(s) + column(r), best[r].entry);
      }
    }
  }
  if constexpr (kSteps & kDot) add_folded<A, kUnfolded>(tile.dots, tile.unfolded, e);
}

template <class T, unsigned kSteps, int kLanes, int kRegisters>
[[gnu::flatten]] void run_tile(const Tile<T>& tile) {
  if (tile.prefetches) {
    walk_tile<T, kSteps, kLanes, kRegisters, true>(tile);
  } else {
    walk_tile<T, kSteps, kLanes, kRegisters, false>(tile);
  }
}

// The next tile of a row: its kernel, and the columns that it covers.
template <class T>
struct TileShape {
  void (*run)(const Tile<T>&);
  int64_t columns, last_column, overlap;
};

// Takes the widest registers that fit in `width`, and as many as `remaining` columns need.
template <class T, unsigned kSteps, int kLanes = kRegisterLanes<Acc<T>>>
TileShape<T> choose_tile(int64_t width, int64_t remaining) {
  if constexpr (kLanes > 1) {
    if (width < kLanes)
      return choose_tile<T, kSteps, kLanes / 2 < 4 ? 1 : kLanes / 2>(width, remaining);
  }
  constexpr bool kNeedsTwoEach = kSteps == (kSum | kDot) && kRegisterBytes < 64;
  constexpr int kWidest = kNeedsTwoEach || kSteps & (kMax | kMasked) ? 4 : 8;
  constexpr int kMost = kLanes == kRegisterLanes<Acc<T>> ? kWidest : kLanes == 1 ? 3 : 2;
  static constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{&run_tile<T, kSteps, kLanes, I + 1>...};
  }(std::make_integer_sequence<int, kMost>());
  const int64_t registers = lesser<int64_t>(ceil_div(remaining, kLanes), kMost);
  const int64_t columns = lesser(remaining, registers * kLanes);
  return {kKernels[registers - 1], columns, columns - kLanes, registers * kLanes - columns};
}

}  // namespace paddle_ops
