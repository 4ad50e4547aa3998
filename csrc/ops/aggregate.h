// Pools messages that combine a neighbour's row with an edge's, without ever storing them.
#pragma once

#include "backend/fold.h"
#include "ops/epilogues.h"

namespace paddle_ops {

// An entry's message is x[column] + edge[entry] or their product, perhaps through a ReLU.
struct Messages {
  Matrix x, edge;
  bool multiplies, rectifies;

  template <class V>
  KERNEL_INLINE V combined(const V& node, const V& along) const {
    return multiplies ? node * along : node + along;
  }
};

// Shows an epilogue of the segment loop the columns of one fold.
template <class State>
struct FoldedColumns {
  int64_t column;
  const State& state;

  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    f(column, state);
  }
};

struct Pooled {
  Messages messages;
  Matrix out, winners;
  Indices order;
  Pooling pooling;
};

template <class T, int N>
struct ReadMessages {
  using A = Acc<T>;
  using V = Vec<A, N>;
  static constexpr int kBatch = 4;
  Pooled p;

  struct Held {};
  struct Loaded {
    Words<T, N> node, along;
  };

  KERNEL_INLINE Held hold(int64_t, const Lane&) const { return {}; }

  KERNEL_INLINE void look_ahead(const Entry& entry, const Lane& lane) const {
    const auto& [x, edge, multiplies, rectifies] = p.messages;
    prefetch<N * sizeof(T)>(x.row<T>(entry.index), lane.column);
    prefetch<N * sizeof(T)>(edge.row<T>(entry.position), lane.column);
  }

  KERNEL_INLINE Loaded load(const Entry& entry, const Lane& lane) const {
    return {Words<T, N>::read(p.messages.x.row<T>(entry.index) + lane.column),
            Words<T, N>::read(p.messages.edge.row<T>(entry.position) + lane.column)};
  }

  KERNEL_INLINE V message(const Loaded& loaded) const {
    const V x =
        p.messages.combined(loaded.node.template unpack<A>(), loaded.along.template unpack<A>());
    const V floor = splat<N>(p.messages.rectifies ? A(0) : -kInfinity<A>);
    return Larger{}(x, floor);
  }
};

template <class T, int N>
struct SumMessages : ReadMessages<T, N> {
  using State = Vec<Acc<T>, N>;
  static constexpr int kRegisters = 8;

  KERNEL_INLINE State start(const Segment&) const { return {}; }
  KERNEL_INLINE State merge(const State& a, const State& b) const { return a + b; }

  template <class Held, class Loaded>
  KERNEL_INLINE void add(State& sum, const Held&, const Loaded& loaded, const Entry&,
                         const Lane&) const {
    sum = sum + this->message(loaded);  // What is not real was loaded as zeros.
  }

  KERNEL_INLINE void finish(const Segment& segment, const State& sum, const Lane& lane) const {
    const StoreSums<T> epilogue{this->p.out, this->p.pooling, 0, false};
    epilogue(segment, FoldedColumns<State>{lane.column, sum});
  }
};

template <class T, int N>
struct BestMessage : ReadMessages<T, N> {
  using A = Acc<T>;
  using State = Best<A, N>;
  static constexpr int kRegisters = 4;

  KERNEL_INLINE A sign() const { return this->p.pooling == Pooling::kMin ? -1 : 1; }

  KERNEL_INLINE State start(const Segment& part) const {
    return {splat<N>(-kInfinity<A>), splat<N>(IntLike<A>(part.begin))};
  }

  KERNEL_INLINE State merge(State a, const State& b) const {
    a.challenge(b);
    return a;
  }

  template <class Held, class Loaded>
  KERNEL_INLINE void add(State& best, const Held&, const Loaded& loaded, const Entry& entry,
                         const Lane&) const {
    if (entry.is_real)
      best.challenge({this->message(loaded) * sign(), splat<N>(IntLike<A>(entry.stored))});
  }

  KERNEL_INLINE void finish(const Segment& segment, const State& best, const Lane& lane) const {
    const StoreBest<T> epilogue{this->p.out, this->p.winners, this->p.order, sign(), 0};
    epilogue(segment, FoldedColumns<State>{lane.column, best});
  }
};

struct Unpooled {
  Messages messages;
  Matrix grad, winners, by_x, by_edge;
  const void* shares;  // For a mean, one over each row's length.
};

// Walks the columns, so that one pass gives both gradients.
template <class T, int N>
struct MessageGradients {
  using A = Acc<T>;
  using State = Vec<A, N>;
  using Held = Words<T, N>;
  static constexpr int kBatch = 4, kRegisters = 8;
  Unpooled u;

  struct Loaded {
    Words<T, N> grad, along;
    A share;
  };

  KERNEL_INLINE bool reads_edges() const { return u.messages.multiplies || u.messages.rectifies; }
  KERNEL_INLINE State start(const Segment&) const { return {}; }
  KERNEL_INLINE State merge(const State& a, const State& b) const { return a + b; }

  KERNEL_INLINE Held hold(int64_t node, const Lane& lane) const {
    return Held::read(u.messages.x.row<T>(node) + lane.column);
  }

  KERNEL_INLINE void look_ahead(const Entry& entry, const Lane& lane) const {
    prefetch<N * sizeof(T)>(u.grad.row<T>(entry.index), lane.column);
    if (reads_edges()) prefetch<N * sizeof(T)>(u.messages.edge.row<T>(entry.position), lane.column);
  }

  KERNEL_INLINE Loaded load(const Entry& entry, const Lane& lane) const {
    Loaded loaded{Held::read(u.grad.row<T>(entry.index) + lane.column)};
    if (reads_edges())
      loaded.along = Held::read(u.messages.edge.row<T>(entry.position) + lane.column);
    loaded.share = u.shares ? static_cast<const A*>(u.shares)[entry.index] : A(1);
    return loaded;
  }

  KERNEL_INLINE void add(State& sum, const Held& held, const Loaded& loaded, const Entry& entry,
                         const Lane& lane) const {
    if (!entry.is_real) return;
    const Messages& m = u.messages;
    State grad = loaded.grad.template unpack<A>() * loaded.share;
    if (u.winners) {
      const int32_t* winners = u.winners.row<int32_t>(entry.index) + lane.column;
      grad = where_equal(load_as<IntLike<A>, N>(winners), entry.position, grad);
    }
    if (m.rectifies) {
      const State x = m.combined(held.template unpack<A>(), loaded.along.template unpack<A>());
      grad = map([](auto g, auto z) { return z <= 0 ? decltype(g){} : g; }, grad, x);
    }
    if (u.by_edge) {
      store_result(u.by_edge, u.by_edge.row<T>(entry.position) + lane.column,
                   m.multiplies ? grad * held.template unpack<A>() : grad);
    }
    sum = m.multiplies ? multiply_add(grad, loaded.along.template unpack<A>(), sum) : sum + grad;
  }

  KERNEL_INLINE void finish(const Segment& segment, const State& sum, const Lane& lane) const {
    store(u.by_x.row<T>(segment.index) + lane.column, sum);
  }
};

template <class A>
struct InverseLengths {
  Segments segments;
  A* to;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = 1 / A(greater<int64_t>(segments[i].length(), 1));
  }
};

struct MessageArguments {
  using Fields = std::tuple<Tensor, Tensor, bool, bool, int64_t>;
  Tensor x, edge;
  bool multiplies, rectifies;
  int64_t pooling;

  Messages checked(Call& call, const Pattern& pattern) const {
    const Pooling code = checked_pooling(pooling);
    require(code <= Pooling::kMean || is_extreme(), "reduction ", pooling, " is not for messages");
    const Matrix nodes = call.input("x", x, {pattern.columns()});
    return {nodes, call.input("edge", edge, {pattern.entries(), nodes.width}), multiplies,
            rectifies};
  }

  bool is_extreme() const {
    return Pooling(pooling) == Pooling::kMax || Pooling(pooling) == Pooling::kMin;
  }
};

// Also returns the entries that won a maximum or minimum, or else no rows.
inline std::tuple<Tensor, Tensor> aggregate(const MessageArguments& given,
                                            const PatternArguments& layout) {
  Call call(given.x);
  const Pattern pattern(call, layout, kAny, Slack::kRefused);
  const Messages messages = given.checked(call, pattern);
  const Lists rows = pattern.by_rows();
  const Result out = call.result(with_rows(given.x, pattern.rows()));
  const Result winners =
      call.result(with_rows(given.x, given.is_extreme() ? out.rows : 0), ScalarType::Int);
  const Pooled pooled{messages, out, winners, rows.order, Pooling(given.pooling)};
  call.dispatch([&]<class T>() {
    if (given.is_extreme()) return fold_columns<BestMessage, T>(call, rows, out.width, pooled);
    fold_columns<SumMessages, T>(call, rows, out.width, pooled);
  });
  return {out.tensor, winners.tensor};
}

// The gradients of `x` and of `edge`. The second has no rows unless it is wanted.
inline std::tuple<Tensor, Tensor> aggregate_gradients(const Tensor& grad,
                                                      const OptionalTensor& winners,
                                                      bool wants_edge,
                                                      const MessageArguments& given,
                                                      const PatternArguments& layout) {
  Call call(given.x);
  const Pattern pattern(call, layout, kAny, Slack::kRefused);
  Unpooled u{given.checked(call, pattern)};
  const int64_t width = u.messages.x.width;
  u.grad = call.input("grad", grad, {pattern.rows(), width});
  u.winners = call.input("winners", winners, {pattern.rows(), width, ScalarType::Int});
  const Lists columns = pattern.by_columns();
  const Result by_x = call.result(sizes_of(given.x));
  const Result by_edge = call.result(with_rows(given.edge, wants_edge ? pattern.entries() : 0));
  u.by_x = by_x, u.by_edge = by_edge;
  call.dispatch([&]<class T>() {
    if (Pooling(given.pooling) == Pooling::kMean) {
      Acc<T>* shares = call.scratch<Acc<T>>(pattern.rows());
      call.for_items(pattern.rows(), InverseLengths<Acc<T>>{pattern.by_rows().segments, shares});
      u.shares = shares;
    }
    fold_columns<MessageGradients, T>(call, columns, width, u);
  });
  return {by_x.tensor, by_edge.tensor};
}

PADDLE_OPS_ENTRIES(aggregate) {
  const std::string arguments =
      "Tensor x, Tensor edge, bool multiplies, bool rectifies, int pooling, " + kPattern +
      ") -> (Tensor, Tensor)";
  entries.add<&aggregate>("aggregate", "(" + arguments);
  entries.add<&aggregate_gradients>("aggregate_gradients",
                                    "(Tensor grad, Tensor? winners, bool wants_edge, " + arguments);
}

}  // namespace paddle_ops
