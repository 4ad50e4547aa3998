// The two loops that attention is made of on the CPU: dot products with gathered rows, and their
// weighted sums. Both take a group of adjacent heads, whose numbers for one entry fill 16 bytes.
// So narrow heads share their shuffles, and a softmax never has to add across lanes.
#pragma once

#include "cpu/dot_groups.h"
#include "cpu/prefetch.h"

namespace paddle_ops {

template <class A>
inline constexpr int kGroupHeads = 16 / sizeof(A);

// Heads are padded to this many lanes. Wider registers would be half empty for heads of eight.
template <class A>
inline constexpr int kHeadLanes = lesser<int>(kRegisterLanes<A>, 32 / sizeof(A));

template <class A>
using PerHead = Vec<A, kGroupHeads<A>>;

// One group's columns in the rows that a chunk of entries names.
template <class A>
struct GatheredHeads {
  const A* first;  // In row 0.
  int64_t stride, heads, width;
  const int32_t *indices, *later_indices;
  int64_t count;

  KERNEL_INLINE const A* row(int64_t e) const { return first + indices[e] * stride; }
  KERNEL_INLINE const A* later_row(int64_t e) const { return first + later_indices[e] * stride; }
};

// `positive` where x > 0, and `otherwise` elsewhere.
template <class V>
KERNEL_INLINE V by_sign(const V& x, const V& positive, const V& otherwise) {
  return map([](auto z, auto a, auto b) { return z > 0 ? a : b; }, x, positive, otherwise);
}

template <class A>
struct DotTerms {
  const A* own;

  template <class V>
  KERNEL_INLINE V add_term(const V& sum, const V& x, int64_t c) const {
    return multiply_add(load<V::kLanes>(own + c), x, sum);
  }

  template <class V>
  KERNEL_INLINE V add_weighted(const V& sum, const V& weight, const V& x, int64_t) const {
    return multiply_add(weight, x, sum);
  }
};

// weights . leaky_relu(own + x). Its weighted sums are those of the leaky_relu's slope.
template <class A>
struct LeakyTerms {
  const A *own, *weights;
  A slope;

  template <class V>
  KERNEL_INLINE V add_term(const V& sum, const V& x, int64_t c) const {
    const V z = load<V::kLanes>(own + c) + x;
    return multiply_add(load<V::kLanes>(weights + c), by_sign(z, z, z * slope), sum);
  }

  template <class V>
  KERNEL_INLINE V add_weighted(const V& sum, const V& weight, const V& x, int64_t c) const {
    return sum + by_sign(load<V::kLanes>(own + c) + x, weight, weight * slope);
  }
};

// Heads of `kRegisters` registers, or of any width if that is 0.
template <int kHeads, int kRegisters, class A, class Terms>
[[gnu::noinline]] void score_heads(PerHead<A>* __restrict out, const GatheredHeads<A>& given,
                                   const Terms terms, A scale) {
  constexpr int N = kHeadLanes<A>, kGroup = kGroupHeads<A>;
  const GatheredHeads<A> rows = given;
  const int64_t width = kRegisters ? kRegisters * N : rows.width;
  for (int64_t e = 0; e < rows.count; ++e) {
    const A *row = rows.row(e), *later = rows.later_row(e);
    for (int64_t c = 0; c < kHeads * width; c += 64 / sizeof(A)) prefetch<64>(later, c);
    Vec<A, N> sums[kGroup] = {};
    for (int64_t c = 0; c < width; c += N) {
      UNROLL for (int h = 0; h < kHeads; ++h) {
        sums[h] = terms.add_term(sums[h], load<N>(row + h * width + c), h * width + c);
      }
    }
    out[e] = fold<kGroup>(add_neighbours<kGroup>(sums), Plus{}) * scale;
  }
}

// out[e][h] is `scale` times the sum of the terms of head h. Lanes without a head get 0.
template <class A, class Terms>
KERNEL_INLINE void score_heads(PerHead<A>* out, const GatheredHeads<A>& rows, const Terms& terms,
                               A scale) {
  constexpr int N = kHeadLanes<A>, kGroup = kGroupHeads<A>;
  if (rows.heads == kGroup) {
    if (rows.width == N) return score_heads<kGroup, 1>(out, rows, terms, scale);
    if (rows.width == 2 * N) return score_heads<kGroup, 2>(out, rows, terms, scale);
    return score_heads<kGroup, 0>(out, rows, terms, scale);
  }
  if constexpr (kGroup > 2) {
    if (rows.heads == 3) return score_heads<3, 0>(out, rows, terms, scale);
    if (rows.heads == 2) return score_heads<2, 0>(out, rows, terms, scale);
  }
  score_heads<1, 0>(out, rows, terms, scale);
}

// A tile of registers from `column` on, of which each `kShared` lie in one head.
template <int kRegisters, int kShared, class A, class Terms>
[[gnu::noinline]] void sum_tile(A* to, bool adds, const PerHead<A>* weights,
                                const GatheredHeads<A>& given, const Terms terms, int64_t column) {
  constexpr int N = kHeadLanes<A>;
  GatheredHeads<A> rows = given;
  rows.first += column;
  const A* weights_of[kRegisters / kShared];
  int64_t head = 0;
  UNROLL for (int r = 0; r < kRegisters; r += kShared) {
    while ((head + 1) * rows.width <= column + r * N) ++head;
    weights_of[r / kShared] = reinterpret_cast<const A*>(weights) + head;
  }
  Vec<A, N> sums[kRegisters] = {};
  for (int64_t e = 0; e < rows.count; ++e) {
    const A* row = in_register(rows.row(e));
    prefetch<kRegisters * N * sizeof(A)>(rows.later_row(e), 0);
    UNROLL for (int r = 0; r < kRegisters; ++r) {
      const auto weight = splat<N>(weights_of[r / kShared][e * kGroupHeads<A>]);
      sums[r] = terms.add_weighted(sums[r], weight, load<N>(row + r * N), column + r * N);
    }
  }
  UNROLL for (int r = 0; r < kRegisters; ++r) {
    A* at = to + column + r * N;
    store(at, adds ? load<N>(at) + sums[r] : sums[r]);
  }
}

// Assigns or adds to `to` the sum of the rows, with each head weighted by weights[e][h].
template <class A, class Terms>
KERNEL_INLINE void sum_heads(A* to, bool adds, const PerHead<A>* weights,
                             const GatheredHeads<A>& rows, const Terms& terms) {
  constexpr int N = kHeadLanes<A>;
  int64_t column = 0;
  const auto sweep = [&]<int kRegisters, int kShared>() LAMBDA_INLINE {
    for (; column + kRegisters * N <= rows.heads * rows.width; column += kRegisters * N)
      sum_tile<kRegisters, kShared>(to, adds, weights, rows, terms, column);
  };
  if (rows.width % (2 * N) == 0) sweep.template operator()<8, 2>();
  sweep.template operator()<4, 1>();
  sweep.template operator()<2, 1>();
  sweep.template operator()<1, 1>();
}

}  // namespace paddle_ops
