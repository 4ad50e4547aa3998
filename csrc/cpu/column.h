// The tile kernels for a single column, whose lanes go across the entries.
#pragma once

#include "cpu/entry_lanes.h"
#include "cpu/tile.h"

namespace paddle_ops {

// Reads a register's worth of a block's entries at a time. At the end of a segment that includes
// entries of later ones. The caller drops those.
// `read` returns false if an index is out of range.
template <class T, bool kAdjacent>
struct ColumnReader {
  static constexpr int N = kEntryLanes<T>;
  static_assert(N <= kLookahead);
  const T* source;
  const int32_t* rows;
  int64_t stride;
  uint32_t row_limit;

  KERNEL_INLINE explicit ColumnReader(const Tile<T>& tile)
      : source(tile.source.template row<T>(0)),
        rows(tile.rows),
        stride(tile.source.stride),
        row_limit(tile.row_limit) {}

  KERNEL_INLINE bool read(Vec<Acc<T>, N>& lanes, int64_t e) const {
    return gather_checked(lanes, source, kAdjacent ? 1 : stride, rows + e, row_limit);
  }
};

// The same, with each entry times its weight.
template <class T, class Column, bool kScattered>
struct ProductReader {
  using A = Acc<T>;
  static constexpr int N = Column::N;
  Column column;
  const A* weights;
  const int32_t* positions;
  uint32_t position_limit;

  KERNEL_INLINE explicit ProductReader(const Tile<T>& tile)
      : column(tile),
        weights(tile.weights),
        positions(tile.positions),
        position_limit(tile.position_limit) {}

  KERNEL_INLINE bool read(Vec<A, N>& lanes, int64_t e) const {
    Vec<A, N> factors;
    if constexpr (kScattered) {
      if (!gather_checked(factors, weights, 1, positions + e, position_limit)) return false;
    } else {
      factors = load<N>(weights + e);
    }
    if (!column.read(lanes, e)) return false;
    lanes = lanes * factors;
    return true;
  }
};

// Stores the totals of N segments from `s` on.
template <class T>
struct ColumnWriter {
  using A = Acc<T>;
  Matrix results;
  bool rounds;

  KERNEL_INLINE explicit ColumnWriter(const Tile<T>& tile)
      : results(tile.results), rounds(!std::is_same_v<T, A> && tile.rounds) {}

  template <int N>
  KERNEL_INLINE void operator()(int64_t s, const Vec<A, N>& totals) const {
    if constexpr (N > 1) {
      if (results.stride != 1) {
        UNROLL for (int i = 0; i < N; ++i) operator()(s + i, Vec<A, 1>{totals.part[0][i]});
        return;
      }
    }
    rounds ? store(results.row<T>(s), totals) : store(results.row<A>(s), totals);
  }
};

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

template <class T, class Reader>
[[gnu::flatten, gnu::noinline]] bool sum_column(const Tile<T>& tile) {
  using A = Acc<T>;
  constexpr int N = Reader::N;
  const Reader products(tile);
  const int64_t *bounds = tile.bounds, base = bounds[0], segments = tile.segments;
  const ColumnWriter<T> put(tile);
  for (int64_t s = 0, e = 0; s < segments; ++s) {
    const int64_t end = bounds[s + 1] - base;
    Vec<A, N> sum{}, terms;
    for (; end - e > N; e += N) {
      if (!products.read(terms, e)) return false;
      sum = sum + terms;
    }
    if (e < end) {
      if (!products.read(terms, e)) return false;
      sum = sum + keep_first(terms, end - e, A(0));
    }
    put(s, fold(sum, Plus{}));
    e = end;
  }
  return true;
}

// Short segments would waste most of each gather, and then wait for their own folds. So this first
// gathers the whole block, which must fit the scratch, and then folds N segments together.
template <class T, class Reader>
[[gnu::flatten, gnu::noinline]] bool sum_short_segments(const Tile<T>& tile) {
  using A = Acc<T>;
  constexpr int N = Reader::N;
  const Reader products(tile);
  const int64_t *bounds = tile.bounds, base = bounds[0], segments = tile.segments;
  const int64_t count = bounds[segments] - base;
  A* gathered = tile.scratch;
  for (int64_t e = 0; e < count; e += N) {
    Vec<A, N> terms;
    if (!products.read(terms, e)) return false;
    store(gathered + e, terms);
  }
  const auto sum_of = [&](int64_t s) {
    const A* terms = gathered + (bounds[s] - base);
    int64_t left = bounds[s + 1] - bounds[s];
    Vec<A, N> sum{};
    for (; left > N; left -= N, terms += N) sum = sum + load<N>(terms);
    return sum + keep_first(load<N>(terms), left, A(0));
  };
  const ColumnWriter<T> put(tile);
  int64_t s = 0;
  for (; s + N <= segments; s += N) {
    Vec<A, N> sums[N];
    UNROLL for (int i = 0; i < N; ++i) sums[i] = sum_of(s + i);
    put(s, fold_together<N>(sums));
  }
  for (; s < segments; ++s) put(s, fold(sum_of(s), Plus{}));
  return true;
}

// Spreads each segment's factor over its entries first, so that every gather is a full one.
template <class T, bool kAdjacent>
[[gnu::flatten, gnu::noinline]] bool dot_column(const Tile<T>& tile) {
  const ColumnReader<T, kAdjacent> column(tile);
  constexpr int N = decltype(column)::N;
  const int64_t *bounds = tile.bounds, base = bounds[0], segments = tile.segments;
  const int64_t count = bounds[segments] - base;
  const Matrix held = tile.held;
  Acc<T>*dots = tile.dots, *factors = tile.scratch;
  for (int64_t s = 0; s < segments; ++s)
    spread_factor<2 * N>(factors, bounds[s] - base, bounds[s + 1] - base, held.row<T>(s));
  for (int64_t e = 0; e < count; e += N) {
    Vec<Acc<T>, N> lanes;
    if (!column.read(lanes, e)) return false;
    const auto products = lanes * load<N>(factors + e);
    e + N <= count ? store(dots + e, products) : store_first(dots + e, products, count - e);
  }
  return true;
}

template <class T, unsigned kStep>
bool run_column(const Tile<T>& tile) {
  return with_flag<true>(tile.source.stride == 1, [&](auto adjacent) {
    if constexpr (kStep == kDot) return dot_column<T, adjacent>(tile);
    const auto sum = [&]<class Reader>() {
      return tile.has_short_segments ? sum_short_segments<T, Reader>(tile)
                                     : sum_column<T, Reader>(tile);
    };
    using Column = ColumnReader<T, adjacent>;
    if constexpr (std::is_same_v<T, Acc<T>>) {
      if (tile.scattered) return sum.template operator()<ProductReader<T, Column, true>>();
    }
    return sum.template operator()<ProductReader<T, Column, false>>();
  });
}

}  // namespace paddle_ops
