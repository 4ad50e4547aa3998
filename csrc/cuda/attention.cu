// Attention on CUDA, as three folds. The lanes of a head add up a score by shuffles, and each then
// keeps its own copy of the softmax's running maximum and total.
#include "cuda/fold.cuh"
#include "ops/attention.h"

namespace paddle_ops {
namespace {

// What the walk along the rows tells the walk along the columns about a row and head.
template <class A>
struct alignas(16) Normaliser {
  A largest, inverse_total, mean_slope, unused;
};

template <class A>
inline constexpr A kLowest = std::numeric_limits<A>::lowest();

// Sizes within a row, which fit in 32 bits.
struct HeadWidths {
  int32_t real, padded;
};

// Explicit fused steps, so that all three folds round a score alike.
KERNEL_INLINE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
KERNEL_INLINE double fused(double a, double b, double c) { return __fma_rn(a, b, c); }

// A product that the compiler does not merge into a later sum.
template <class A>
KERNEL_INLINE A rounded_product(A a, A b) {
  return fused(a, b, A(0));
}

template <class T>
struct Operands {
  Matrix own_keys, other_keys, value, weight, bias;
  int32_t heads;
  HeadWidths keys, values;
  bool is_wide;  // Whether a head takes more than one tile of lanes.
  Acc<T> factor;
  Dropout dropout;
};

// What the folds share.
template <class T, Scoring kScoring>
struct Scorer : Operands<T> {
  using A = Acc<T>;
  static constexpr int N = kPack<T>, K = kScoring == Scoring::kSum ? 1 : N;
  using Value = Words<T, N>;
  using Key = Words<T, K>;

  struct Own {
    int32_t node;
    Key key, weight;
    Draws<uint32_t> draws;
  };

  struct Other {
    Key key;
    T bias;
  };

  template <int M>
  static KERNEL_INLINE Words<T, M> read(const Matrix& x, int32_t row, const HeadWidths& widths,
                                        int32_t head, int32_t column) {
    if (column >= widths.padded) return {};
    return Words<T, M>::read(x.row<T>(row) + (head * widths.padded + column));
  }

  KERNEL_INLINE Key read_key(const Matrix& x, int32_t row, const Lane& lane) const {
    return read<K>(x, row, this->keys, lane.head, K == 1 ? 0 : lane.column);
  }

  KERNEL_INLINE Value read_value(const Matrix& x, int32_t row, const Lane& lane) const {
    return read<N>(x, row, this->values, lane.head, lane.column);
  }

  // Results are not padded.
  template <class To, int M>
  static KERNEL_INLINE void write(const Matrix& x, int64_t row, const HeadWidths& widths,
                                  const Lane& lane, const Vec<A, M>& result) {
    if (lane.column >= widths.real) return;
    To* to = x.row<To>(row) + (lane.head * widths.real + lane.column);
    if (widths.real == widths.padded) return store(to, result);
    UNROLL for (int i = 0; i < M; ++i) {
      if (lane.column + i < widths.real) to[i] = To(result.part[i]);
    }
  }

  KERNEL_INLINE Own own(int32_t node, const Lane& lane) const {
    Own own{node, read_key(this->own_keys, node, lane), {}, {}};
    if constexpr (kScoring == Scoring::kWeightedSum) own.weight = read_key(this->weight, 0, lane);
    own.draws = this->dropout.draws(uint32_t(lane.head));
    return own;
  }

  KERNEL_INLINE Other other(const Entry& entry, const Lane& lane) const {
    Other other{read_key(this->other_keys, entry.index, lane), {}};
    if (kScoring == Scoring::kDot && this->bias)
      other.bias = this->bias.template row<T>(entry.position)[lane.head];
    return other;
  }

  static KERNEL_INLINE A across_head(A x, const Lane& lane) {
    UNROLL for (int bit = 0; bit < 5; ++bit) {
      if (bit == lane.bits) break;
      x += __shfl_xor_sync(kWholeWarp, x, 1 << bit);
    }
    return x;
  }

  static KERNEL_INLINE A add_products(A sum, const Value& a, const Value& b) {
    const auto x = a.template unpack<A>(), y = b.template unpack<A>();
    UNROLL for (int i = 0; i < N; ++i) sum = fused(x.part[i], y.part[i], sum);
    return sum;
  }

  KERNEL_INLINE A leaky(A z) const { return z > 0 ? z : rounded_product(z, this->factor); }

  KERNEL_INLINE A add_terms(A sum, const Key& own, const Key& other, const Key& weight) const {
    if constexpr (kScoring == Scoring::kDot) {
      return add_products(sum, own, other);
    } else {
      const auto z = own.template unpack<A>() + other.template unpack<A>();
      if constexpr (kScoring == Scoring::kSum) return leaky(z.part[0]);
      const auto w = weight.template unpack<A>();
      UNROLL for (int i = 0; i < K; ++i) sum = fused(w.part[i], leaky(z.part[i]), sum);
      return sum;
    }
  }

  // Every tile of a wide head needs the whole sum. Each reads the others' columns from the cache,
  // and all add in the same order.
  template <class F>
  static KERNEL_INLINE A across_tiles(const HeadWidths& widths, Lane lane, F add) {
    constexpr int kTile = kWarp * N;
    A sum = 0;
    _Pragma("unroll 1") for (lane.column %= kTile; lane.column < widths.padded;
                             lane.column += kTile) sum = add(sum, lane);
    return sum;
  }

  KERNEL_INLINE A score(const Own& own, const Other& other, const Entry& entry,
                        const Lane& lane) const {
    A sum = add_terms(0, own.key, other.key, own.weight);
    if constexpr (kScoring != Scoring::kSum) {
      if (this->is_wide && entry.is_real) {
        sum = across_tiles(this->keys, lane, [&](A sum, const Lane& at) {
          const Key weight = kScoring == Scoring::kDot ? Key{} : read_key(this->weight, 0, at);
          return add_terms(sum, read_key(this->own_keys, own.node, at),
                           read_key(this->other_keys, entry.index, at), weight);
        });
      }
      sum = across_head(sum, lane);
    }
    if constexpr (kScoring == Scoring::kDot) sum = fused(sum, this->factor, A(other.bias));
    return entry.is_real ? sum : -kInfinity<A>;
  }

  // The derivative by an entry's weight: the dot product of a gradient with a value.
  KERNEL_INLINE A slope(const Value& held, const Matrix& held_rows, const Value& loaded,
                        const Matrix& loaded_rows, int32_t node, const Entry& entry,
                        const Lane& lane) const {
    A sum = add_products(0, held, loaded);
    if (this->is_wide && entry.is_real) {
      sum = across_tiles(this->values, lane, [&](A sum, const Lane& at) {
        return add_products(sum, read_value(held_rows, node, at),
                            read_value(loaded_rows, entry.index, at));
      });
    }
    return across_head(sum, lane);
  }

  KERNEL_INLINE A kept(const Own& own, const Entry& entry) const {
    return this->dropout.template factor<A>(own.draws, entry.position);
  }

  // The derivative of a score by the node's own key, but for a constant factor.
  KERNEL_INLINE Vec<A, K> direction(const Own& own, const Other& other) const {
    const auto x = other.key.template unpack<A>();
    if constexpr (kScoring == Scoring::kDot) return x;
    const A slope = this->factor;
    return map([&](A z) { return z > 0 ? A(1) : slope; }, own.key.template unpack<A>() + x);
  }

  // leaky_relu(t + s) is its slope times t plus its slope times s, so each node has a share of
  // the weight's gradient.
  KERNEL_INLINE void write_key_gradient(const Matrix& by_key, const Matrix& shares,
                                        const Segment& node, const Lane& lane,
                                        Vec<A, K> sum) const {
    if constexpr (kScoring == Scoring::kDot) sum = sum * this->factor;
    if (kScoring == Scoring::kWeightedSum) {
      const auto in = [&](const Matrix& x, int32_t row) {
        return select(node.length() > 0, sum * read_key(x, row, lane).template unpack<A>(), {});
      };
      if (shares) write<A>(shares, node.index, this->keys, lane, in(this->own_keys, node.index));
      sum = in(this->weight, 0);
    }
    write<T>(by_key, node.index, this->keys, lane, sum);
  }

  static KERNEL_INLINE A inverse_of(A total) { return total == 0 ? total : 1 / total; }
};

template <class T, Scoring kScoring>
struct Attend : Scorer<T, kScoring> {
  using Base = Scorer<T, kScoring>;
  using A = Acc<T>;
  using Held = typename Base::Own;
  static constexpr int kBatch = 4;
  Matrix out, largest;

  struct State {
    Vec<A, Base::N> sum;
    A total, largest;
  };

  struct Loaded {
    typename Base::Other other;
    typename Base::Value value;
  };

  // A finite start lets a row of -inf give zeros.
  KERNEL_INLINE State start(const Segment&) const { return {{}, 0, kLowest<A>}; }
  KERNEL_INLINE Held hold(int64_t node, const Lane& lane) const { return this->own(node, lane); }

  KERNEL_INLINE Loaded load(const Entry& entry, const Lane& lane) const {
    return {this->other(entry, lane), this->read_value(this->value, entry.index, lane)};
  }

  // One of the two factors is 1, so one exponential serves. A score of +inf must give NaN.
  KERNEL_INLINE State merge(const State& a, const State& b) const {
    const bool grows = b.largest > a.largest;
    const A ratio = std::exp(grows ? a.largest - b.largest : b.largest - a.largest);
    const A earlier = grows ? ratio : 1, later = grows ? 1 + (b.largest - b.largest) : ratio;
    return {a.sum * earlier + b.sum * later, a.total * earlier + b.total * later,
            grows ? b.largest : a.largest};
  }

  KERNEL_INLINE void add(State& state, const Held& own, const Loaded& loaded, const Entry& entry,
                         const Lane& lane) const {
    const auto value = loaded.value.template unpack<A>() * this->kept(own, entry);
    state = merge(state, {value, 1, this->score(own, loaded.other, entry, lane)});
  }

  KERNEL_INLINE void finish(const Segment& node, const State& state, const Lane& lane) const {
    const auto mean = state.sum * Base::inverse_of(state.total);
    Base::template write<T>(out, node.index, this->values, lane, mean);
    if (lane.column == 0) largest.row<A>(node.index)[lane.head] = state.largest;
  }
};

// A target's gradient sums weight * (slope - mean slope) * direction. The mean is known only at
// the end, so the two terms are summed apart.
template <class T, Scoring kScoring>
struct RowGradients : Scorer<T, kScoring> {
  using Base = Scorer<T, kScoring>;
  using A = Acc<T>;
  static constexpr int kBatch = sizeof(T) == 4 ? 4 : 2;
  Matrix grad, largest, by_key, shares;
  Normaliser<A>* normalisers;

  struct State {
    Vec<A, Base::K> directions, sloped_directions;
    A total, slopes;
  };

  struct Held {
    typename Base::Own own;
    typename Base::Value grad;
    A largest;
  };

  struct Loaded {
    typename Base::Other other;
    typename Base::Value value;
  };

  KERNEL_INLINE State start(const Segment&) const { return {}; }

  KERNEL_INLINE Held hold(int64_t node, const Lane& lane) const {
    return {this->own(node, lane), this->read_value(grad, node, lane),
            largest.row<A>(node)[lane.head]};
  }

  KERNEL_INLINE Loaded load(const Entry& entry, const Lane& lane) const {
    return {this->other(entry, lane), this->read_value(this->value, entry.index, lane)};
  }

  KERNEL_INLINE State merge(const State& a, const State& b) const {
    return {a.directions + b.directions, a.sloped_directions + b.sloped_directions,
            a.total + b.total, a.slopes + b.slopes};
  }

  KERNEL_INLINE void add(State& state, const Held& held, const Loaded& loaded, const Entry& entry,
                         const Lane& lane) const {
    const A weight = std::exp(this->score(held.own, loaded.other, entry, lane) - held.largest);
    const A slope =
        this->slope(held.grad, grad, loaded.value, this->value, held.own.node, entry, lane);
    const A sloped = entry.is_real ? weight * (slope * this->kept(held.own, entry)) : 0;
    const auto direction = this->direction(held.own, loaded.other);
    state = merge(state, {direction * weight, direction * sloped, weight, sloped});
  }

  KERNEL_INLINE void finish(const Segment& node, const State& state, const Lane& lane) const {
    const A inverse = Base::inverse_of(state.total), mean = state.slopes * inverse;
    if (lane.column == 0) {
      normalisers[node.index * this->heads + lane.head] = {largest.row<A>(node.index)[lane.head],
                                                           inverse, mean, 0};
    }
    // Where one entry has all the weight, the two terms round alike and leave exactly 0.
    const auto centred = [&](A sloped, A plain) { return sloped - rounded_product(mean, plain); };
    const auto sum = map(centred, state.sloped_directions, state.directions) * inverse;
    this->write_key_gradient(by_key, shares, node, lane, sum);
  }
};

template <class T, Scoring kScoring>
struct ColumnGradients : Scorer<T, kScoring> {
  using Base = Scorer<T, kScoring>;
  using A = Acc<T>;
  static constexpr int kBatch = sizeof(T) == 4 ? 4 : 2;
  Matrix grad, by_key, shares, by_value, by_bias;
  const Normaliser<A>* normalisers;

  struct State {
    Vec<A, Base::K> key;
    Vec<A, Base::N> value;
  };

  struct Held {
    typename Base::Own own;
    typename Base::Value value;
  };

  struct Loaded {
    typename Base::Other other;
    typename Base::Value grad;
    Normaliser<A> row;
  };

  KERNEL_INLINE State start(const Segment&) const { return {}; }

  KERNEL_INLINE Held hold(int64_t node, const Lane& lane) const {
    return {this->own(node, lane), this->read_value(this->value, node, lane)};
  }

  KERNEL_INLINE Loaded load(const Entry& entry, const Lane& lane) const {
    return {this->other(entry, lane), this->read_value(grad, entry.index, lane),
            normalisers[int64_t(entry.index) * this->heads + lane.head]};
  }

  KERNEL_INLINE State merge(const State& a, const State& b) const {
    return {a.key + b.key, a.value + b.value};
  }

  KERNEL_INLINE void add(State& state, const Held& held, const Loaded& loaded, const Entry& entry,
                         const Lane& lane) const {
    const Normaliser<A>& row = loaded.row;
    const A score = this->score(held.own, loaded.other, entry, lane);
    const A weight = std::exp(score - row.largest) * row.inverse_total;
    const A slope =
        this->slope(held.value, this->value, loaded.grad, grad, held.own.node, entry, lane);
    const A kept = this->kept(held.own, entry);
    const A by_score = entry.is_real ? weight * (rounded_product(slope, kept) - row.mean_slope) : 0;
    if (kScoring == Scoring::kDot && by_bias && entry.is_real && lane.column == 0)
      by_bias.row<T>(entry.position)[lane.head] = T(by_score);
    state = merge(state, {this->direction(held.own, loaded.other) * by_score,
                          loaded.grad.template unpack<A>() * (weight * kept)});
  }

  KERNEL_INLINE void finish(const Segment& node, const State& state, const Lane& lane) const {
    Base::template write<T>(by_value, node.index, this->values, lane, state.value);
    this->write_key_gradient(by_key, shares, node, lane, state.key);
  }
};

template <class T>
Matrix with_packs(Call& call, const Matrix& x, int64_t heads) {
  return with_whole_vectors<T, T>(call, x, heads, kPack<T>);
}

template <class T>
struct Launch {
  Operands<T> operands;  // For a walk along the rows.
  LaneLayout layout;

  Launch(Call& call, const Attention& a) {
    const bool is_scalar = a.scoring == Scoring::kSum;
    const auto widths = [&](int64_t width, int64_t lanes) {
      require_index_size("the width of all heads", a.heads * (width + lanes));
      return HeadWidths{int32_t(width), int32_t(ceil_div(width, lanes) * lanes)};
    };
    const auto keys = [&](const Matrix& x) {
      return is_scalar ? x : with_packs<T>(call, x, a.heads);
    };
    operands = {keys(a.target),
                keys(a.source),
                with_packs<T>(call, a.value, a.heads),
                keys(a.weight),
                a.bias,
                int32_t(a.heads),
                widths(a.key_width, is_scalar ? 1 : kPack<T>),
                widths(a.value_width, kPack<T>),
                false,
                Acc<T>(a.factor),
                a.dropout};
    const int64_t packs = ceil_div(greater(a.key_width, a.value_width), kPack<T>);
    const int bits = TeamShape::covering(packs).column_bits;
    layout = {uint32_t(a.heads), uint32_t(greater<int64_t>(ceil_div(packs, kWarp), 1)), bits,
              kPack<T>};
    operands.is_wide = layout.tiles > 1;
  }
};

// Calls f<T, kScoring>().
template <class F>
void dispatch(Call& call, Scoring scoring, F f) {
  call.dispatch([&]<class T>() {
    switch (scoring) {
      case Scoring::kDot: return f.template operator()<T, Scoring::kDot>();
      case Scoring::kSum: return f.template operator()<T, Scoring::kSum>();
      case Scoring::kWeightedSum: return f.template operator()<T, Scoring::kWeightedSum>();
    }
  });
}

}  // namespace

void attend(Call& call, Attention a, const Lists& rows, const Matrix& out, const Matrix& largest) {
  dispatch(call, a.scoring, [&]<class T, Scoring kScoring>() {
    const Launch<T> launch(call, a);
    launch_fold(call, rows, launch.layout, Attend<T, kScoring>{{launch.operands}, out, largest});
  });
}

void attend_backward(Call& call, Attention a, Backward b) {
  dispatch(call, a.scoring, [&]<class T, Scoring kScoring>() {
    auto [operands, layout] = Launch<T>(call, a);
    const Matrix grad = with_packs<T>(call, b.grad, a.heads);
    auto* normalisers = call.scratch<Normaliser<Acc<T>>>(grad.rows, a.heads);
    launch_fold(call, b.rows.lists, layout,
                RowGradients<T, kScoring>{
                    {operands}, grad, b.largest, b.rows.by_key, b.rows.weight_shares, normalisers});
    if (!b.walks_columns) return;
    std::swap(operands.own_keys, operands.other_keys);
    launch_fold(call, b.columns.lists, layout,
                ColumnGradients<T, kScoring>{{operands},
                                             grad,
                                             b.columns.by_key,
                                             b.columns.weight_shares,
                                             b.by_value,
                                             b.by_bias,
                                             normalisers});
  });
}

}  // namespace paddle_ops
