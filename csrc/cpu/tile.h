// The innermost part of the segment loop: a block of segments, a tile of columns held in registers.
#pragma once

#include <array>

#include "common/views.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace paddle_ops {

// What is done with each gathered row. Several can share one pass.
enum Step : unsigned { kSum = 1, kDot = 2, kMax = 4, kMasked = 8 };

inline constexpr int kLookahead = 32;  // No prefetch looks further ahead, in entries.
inline constexpr int kNarrowBytes = 128;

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

  // Scattered weights are found through `positions`. Fetching them in this loop hides their cache
  // misses behind those of the rows, and the same goes for the places where dots will be stored.
  const A* weights;
  bool scattered;
  const T* scattered_dots;

  // The last register ends where the row does, even if it then overlaps the one before.
  // That serves every width without masked loads, which only AVX-512 has for all dtypes.
  int64_t last_column, overlap;

  Matrix results;  // For kSum and kMax. Of A, or of T if `rounds`.
  bool rounds;
  Matrix best;  // Of int32 entry numbers, for kMax.

  Matrix held;  // For kDot, as are the next two.
  A* dots;
  bool adds_dots;

  A* scratch;  // 16 bytes for each of kChunk entries.

  Matrix winners;  // For kMasked.
  bool winners_by_segment;

  // For a single column.
  bool has_short_segments;
  int windows;
};

// Finishing the dot products of a whole block at once keeps the shuffles full width.
template <class A, int kLanes>
[[gnu::noinline]] void finish_dots(A* __restrict dots, const A* __restrict lanes, int64_t entries,
                                   bool adds) {
  for (int64_t e = 0; e < entries; ++e) {
    const A* x = lanes + e * kLanes;
    const A dot = kLanes == 4 ? (x[0] + x[1]) + (x[2] + x[3]) : kLanes == 2 ? x[0] + x[1] : x[0];
    dots[e] = adds ? dots[e] + dot : dot;
  }
}

// Folds `kCount` vectors to 1 / kCount of their width each, side by side in one register.
// That takes half the shuffles of folding them one by one, and adds in the same order.
template <int kCount, class A, int N>
KERNEL_INLINE Vec<A, N> fold_together(const Vec<A, N>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr int kKept = N / kCount;
    const auto a = fold_together<kCount / 2>(vectors).part[0];
    const auto b = fold_together<kCount / 2>(vectors + kCount / 2).part[0];
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Vec<A, N>{__builtin_shufflevector(a, b, (I + I / kKept * kKept)...) +
                       __builtin_shufflevector(a, b, (I + I / kKept * kKept + kKept)...)};
    }(std::make_integer_sequence<int, N>());
  }
}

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

// The two flags are bools, or constants that keep their tests out of the loop.
template <class T, unsigned kSteps, int kLanes, int kRegisters>
[[gnu::flatten, gnu::noinline]] bool sweep_tile(const Tile<T>& given, auto prefetches,
                                                auto scattered) {
  using A = Acc<T>;
  using Int = IntLike<A>;
  using V = Vec<A, kLanes>;
  constexpr int kLast = kRegisters - 1, kUnfolded = lesser<int>(kLanes, 16 / sizeof(A));
  constexpr int kPartLanes = V::kPartLanes, kAllRegisters = kRegisters * V::kParts;
  constexpr int kTileBytes = kRegisters * kLanes * sizeof(T);
  // A narrow tile has no time for the choice between two kinds of prefetch. Scattered weights
  // mark a backward pass, whose rows tend to be far away, so those always go to L2.
  constexpr bool kIsNarrow = kTileBytes <= kNarrowBytes;
  constexpr int kNearAhead = kIsNarrow ? 16 : 12, kFarAhead = 24;
  // A few registers would wait on their own additions, so entries take turns between two sums.
  constexpr int kSums = kSteps == kSum && kAllRegisters <= 4 ? 2 : 1;
  // Narrow dot products are folded a group at a time.
  constexpr bool kFoldsTogether =
      kSteps & kDot && !(kSteps & kMasked) && kAllRegisters * kRegisterBytes <= kNarrowBytes;
  constexpr int kGroup = kFoldsTogether ? kPartLanes / kUnfolded : 1;
  static_assert(kFarAhead <= kLookahead);

  // A copy cannot alias the stores, so it stays in registers. There are too few of those for
  // everything, so most of what a segment needs once is read from `given`.
  const Tile<T> tile = given;
  const auto column = [&](int r) { return r == kLast ? tile.last_column : r * kLanes; };
  const auto is_new =
      map([&](auto lane) { return lane >= Int(tile.overlap) ? lane * 0 + 1 : lane * 0; },
          lane_columns<Int, kLanes>());
  const auto weight_of = [&](int64_t e) {
    if (!scattered) return tile.weights[e];
    if (prefetches) prefetch<1>(tile.weights, tile.positions[e + kLookahead]);
    if constexpr (kSteps & kDot) prefetch<1>(tile.scattered_dots, tile.positions[e]);
    return tile.weights[uint32_t(tile.positions[e])];
  };
  const int64_t base = tile.bounds[0];
  const bool rounds = !std::is_same_v<T, A> && tile.rounds;
  int64_t e = 0, result_start = 0;

  for (const int64_t *bound = tile.bounds, *last = bound + tile.segments; bound < last; ++bound) {
    const int64_t s = bound - given.bounds, end = bound[1] - base;
    V sums[kSums][kRegisters] = {}, held[kRegisters];
    Best<A, kLanes> best[kRegisters];
    UNROLL for (int r = 0; r < kRegisters; ++r) {
      if constexpr (kSteps & kDot)
        held[r] = load_columns<kLanes>(given.held.template row<T>(s) + column(r));
      if constexpr (kSteps & kMax)
        best[r] = {splat<kLanes>(-kInfinity<A>), splat<kLanes>(Int(base + e))};
    }

    // Takes in entry e, and returns its dot product, lane by lane.
    const auto visit = [&](V* sum) {
      const T* row = tile.source.template row<T>(uint32_t(tile.rows[e]));
      if (prefetches && (scattered || (!kIsNarrow && tile.prefetch == Prefetch::kToL2))) {
        prefetch<kTileBytes, Prefetch::kToL2>(tile.source.template row<T>(0),
                                              tile.rows[e + kFarAhead] * tile.source.stride);
      } else if (prefetches) {
        prefetch<kTileBytes>(tile.source.template row<T>(0),
                             tile.rows[e + kNearAhead] * tile.source.stride);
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
      const V weight = splat<kLanes>(kSteps & (kSum | kMax) ? weight_of(e) : A(0));
      V dot{};
      UNROLL for (int r = 0; r < kRegisters; ++r) {
        const V x = load_columns<kLanes>(row + column(r));
        if constexpr (kSteps & kSum) sum[r] = sum[r] + counted(x * weight, r);
        if constexpr (kSteps & kMax) best[r].challenge({x * weight, splat<kLanes>(Int(base + e))});
        if constexpr (kSteps & kDot) {
          const V product = counted(x * held[r], r);
          const V more = r == 0 ? product : dot + product;
          const auto pick = [](auto a, auto b, auto lane) { return lane != 0 ? a : b; };
          dot = r < kLast || kLanes == 1 ? more : map(pick, more, dot, is_new);
        }
      }
      ++e;
      return fold<kPartLanes>(dot, Plus{});
    };

    while (kGroup > 1 && e + kGroup <= end) {
      Vec<A, kPartLanes> dots[kGroup];
      UNROLL for (int i = 0; i < kGroup; ++i) {
        if (!tile.is_valid(e, scattered)) [[unlikely]]
          return false;
        dots[i] = visit(sums[0]);
      }
      if constexpr (kSteps & kDot)
        store(tile.scratch + (e - kGroup) * kUnfolded, fold_together<kGroup>(dots));
    }
    // Any turn may be the last: a loop for the remainder would add a mispredicted branch.
    while (e < end) {
      UNROLL for (int turn = 0; turn < kSums; ++turn) {
        if (!tile.is_valid(e, scattered)) [[unlikely]]
          return false;
        const auto dot = visit(sums[turn]);
        if constexpr (kSteps & kDot)
          store(tile.scratch + (e - 1) * kUnfolded, fold<kUnfolded>(dot, Plus{}));
        if (e == end) break;
      }
    }

    UNROLL for (int r = 0; r < kRegisters; ++r) {
      [[maybe_unused]] const int64_t at = result_start + column(r);
      if constexpr (kSteps & kSum) {
        if constexpr (kSums == 2) sums[0][r] = sums[0][r] + sums[1][r];
        if (rounds) {
          store_columns(tile.results, tile.results.template row<T>(0) + at, sums[0][r]);
        } else {
          store_columns(tile.results, tile.results.template row<A>(0) + at, sums[0][r]);
        }
      }
      if constexpr (kSteps & kMax) {
        store(tile.results.template row<A>(0) + at, best[r].value);
        store(given.best.template row<int32_t>(s) + column(r), best[r].entry);
      }
    }
    result_start += given.results.stride;
  }
  if constexpr (kSteps & kDot)
    finish_dots<A, kUnfolded>(given.dots, tile.scratch, e, given.adds_dots);
  return true;
}

// Returns false at the first index that is out of range. Only the common cases are specialised.
template <class T, unsigned kSteps, int kLanes, int kRegisters>
bool run_tile(const Tile<T>& tile) {
  constexpr bool kIsCommon = kLanes >= 4 && !(kSteps & (kMax | kMasked));
  constexpr bool kMayScatter = std::is_same_v<T, Acc<T>> && kSteps & (kSum | kMax);
  return with_flag<kIsCommon>(tile.prefetch != Prefetch::kNone, [&](auto prefetches) {
    const auto sweep = [&](auto scattered) {
      return sweep_tile<T, kSteps, kLanes, kRegisters>(tile, prefetches, scattered);
    };
    if constexpr (kMayScatter) {
      return with_flag<kIsCommon>(tile.scattered, sweep);
    } else {
      return sweep(std::false_type{});
    }
  });
}

}  // namespace paddle_ops
