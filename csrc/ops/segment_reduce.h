// The segment loop as operators: sparse products, sampled products, pooling, bags and merges.
#pragma once

#include "ops/make_gather.h"
#include "ops/pooling.h"

namespace paddle_ops {

template <class T>
struct StoreSums {
  Matrix out;
  Pooling pooling;
  Acc<T> fill;
  bool accumulate;
  const T* bias = nullptr;  // One number per segment, added before the result is rounded.

  // Where the sums can go without passing through this epilogue, if anywhere.
  Matrix plain_target() const {
    const bool plain =
        pooling == Pooling::kSum && fill == 0 && !std::signbit(fill) && !accumulate && !bias;
    return plain ? out : Matrix{};
  }

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& row) const {
    const Divisor<Acc<T>> divisor(pooling, segment.length());
    const Acc<T> added = bias ? Acc<T>(bias[segment.index]) : Acc<T>(-0.0);
    T* to = out.row<T>(segment.index);
    row.for_each([&]<class V>(int64_t c, const V& sum) {
      const V value = segment.length() ? divisor.divide(sum) : splat<V::kLanes>(fill);
      store_or_add(out, to + c, value + added, accumulate);
    });
  }
};

// Also records which entry won, by its position in the caller's order, or -1 if there is none.
template <class T>
struct StoreBest {
  using A = Acc<T>;
  Matrix out, winners;
  Indices order;
  A sign, fill;

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& row) const {
    const bool is_empty = segment.length() == 0;
    row.for_each([&]<int N>(int64_t c, const Best<A, N>& best) {
      store(out.row<T>(segment.index) + c, is_empty ? splat<N>(fill) : best.value * sign);
      alignas(16) int32_t entries[N];
      store(entries, is_empty ? splat<N>(IntLike<A>(-1)) : best.entry);
      if (order && !is_empty) {
        UNROLL for (int i = 0; i < N; ++i) entries[i] = order[entries[i]];
      }
      store(winners.row<int32_t>(segment.index) + c, load_as<IntLike<A>, N>(entries));
    });
  }
};

// The first or last row needs no reduction.
template <class T>
struct PickRows {
  Segments segments;
  Matrix out, source;
  bool last;
  Acc<T> fill;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      if (const Segment segment = segments[i]; segment.length() == 0) {
        fill_row(team, out.row<T>(i), out.width, fill);
      } else {
        team.copy(out, out.row<T>(i), source.row<T>(last ? segment.end - 1 : segment.begin),
                  out.width);
      }
    }
  }
};

// Whether to add to the caller's `out` or assign to it; absent for a fresh result.
using OutMode = std::optional<bool>;

inline void set_winners(Call& call, Gather& gather, const OptionalTensor& winners,
                        bool by_segment) {
  const int64_t rows = by_segment ? gather.segments.count : gather.source.rows;
  gather.winners = call.input("winners", winners, {rows, gather.source.width, ScalarType::Int});
  gather.winners_by_segment = by_segment;
}

inline Matrix per_segment_result(Call& call, const Tensor& out, const Gather& gather) {
  return call.result("out", out, {gather.segments.count, gather.source.width});
}

inline void segment_sum_out(const Tensor& out, const Tensor& source, const Tensor& offsets,
                            const OptionalTensor& indices, const OptionalTensor& order,
                            const OptionalTensor& weights, int64_t heads,
                            const OptionalTensor& winners, bool winners_by_segment, int64_t code,
                            double fill, OutMode mode) {
  Call call(source);
  Gather gather = make_gather(call, source, offsets, indices, order, weights, heads, !mode);
  const bool accumulate = mode.value_or(false);
  set_winners(call, gather, winners, winners_by_segment);
  const Matrix result = per_segment_result(call, out, gather);
  const Pooling pooling = checked_pooling(code);
  const bool picks = pooling >= Pooling::kFirst;
  require(pooling <= Pooling::kSqrt || (picks && !indices && !weights && !winners && !accumulate),
          "reduction ", code, " does not go with these arguments");
  call.dispatch([&]<class T>() {
    if (picks) {
      call.for_rows<T>({result.rows, result.width},
                       PickRows<T>{gather.segments, result, gather.source,
                                   pooling == Pooling::kLast, Acc<T>(fill)});
    } else {
      reduce_segments<T, Reduction::kSum>(call, gather,
                                          StoreSums<T>{result, pooling, Acc<T>(fill), accumulate});
    }
  });
}

inline void segment_max_out(const Tensor& out, const Tensor& winners, const Tensor& source,
                            const Tensor& offsets, const OptionalTensor& indices,
                            const OptionalTensor& order, const OptionalTensor& weights,
                            int64_t heads, bool minimum, double fill) {
  Call call(source);
  Gather gather = make_gather(call, source, offsets, indices, order, weights, heads, false);
  gather.negated = minimum;
  const Matrix result = per_segment_result(call, out, gather);
  const Matrix entries =
      call.result("winners", winners, {result.rows, result.width, ScalarType::Int});
  call.dispatch([&]<class T>() {
    const Acc<T> sign = minimum ? -1 : 1;
    reduce_segments<T, Reduction::kMax>(
        call, gather, StoreBest<T>{result, entries, gather.order, sign, Acc<T>(fill)});
  });
}

// With `sums`, the same pass also gives the weighted sums: both gradients of a sparse product.
inline void segment_dot_out(const Tensor& out, const OptionalTensor& sums, const Tensor& held,
                            const Tensor& source, const Tensor& offsets,
                            const OptionalTensor& indices, const OptionalTensor& order,
                            const OptionalTensor& weights, int64_t heads,
                            const OptionalTensor& winners, bool winners_by_segment, OutMode mode) {
  Call call(source);
  Gather gather = make_gather(call, source, offsets, indices, order, weights, heads, !mode);
  const bool accumulate = mode.value_or(false);
  set_winners(call, gather, winners, winners_by_segment);
  require(!sums || !winners, "sums and winners cannot be combined");
  const Dots dots{call.input("held", held, {gather.segments.count, gather.source.width}),
                  call.output_array<void>("out", out, {gather.segments.entries, heads}),
                  accumulate};
  const Matrix result = sums ? per_segment_result(call, *sums, gather) : Matrix{};
  call.dispatch([&]<class T>() {
    if (!sums) return dot_segments<T>(call, gather, dots);
    reduce_segments<T, Reduction::kSum>(call, gather, StoreSums<T>{result, Pooling::kSum, 0, false},
                                        dots);
  });
}

PADDLE_OPS_KERNELS(library) {
  library.impl("segment_sum_out", TORCH_BOX(&segment_sum_out));
  library.impl("segment_max_out", TORCH_BOX(&segment_max_out));
  library.impl("segment_dot_out", TORCH_BOX(&segment_dot_out));
}

}  // namespace paddle_ops
