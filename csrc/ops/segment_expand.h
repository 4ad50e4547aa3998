// From one row per segment to one row per entry: the transpose of pooling, and sampled addition.
#pragma once

#include "ops/pattern.h"
#include "ops/pooling.h"

namespace paddle_ops {

template <class T>
struct ExpandRows {
  using A = Acc<T>;
  // Memory takes long runs of stores faster, and only one row has to be held.
  static constexpr int kRegisters = 2 * kTileRegisters;
  Segments segments;
  Indices order, added_rows;
  Matrix out, source, added, winners;
  Pooling pooling;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_parts(team, begin, end, [&](const Segment& segment, int64_t first, int64_t last) {
      const Divisor<A> divisor(pooling, segment.length());
      const int64_t picked = pooling == Pooling::kFirst ? segment.begin : segment.end - 1;
      team.template columns<kRegisters>(out.width, [&]<int N>(Lanes<N>, int64_t c) {
        const Vec<A, N> share = divisor.divide(load<N>(source.row<T>(segment.index) + c));
        const auto write = [&](auto value_at) {
          for (int64_t e = first; e < last; ++e)
            store_result(out, out.row<T>(order[e]) + c, value_at(e));
        };
        if (added) {
          write([&](int64_t e) { return share + load<N>(added.row<T>(added_rows[e]) + c); });
        } else if (winners) {
          const auto best = load_as<IntLike<A>, N>(winners.row<int32_t>(segment.index) + c);
          write([&](int64_t e) { return where_equal(best, order[e], share); });
        } else {
          write([&](int64_t e) {
            return pooling < Pooling::kFirst || e == picked ? share : Vec<A, N>{};
          });
        }
      });
    });
  }
};

// With `added`, entry e also gets its column's row of that.
inline Tensor segment_expand(const Tensor& x, const OptionalTensor& added,
                             const OptionalTensor& winners, int64_t code, int64_t entries,
                             const PatternArguments& given) {
  Call call(x);
  require(entries >= 0, "the number of entries is ", entries, ", expected at least 0");
  const Pattern pattern(call, given, entries, Slack::kRefused);
  const Matrix rows = call.input("x", x, {pattern.rows()});
  const Matrix best = call.input("winners", winners, {rows.rows, rows.width, ScalarType::Int});
  const Matrix others = call.input("added", added, {pattern.columns(), rows.width});
  require(!added || given.indices, "added needs a pattern with indices");
  const Lists lists = pattern.by_rows();
  const Pooling pooling = checked_pooling(code);
  const Result out = call.result(with_rows(x, entries));
  call.dispatch([&]<class T>() {
    call.for_rows<T>({out.rows, out.width, 1, kStrip},
                     ExpandRows<T>{lists.segments, lists.order, lists.indices, out, rows, others,
                                   best, pooling});
  });
  return out.tensor;
}

PADDLE_OPS_ENTRIES(segment_expand) {
  entries.add<&segment_expand>(
      "segment_expand", "(Tensor x, Tensor? added, Tensor? winners, int pooling, int entries, " +
                            kPattern + ") -> Tensor");
}

}  // namespace paddle_ops
