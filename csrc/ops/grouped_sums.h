// Parameter gradients: sums over a whole batch, formed in fixed groups so that they are
// deterministic.
#pragma once

#include "backend/row_tiles.h"
#include "ops/row_steps.h"

namespace paddle_ops {

// The sum, in order, of the N elements at `address(i)` for each i in [first, last).
template <class T, int N, class Address>
KERNEL_INLINE Vec<Acc<T>, N> sum_of(int64_t first, int64_t last, Address address) {
  constexpr int kBatch = kInFlight<6>;
  Vec<Acc<T>, N> sum{};
  for (; first < last; first += kBatch) {
    Fetched<T, N> terms[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i < last) terms[i] = Fetched<T, N>::at(address(first + i));
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i < last) sum = sum + terms[i].value();
    }
  }
  return sum;
}

// Item (group, row) adds up `terms(lanes, row, column, begin, end)` over its group of the batch.
template <class To, class Terms>
struct SumGroups {
  Terms terms;
  Matrix out;  // [groups * rows, width]
  int64_t rows, batch, group_size;
  bool accumulate;

  template <int N>
  KERNEL_INLINE void operator()(Lanes<N> lanes, int64_t item, int64_t c) const {
    const int64_t first = item / rows * group_size, last = lesser(batch, first + group_size);
    store_or_add(out, out.row<To>(item) + c, terms(lanes, item % rows, c, first, last), accumulate);
  }
};

// One sum of `rows` rows for each of `groups` groups.
template <class A>
struct PartialSums {
  Matrix partials;
  int64_t rows, groups;

  PartialSums(Call& call, const Matrix& like, int64_t groups)
      : partials{call.scratch<A>(groups * like.rows, like.width), groups * like.rows, like.width,
                 like.width},
        rows(like.rows),
        groups(groups) {}

  template <int N>
  KERNEL_INLINE Vec<A, N> operator()(Lanes<N>, int64_t row, int64_t c, int64_t first,
                                     int64_t last) const {
    return sum_of<A, N>(first, last,
                        [&](int64_t i) { return partials.row<A>(i * rows + row) + c; });
  }
};

// A pass down a group's rows is served faster the more of each row it reads.
inline constexpr int kGroupRegisters = 2 * kTileRegisters;

template <class T, class Terms>
PartialSums<Acc<T>> sum_groups(Call& call, const Terms& terms, int64_t batch, int64_t group_size,
                               const Matrix& like) {
  const PartialSums<Acc<T>> sums(call, like, ceil_div(batch, group_size));
  for_tiles<Acc<T>, kGroupRegisters>(
      call, {sums.partials.rows, like.width, group_size},
      SumGroups<Acc<T>, Terms>{terms, sums.partials, like.rows, batch, group_size, false});
  return sums;
}

template <class T>
void finish_sums(Call& call, PartialSums<Acc<T>> sums, const Matrix& out, bool accumulate) {
  constexpr int64_t kFanIn = 32;
  while (sums.groups > kFanIn) sums = sum_groups<T>(call, sums, sums.groups, kFanIn, out);
  for_tiles<Acc<T>, kTileRegisters>(
      call, {out.rows, out.width, kFanIn},
      SumGroups<T, PartialSums<Acc<T>>>{sums, out, out.rows, sums.groups, kFanIn, accumulate});
}

// out[row] = the sum of `terms` over [0, batch). The first level takes `group_size` at a time.
template <class T, class Terms>
void sum_over_batch(Call& call, const Terms& terms, int64_t batch, int64_t group_size,
                    const Matrix& out, bool accumulate) {
  if (out)
    finish_sums<T>(call, sum_groups<T>(call, terms, batch, group_size, out), out, accumulate);
}

}  // namespace paddle_ops
