// The tile kernels for a single column, whose lanes go across the entries.
#pragma once

#include "cpu/entry_lanes.h"
#include "cpu/tile.h"

namespace paddle_ops {

// Reads a register's worth of a block's entries at a time. At the end of a segment that includes
// entries of later ones, which the caller must drop.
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

  KERNEL_INLINE bool is_valid(int64_t e) const { return all_below<N>(rows + e, row_limit); }
  KERNEL_INLINE Vec<Acc<T>, N> operator[](int64_t e) const {
    return IndexPairs<N>(rows + e).gather(source, kAdjacent ? 1 : stride);
  }
};

// The same, with each entry times its weight.
template <class T, bool kAdjacent, bool kScattered>
struct ProductReader {
  using A = Acc<T>;
  static constexpr int N = ColumnReader<T, kAdjacent>::N;
  ColumnReader<T, kAdjacent> column;
  const A* weights;
  const int32_t* positions;
  uint32_t position_limit;

  KERNEL_INLINE explicit ProductReader(const Tile<T>& tile)
      : column(tile),
        weights(tile.weights),
        positions(tile.positions),
        position_limit(tile.position_limit) {}

  KERNEL_INLINE bool is_valid(int64_t e) const {
    return column.is_valid(e) && (!kScattered || all_below<N>(positions + e, position_limit));
  }
  KERNEL_INLINE Vec<A, N> operator[](int64_t e) const {
    return column[e] *
           (kScattered ? IndexPairs<N>(positions + e).gather(weights, 1) : load<N>(weights + e));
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

template <class T, class Reader>
[[gnu::flatten, gnu::noinline]] bool sum_column(const Tile<T>& tile) {
  using A = Acc<T>;
  constexpr int N = Reader::N;
  const Reader products(tile);
  const int64_t *bounds = tile.bounds, base = bounds[0], segments = tile.segments;
  const ColumnWriter<T> put(tile);
  for (int64_t s = 0, e = 0; s < segments; ++s) {
    const int64_t end = bounds[s + 1] - base;
    Vec<A, N> sum{};
    for (; end - e > N; e += N) {
      if (!products.is_valid(e)) [[unlikely]]
        return false;
      sum = sum + products[e];
    }
    if (e < end) {
      if (!products.is_valid(e)) [[unlikely]]
        return false;
      sum = sum + keep_first(products[e], end - e, A(0));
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
    if (!products.is_valid(e)) [[unlikely]]
      return false;
    store(gathered + e, products[e]);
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
    if (!column.is_valid(e)) [[unlikely]]
      return false;
    const auto products = column[e] * load<N>(factors + e);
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
    if constexpr (std::is_same_v<T, Acc<T>>) {
      if (tile.scattered) return sum.template operator()<ProductReader<T, adjacent, true>>();
    }
    return sum.template operator()<ProductReader<T, adjacent, false>>();
  });
}

}  // namespace paddle_ops
