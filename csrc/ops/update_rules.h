// The optimizers' formulas, as torch.optim has them. State is kept in the accumulator type.
#pragma once

#include <array>

#include "ops/row_steps.h"

namespace paddle_ops {

template <class A, int N>
KERNEL_INLINE bool is_zero(const Vec<A, N>& value) {
  using Part = typename Vec<A, N>::Part;
  return sum_lanes(map([](Part x) { return x != 0 ? Part{} + 1 : Part{}; }, value)) == 0;
}

// A rule's `step` returns the new parameter. `coasts` says whether a zero gradient can still change
// anything, and `is_at_rest` whether these columns' state rules that out.
template <class A>
struct Sgd {
  Matrix velocity;
  A lr, momentum, gradient_share;
  bool nesterov;

  bool coasts() const { return bool(velocity); }

  template <int N>
  KERNEL_INLINE bool is_at_rest(int64_t row, int64_t c) const {
    return !velocity || is_zero(load<N>(velocity.row<A>(row) + c));
  }

  template <int N>
  KERNEL_INLINE Vec<A, N> step(const Vec<A, N>& p, Vec<A, N> g, int64_t row, int64_t c) const {
    if (velocity) {
      const Vec<A, N> v = load<N>(velocity.row<A>(row) + c) * momentum + g * gradient_share;
      store(velocity.row<A>(row) + c, v);
      g = nesterov ? g + v * momentum : v;
    }
    return p - g * lr;
  }

  KERNEL_INLINE std::array<Matrix, 1> states() const { return {velocity}; }
};

// Divides the gradient by the root of its past squares. That is RMSprop, or Adagrad if they `keep`
// their whole weight and there is no other state.
template <class A>
struct RootOfSquares {
  Matrix squares;
  A lr, eps, keep = 1, share = 1;
  Matrix mean, velocity;
  A momentum = 0;
  A eps_in_root = 0, lr_in_velocity = 1;  // Paddle has its eps and lr in these places.

  bool coasts() const { return keep != 1 || velocity; }

  template <int N>
  KERNEL_INLINE bool is_at_rest(int64_t row, int64_t c) const {
    const auto rests = [&](const Matrix& state) {
      return !state || is_zero(load<N>(state.row<A>(row) + c));
    };
    return rests(squares) && rests(mean) && rests(velocity);
  }

  template <int N>
  KERNEL_INLINE Vec<A, N> step(const Vec<A, N>& p, const Vec<A, N>& g, int64_t row,
                               int64_t c) const {
    Vec<A, N> square = load<N>(squares.row<A>(row) + c) * keep + g * share * g;
    store(squares.row<A>(row) + c, square);
    if (mean) {
      Vec<A, N> m = load<N>(mean.row<A>(row) + c);
      m = m + (g - m) * share;
      store(mean.row<A>(row) + c, m);
      // Where the gradient stays the same, rounding can take the variance below zero.
      square = Larger{}(square - m * m, Vec<A, N>{});
    }
    Vec<A, N> change = g / (square_root(square + eps_in_root) + eps) * lr_in_velocity;
    if (velocity) {
      change = load<N>(velocity.row<A>(row) + c) * momentum + change;
      store(velocity.row<A>(row) + c, change);
    }
    return p - change * lr;
  }

  KERNEL_INLINE std::array<Matrix, 3> states() const { return {squares, mean, velocity}; }
};

// One accumulator per row, of the mean squared gradient. Within a row it is plain SGD.
template <class A>
struct RowwiseAdagrad {
  Matrix squares;
  A lr, eps;

  bool coasts() const { return false; }

  template <class AnyTeam>
  KERNEL_INLINE Sgd<A> for_row(const AnyTeam& team, int64_t row, A lane_squares,
                               int64_t width) const {
    // Only the leader touches the accumulator, since a shuffle does not order memory accesses.
    const A sum = team.total((team.leads() ? *squares.row<A>(row) : 0) + lane_squares / A(width));
    if (team.leads()) *squares.row<A>(row) = sum;
    return {{}, lr / (std::sqrt(sum) + eps), 0, 1, false};
  }

  KERNEL_INLINE std::array<Matrix, 1> states() const { return {squares}; }
};

template <class A>
struct Adam {
  Matrix mean, mean_square;
  A step_size, mean_share, beta2, square_share, root_correction, eps;

  bool coasts() const { return true; }

  template <int N>
  KERNEL_INLINE bool is_at_rest(int64_t row, int64_t c) const {
    return is_zero(load<N>(mean.row<A>(row) + c)) && is_zero(load<N>(mean_square.row<A>(row) + c));
  }

  template <int N>
  KERNEL_INLINE Vec<A, N> step(const Vec<A, N>& p, const Vec<A, N>& g, int64_t row,
                               int64_t c) const {
    Vec<A, N> m = load<N>(mean.row<A>(row) + c), v = load<N>(mean_square.row<A>(row) + c);
    m = m + (g - m) * mean_share;
    v = v * beta2 + g * g * square_share;
    store(mean.row<A>(row) + c, m);
    store(mean_square.row<A>(row) + c, v);
    return p - m / (square_root(v) * root_correction + eps) * step_size;
  }

  KERNEL_INLINE std::array<Matrix, 2> states() const { return {mean, mean_square}; }
};

// Rounds to one of the two nearest bfloat16 values, without bias. The noise is a hash of the key
// and the element, so it needs no generator and is the same for any thread count.
template <int N>
KERNEL_INLINE Vec<float, N> round_stochastically(const Vec<float, N>& value, uint64_t key,
                                                 int64_t row, int64_t column) {
  const auto mix = [](uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  };
  const uint32_t first = mix(mix(key) + row) + column;
  const auto round = [](auto bits, auto noise) {
    noise = (noise ^ noise >> 16) * 0x85ebca6bu;
    noise = (noise ^ noise >> 13) * 0xc2b2ae35u;
    const auto is_finite = (bits & 0x7f800000u) != 0x7f800000u;
    return is_finite ? (bits + (noise >> 16)) & 0xffff0000u : bits;
  };
  return bits_as<float>(map(round, bits_as<uint32_t>(value), lane_numbers<uint32_t, N>() + first));
}

}  // namespace paddle_ops
