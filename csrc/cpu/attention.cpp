// Attention on the CPU. A thread takes one node and one group of heads at a time, and keeps their
// scores on its stack. A node of several chunks has its scores computed twice instead.
#include "ops/attention.h"

#include "cpu/head_groups.h"
#include "cpu/whole_segments.h"

namespace paddle_ops {
namespace {

template <class A>
int64_t padded(int64_t width) {
  return ceil_div(width, kHeadLanes<A>) * kHeadLanes<A>;
}

// The heads [first, first + count).
struct Group {
  int64_t first, count;
};

// A result of any dtype. Its rows are formed in place if they can be, and else in padded scratch.
template <class A>
class Output {
 public:
  Output() = default;

  template <class T>
  Output(const Matrix& matrix, int64_t width, int64_t padded_width, T*)
      : matrix_(matrix),
        width_(width),
        padded_width_(padded_width),
        is_direct_(std::is_same_v<T, A> && width == padded_width),
        narrow_(&narrow<T>) {}

  explicit operator bool() const { return bool(matrix_); }

  A* open(int64_t row, Group group, A* scratch) const {
    return is_direct_ ? matrix_.row<A>(row) + group.first * width_ : scratch;
  }

  void close(int64_t row, Group group, const A* formed) const {
    if (!is_direct_) narrow_(*this, row, group, formed);
  }

  // For a result with one number per head.
  void write(int64_t row, Group group, const PerHead<A>& x) const {
    if (is_direct_ && group.count == kGroupHeads<A>) return store(open(row, group, nullptr), x);
    narrow_(*this, row, group, reinterpret_cast<const A*>(&x));
  }

 private:
  template <class T>
  static void narrow(const Output& self, int64_t row, Group group, const A* from) {
    const bool is_dense = self.width_ == self.padded_width_;
    const int64_t runs = is_dense ? 1 : group.count, width = self.width_ * group.count / runs;
    T* to = self.matrix_.row<T>(row) + group.first * self.width_;
    for (int64_t run = 0; run < runs; ++run, to += width, from += self.padded_width_)
      Team<A>{}.read(from, width, [&](int64_t c, const auto& x) { store(to + c, x); });
  }

  Matrix matrix_;
  int64_t width_ = 0, padded_width_ = 0;
  bool is_direct_ = false;
  void (*narrow_)(const Output&, int64_t, Group, const A*) = nullptr;
};

// Turns operands and results of dtype T into what the loops take.
template <class T>
struct Staging {
  using A = Acc<T>;
  Call& call;
  int64_t heads;

  Matrix vectors(const Matrix& x) const {
    return with_whole_vectors<A, T>(call, x, heads, kHeadLanes<A>);
  }

  template <class From = T>
  Matrix numbers(const Matrix& x) const {
    return with_whole_vectors<A, From>(call, x, 1, kGroupHeads<A>);
  }

  Attention operands(Attention a) const {
    const bool is_scalar = a.scoring == Scoring::kSum, shares_source = is_same(a.value, a.source);
    for (Matrix* key : {&a.target, &a.source}) *key = is_scalar ? numbers(*key) : vectors(*key);
    a.value = shares_source && !is_scalar ? a.source : vectors(a.value);
    a.weight = vectors(a.weight), a.bias = numbers(a.bias);
    if (!is_scalar) a.key_width = padded<A>(a.key_width);
    a.value_width = padded<A>(a.value_width);
    return a;
  }

  Output<A> vector_output(const Matrix& x) const {
    return {x, x.width / heads, padded<A>(x.width / heads), static_cast<T*>(nullptr)};
  }

  template <class To = T>
  Output<A> number_output(const Matrix& x) const {
    return {x, 1, 1, static_cast<To*>(nullptr)};
  }

  static bool is_same(const Matrix& a, const Matrix& b) {
    return a.data == b.data && a.stride == b.stride && a.width == b.width;
  }
};

// What the walk along the rows tells the walk along the columns about a row.
template <class A>
struct Normaliser {
  PerHead<A> largest, inverse_total, mean_slope;
};

// One thread's walk along the rows or the columns.
template <class A>
class Walker {
 public:
  using H = PerHead<A>;
  static constexpr int N = kHeadLanes<A>, kGroup = kGroupHeads<A>;

  // `scratch` has room for a group of keys and one of values.
  Walker(const Attention& a, const Lists& lists, bool by_rows, A* scratch)
      : a_(a),
        lists_(lists),
        own_keys_(by_rows ? a.target : a.source),
        other_keys_(by_rows ? a.source : a.target),
        factor_(a.factor),
        value_scratch_(scratch),
        key_scratch_(scratch + kGroup * a.value_width) {}

  template <class F>
  void for_groups(int64_t begin, int64_t end, F f) {
    for (int64_t i = begin; i < end; ++i) {
      node_ = lists_.segments[i];
      for (int64_t first = 0; first < a_.heads; first += kGroup) {
        group_ = {first, lesser<int64_t>(kGroup, a_.heads - first)};
        f();
      }
    }
  }

  void attend(const Output<A>& out, const Output<A>& largest_out) {
    // A finite start lets a row of -inf give zeros.
    H largest = splat<kGroup>(std::numeric_limits<A>::lowest()), total{};
    for_each_chunk(node_, [&](const Segment& chunk) {
      score(chunk);
      for (int64_t e = 0; e < chunk.length(); ++e) largest = Larger{}(largest, weights_[e]);
    });
    A* to = out.open(node_.index, group_, value_scratch_);
    for_each_chunk(node_, [&](const Segment& chunk) {
      if (is_long()) score(chunk);
      total = total + exponentiate(chunk, largest);
      drop(chunk, weights_);
      sum_values(to, chunk, a_.value, weights_);
    });
    const H inverse = inverse_of(total);
    for (int64_t h = 0, width = a_.value_width; h < group_.count; ++h) {
      const A scale = inverse.part[0][h];
      for (A* at = to + h * width; at < to + (h + 1) * width; at += N)
        store(at, load<N>(at) * scale);
    }
    out.close(node_.index, group_, to);
    largest_out.write(node_.index, group_, largest);
  }

  Normaliser<A> row_gradients(const Backward& b, const Output<A>& by_key) {
    const H largest = numbers(b.largest, node_.index);
    const auto recompute = [&](const Segment& chunk) {
      score(chunk);
      find_slopes(chunk, b.grad, a_.value);
      drop(chunk, slopes_);
      return exponentiate(chunk, largest);
    };
    H total{}, mean{};
    for_each_chunk(node_, [&](const Segment& chunk) {
      total = total + recompute(chunk);
      H sum{};
      for (int64_t e = 0; e < chunk.length(); ++e) sum = multiply_add(weights_[e], slopes_[e], sum);
      mean = mean + sum;
    });
    const H inverse = inverse_of(total);
    mean = in_register(mean * inverse);
    A* to = open_keys(by_key);
    for_each_chunk(node_, [&](const Segment& chunk) {
      if (is_long()) recompute(chunk);
      for (int64_t e = 0; e < chunk.length(); ++e)
        slopes_[e] = weights_[e] * inverse * (slopes_[e] - mean);
      sum_key_gradients(to, chunk);
    });
    close_keys(by_key, b.rows.weight_shares, to);
    return {largest, inverse, mean};
  }

  void column_gradients(const Backward& b, const Normaliser<A>* normalisers,
                        const Output<A>& by_key, const Output<A>& by_value,
                        const Output<A>& by_bias) {
    const int64_t groups = ceil_div(a_.heads, kGroup);
    normalisers += group_.first / kGroup;
    A *key_to = open_keys(by_key), *value_to = by_value.open(node_.index, group_, value_scratch_);
    for_each_chunk(node_, [&](const Segment& chunk) {
      const int32_t* rows = lists_.indices.data + chunk.begin;
      const int64_t count = chunk.length();
      score(chunk);
      for (int64_t e = 0; e < count; ++e)
        weights_[e] = weights_[e] - normalisers[rows[e] * groups].largest;
      find_slopes(chunk, a_.value, b.grad);
      exponentiate(chunk, {});
      const auto finish = [&](int64_t e, const H& kept) {
        const Normaliser<A>& row = normalisers[rows[e] * groups];
        const H weight = weights_[e] * row.inverse_total;
        slopes_[e] = weight * (in_register(slopes_[e] * kept) - row.mean_slope);
        weights_[e] = weight * kept;
      };
      if (a_.dropout) {
        for_dropout_factors(chunk, finish);
      } else {
        for (int64_t e = 0; e < count; ++e) finish(e, splat<kGroup>(A(1)));
      }
      for (int64_t e = 0; by_bias && e < count; ++e)
        by_bias.write(lists_.order[chunk.begin + e], group_, slopes_[e]);
      sum_values(value_to, chunk, b.grad, weights_);
      sum_key_gradients(key_to, chunk);
    });
    by_value.close(node_.index, group_, value_to);
    close_keys(by_key, b.columns.weight_shares, key_to);
  }

  Group group() const { return group_; }
  int64_t node() const { return node_.index; }

 private:
  bool is_long() const { return node_.length() > kChunk; }
  bool is_later(const Segment& chunk) const { return chunk.begin > node_.begin; }

  H numbers(const Matrix& x, int64_t row) const {
    return load<kGroup>(x.row<A>(row) + group_.first);
  }

  const A* heads_of(const Matrix& x, int64_t row, int64_t width) const {
    return x.row<A>(row) + group_.first * width;
  }

  GatheredHeads<A> gathered(const Segment& chunk, const Matrix& x, int64_t width) const {
    const int32_t* indices = lists_.indices.data + chunk.begin;
    const int32_t* later = indices + entries_ahead(lists_.segments, chunk);
    const A* first = x ? heads_of(x, 0, width) : nullptr;
    return {first, x.stride, group_.count, width, indices, later, chunk.length()};
  }

  DotTerms<A> dot_terms() const { return {heads_of(own_keys_, node_.index, a_.key_width)}; }

  LeakyTerms<A> leaky_terms() const {
    return {dot_terms().own, heads_of(a_.weight, 0, a_.key_width), factor_};
  }

  static H inverse_of(const H& total) {
    return map([](auto x) { return x == 0 ? x : 1 / x; }, total);
  }

  // Out of line, so that all passes round a score alike.
  [[gnu::noinline]] void score(const Segment& chunk) {
    const GatheredHeads<A> keys = gathered(chunk, other_keys_, a_.key_width);
    if (a_.scoring == Scoring::kWeightedSum)
      return score_heads(weights_, keys, leaky_terms(), A(1));
    if (a_.scoring == Scoring::kSum) {
      const H own = numbers(own_keys_, node_.index), slope = splat<kGroup>(factor_);
      for (int64_t e = 0; e < keys.count; ++e) {
        const H z = own + load<kGroup>(keys.row(e));
        weights_[e] = by_sign(z, z, z * slope);
      }
      return;
    }
    score_heads(weights_, keys, dot_terms(), factor_);
    for (int64_t e = 0; a_.bias && e < keys.count; ++e)
      weights_[e] = weights_[e] + numbers(a_.bias, lists_.order[chunk.begin + e]);
  }

  // Turns scores into weights, a whole register at a time, and returns their sum.
  [[gnu::noinline]] H exponentiate(const Segment& chunk, const H largest) {
    const int64_t count = chunk.length();
    weights_[count] = splat<kGroup>(-kInfinity<A>);
    Vec<A, N> shift, total{};
    if constexpr (N > kGroup) {
      shift = join(largest, largest);
    } else {
      shift = largest;
    }
    for (int64_t e = 0; e < count; e += N / kGroup) {
      Vec<A, N> x;  // One load of two recent stores would wait for both to finish.
      if constexpr (N > kGroup) {
        x = join(in_register(weights_[e]), weights_[e + 1]);
      } else {
        x = weights_[e];
      }
      x = exp_nonpositive(x - shift);
      store(reinterpret_cast<A*>(weights_ + e), x);
      total = total + x;
    }
    return fold<kGroup>(total, Plus{});
  }

  // The derivative by each entry's weight.
  [[gnu::noinline]] void find_slopes(const Segment& chunk, const Matrix& own, const Matrix& other) {
    const DotTerms<A> terms{heads_of(own, node_.index, a_.value_width)};
    score_heads(slopes_, gathered(chunk, other, a_.value_width), terms, A(1));
  }

  template <class F>
  void for_dropout_factors(const Segment& chunk, F f) const {
    using Bits = Register<uint32_t, kGroup>;
    const auto draws =
        a_.dropout.draws<Bits>(lane_numbers<uint32_t, kGroup>().part[0] + uint32_t(group_.first));
    const auto gain = splat<kGroup>(A(a_.dropout.gain)).part[0];
    const IntLike<A> threshold = a_.dropout.threshold;
    const Indices order = lists_.order;
    for (int64_t e = 0, begin = chunk.begin, count = chunk.length(); e < count; ++e) {
      const auto draw = simd::convert<IntLike<A>, kGroup>(draws(order[begin + e]));
      f(e, H{draw >= threshold ? gain : decltype(gain){}});
    }
  }

  [[gnu::noinline]] void drop(const Segment& chunk, H* x) const {
    if (a_.dropout)
      for_dropout_factors(chunk, [&](int64_t e, const H& kept) { x[e] = x[e] * kept; });
  }

  [[gnu::noinline]] void sum_values(A* to, const Segment& chunk, const Matrix& x, const H* by) {
    sum_heads(to, is_later(chunk), by, gathered(chunk, x, a_.value_width), DotTerms<A>{});
  }

  A* open_keys(const Output<A>& by_key) const {
    return a_.scoring == Scoring::kSum ? key_scratch_
                                       : by_key.open(node_.index, group_, key_scratch_);
  }

  // `slopes_` holds the derivatives by the scores. A constant factor is left to `close_keys`.
  [[gnu::noinline]] void sum_key_gradients(A* to, const Segment& chunk) {
    const GatheredHeads<A> keys = gathered(chunk, other_keys_, a_.key_width);
    const bool adds = is_later(chunk);
    if (a_.scoring == Scoring::kDot) return sum_heads(to, adds, slopes_, keys, DotTerms<A>{});
    const LeakyTerms<A> terms{dot_terms().own, nullptr, factor_};
    if (a_.scoring == Scoring::kWeightedSum) return sum_heads(to, adds, slopes_, keys, terms);
    H sum{};
    for (int64_t e = 0; e < keys.count; ++e)
      sum = terms.add_weighted(sum, slopes_[e], load<kGroup>(keys.row(e)), 0);
    store(to, adds ? load<kGroup>(to) + sum : sum);
  }

  [[gnu::noinline]] void close_keys(const Output<A>& by_key, const Matrix& shares, A* sums) const {
    if (a_.scoring == Scoring::kSum) return by_key.write(node_.index, group_, load<kGroup>(sums));
    const int64_t width = node_.length() ? group_.count * a_.key_width : 0;
    if (a_.scoring == Scoring::kDot) {
      for (int64_t c = 0; c < width; c += N) store(sums + c, load<N>(sums + c) * factor_);
    } else {
      const LeakyTerms<A> terms = leaky_terms();
      if (shares) add_weight_share(shares, terms.own, sums);
      for (int64_t c = 0; c < width; c += N)
        store(sums + c, load<N>(sums + c) * load<N>(terms.weights + c));
    }
    by_key.close(node_.index, group_, sums);
  }

  // leaky_relu(t + s) is its slope times t plus its slope times s, so each node has a share.
  void add_weight_share(const Matrix& shares, const A* own, const A* sums) const {
    const int64_t width = shares.width / a_.heads;
    A* to = shares.row<A>(node_.index / kRowsPerShare) + group_.first * width;
    if (node_.index % kRowsPerShare == 0) std::fill_n(to, group_.count * width, A(0));
    for (int64_t h = 0; node_.length() && h < group_.count; ++h) {
      Team<A>{}.columns(width, [&]<int K>(Lanes<K>, int64_t c) {
        const int64_t from = h * a_.key_width + c;
        A* at = to + h * width + c;
        store(at, multiply_add(load<K>(own + from), load<K>(sums + from), load<K>(at)));
      });
    }
  }

  const Attention a_;
  const Lists lists_;
  const Matrix own_keys_, other_keys_;
  const A factor_;
  A *const value_scratch_, *const key_scratch_;
  Segment node_;
  Group group_;
  alignas(64) H weights_[kChunk + 1];  // First the scores.
  alignas(64) H slopes_[kChunk];
};

// Calls f(walker) for every node and group of heads.
template <class A, class F>
void walk(Call& call, const Attention& a, const Lists& lists, bool by_rows, F f) {
  constexpr int64_t kSoftmaxCost = 16, kLine = 64 / sizeof(A);
  const int64_t width = a.key_width + a.value_width;
  const WholeSegments nodes(lists.segments, a.heads * (width + kSoftmaxCost), kRowsPerShare);
  const int64_t each = (kGroupHeads<A> * width / kLine + 1) * kLine;
  A* scratch = call.scratch<A>(nodes.workers(), each);
  nodes.run([&](int64_t begin, int64_t end, int64_t worker) {
    Walker<A> walker(a, lists, by_rows, scratch + worker * each);
    walker.for_groups(begin, end, [&] { f(walker); });
  });
}

template <class A>
void run_forward(Call& call, const Attention& a, const Lists& rows, const Output<A>& out,
                 const Output<A>& largest) {
  walk<A>(call, a, rows, true, [&](Walker<A>& walker) { walker.attend(out, largest); });
}

template <class A>
struct Gradients {
  Output<A> target, source, value, bias;
};

template <class A>
void run_backward(Call& call, const Attention& a, const Backward& b, const Gradients<A>& by) {
  const int64_t groups = ceil_div(a.heads, kGroupHeads<A>);
  auto* normalisers = call.scratch<Normaliser<A>>(b.grad.rows, groups);
  walk<A>(call, a, b.rows.lists, true, [&](Walker<A>& walker) {
    normalisers[walker.node() * groups + walker.group().first / kGroupHeads<A>] =
        walker.row_gradients(b, by.target);
  });
  if (!b.walks_columns) return;
  walk<A>(call, a, b.columns.lists, false, [&](Walker<A>& walker) {
    walker.column_gradients(b, normalisers, by.source, by.value, by.bias);
  });
}

}  // namespace

void attend(Call& call, Attention a, const Lists& rows, const Matrix& out, const Matrix& largest) {
  call.dispatch([&]<class T>() {
    const Staging<T> stage{call, a.heads};
    run_forward(call, stage.operands(a), rows, stage.vector_output(out),
                stage.template number_output<Acc<T>>(largest));
  });
}

void attend_backward(Call& call, Attention a, Backward b) {
  call.dispatch([&]<class T>() {
    const Staging<T> stage{call, a.heads};
    const auto by_key = [&](const Walk& walk) {
      return a.scoring == Scoring::kSum ? stage.number_output(walk.by_key)
                                        : stage.vector_output(walk.by_key);
    };
    b.grad = stage.vectors(b.grad), b.largest = stage.template numbers<Acc<T>>(b.largest);
    run_backward<Acc<T>>(call, stage.operands(a), b,
                         {by_key(b.rows), by_key(b.columns), stage.vector_output(b.by_value),
                          stage.number_output(b.by_bias)});
  });
}

}  // namespace paddle_ops
