// From one row per segment to one row per entry: the transpose of pooling, and sampled addition.
#pragma once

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

// With `added`, entry e also gets added[indices[e]].
inline void segment_expand_out(const Tensor& out, const Tensor& source, const Tensor& offsets,
                               const OptionalTensor& order, const OptionalTensor& winners,
                               int64_t code, const OptionalTensor& added,
                               const OptionalTensor& indices) {
  Call call(source);
  const Matrix result = call.result("out", out);
  const Segments segments = call.segments("offsets", offsets, result.rows);
  const Matrix rows = call.input("x", source, {segments.count, result.width});
  const Matrix best = call.input("winners", winners, {rows.rows, rows.width, ScalarType::Int});
  const Matrix others = call.input("added", added, {kAny, result.width});
  require(added.has_value() == indices.has_value(), "added and indices go together");
  const Indices columns =
      indices ? call.indices("indices", *indices, result.rows, others.rows) : Indices{};
  const Indices positions = call.order(order, result.rows);
  const Pooling pooling = checked_pooling(code);
  call.dispatch([&]<class T>() {
    call.for_rows<T>(
        {result.rows, result.width, 1, kStrip},
        ExpandRows<T>{segments, positions, columns, result, rows, others, best, pooling});
  });
}

PADDLE_OPS_KERNELS(library) { library.impl("segment_expand_out", TORCH_BOX(&segment_expand_out)); }

}  // namespace paddle_ops
