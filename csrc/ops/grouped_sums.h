// Parameter gradients: sums over a whole batch, formed in fixed groups so that they are
// deterministic.
#pragma once

#include "ops/row_steps.h"

namespace paddle_ops {

// Item (group, row) adds up `terms(row, column, begin, end)` over its group of the batch.
template <class To, class Terms>
struct SumGroups {
  // A pass down a group's rows is served faster the more of each row it reads.
  static constexpr int kRegisters = 2 * kTileRegisters;
  Terms terms;
  Matrix out;  // [groups * rows, width]
  int64_t rows, batch, group_size;
  bool accumulate;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item % rows, first = item / rows * group_size;
      const int64_t last = lesser(batch, first + group_size);
      team.template columns<kRegisters>(out.width, [&](auto lanes, int64_t c) {
        store_or_add(out, out.row<To>(item) + c, terms(lanes, row, c, first, last), accumulate);
      });
    }
  }
};

template <class A>
struct PartialSums {
  Matrix partials;
  int64_t rows;

  template <int N>
  KERNEL_INLINE Vec<A, N> operator()(Lanes<N>, int64_t row, int64_t c, int64_t first,
                                     int64_t last) const {
    Vec<A, N> sum{};
    for (int64_t group = first; group < last; ++group) {
      sum = sum + load<N>(partials.row<A>(group * rows + row) + c);
    }
    return sum;
  }
};

// out[row] = the sum of `terms` over [0, batch). The first level takes `group_size` at a time.
template <class T, class Terms>
void sum_over_batch(Call& call, const Terms& terms, int64_t batch, int64_t group_size,
                    const Matrix& out, bool accumulate) {
  using A = Acc<T>;
  constexpr int64_t kFanIn = 32;
  const auto level = [&]<class Level>(const Level& level_terms, int64_t count, int64_t size) {
    const int64_t items = ceil_div(count, size) * out.rows;
    const Matrix partials{call.scratch<A>(items, out.width), items, out.width, out.width};
    call.for_rows<T>({items, out.width, size},
                     SumGroups<A, Level>{level_terms, partials, out.rows, count, size, false});
    return PartialSums<A>{partials, out.rows};
  };
  if (!out) return;
  PartialSums<A> sums = level(terms, batch, group_size);
  int64_t groups = ceil_div(batch, group_size);
  for (; groups > kFanIn; groups = ceil_div(groups, kFanIn)) sums = level(sums, groups, kFanIn);
  call.for_rows<T>({out.rows, out.width, kFanIn},
                   SumGroups<T, PartialSums<A>>{sums, out, out.rows, groups, kFanIn, accumulate});
}

}  // namespace paddle_ops
