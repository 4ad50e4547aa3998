// What sparse products, pooling, bags and merges do with a reduced segment.
#pragma once

#include "backend/segment_loop.h"
#include "ops/pattern.h"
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

// Each back end compiles these two once, in segments.cpp and segments.cu.
void sum_segments(Call& call, const Gather& gather, const Matrix& out, Pooling pooling,
                  double fill = 0, bool accumulate = false);

// The maximum or minimum, and its `winners`.
std::tuple<Tensor, Tensor> extreme_of_segments(Call& call, Gather gather, const Sizes& sizes,
                                               bool minimum, double fill);

inline void set_winners(Call& call, Gather& gather, const OptionalTensor& winners,
                        bool by_segment) {
  const int64_t rows = by_segment ? gather.segments.count : gather.source.rows;
  gather.winners = call.input("winners", winners, {rows, gather.source.width, ScalarType::Int});
  gather.winners_by_segment = by_segment;
}

}  // namespace paddle_ops
