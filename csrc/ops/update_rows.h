// Optimizer steps as epilogues of the segment loop: the merged gradient never reaches memory.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "backend/update_loop.h"
#include "ops/pattern.h"
#include "ops/update_rules.h"

namespace paddle_ops {

template <class T, class Rule>
struct UpdateRow {
  using A = Acc<T>;
  static constexpr bool kIsRowwise = std::is_same_v<Rule, RowwiseAdagrad<A>>;
  Rule rule;
  Matrix table;
  IndexList<int64_t> rows;  // The table row of each segment.
  A sign, l2, shrink;       // g = sign * g + l2 * p, then p *= shrink.
  bool rounds_stochastically;
  uint64_t noise_key;

  SHARED_INLINE bool decays() const { return l2 != 0 || shrink != 1; }

  template <bool kUntouched, class Gradient>
  KERNEL_INLINE void apply(int64_t row, const Gradient& gradient) const {
    T* to = table.row<T>(row);
    const auto regularized = [&](const auto& g, const auto& p) {
      return l2 != 0 ? g * sign + p * l2 : g * sign;
    };
    const auto step_with = [&](const auto& row_rule) LAMBDA_INLINE {
      gradient.for_each([&]<int N>(int64_t c, const Vec<A, N>& g) LAMBDA_INLINE {
        if (kUntouched && !decays() && row_rule.template is_at_rest<N>(row, c)) return;
        Vec<A, N> p = load<N>(to + c);
        p = row_rule.step(p * shrink, regularized(g, p), row, c);
        if constexpr (std::is_same_v<T, BFloat16>) {
          if (rounds_stochastically) p = round_stochastically(p, noise_key, row, c);
        }
        store(to + c, p);
      });
    };
    if constexpr (kIsRowwise) {
      A squares = 0;
      gradient.for_each([&]<int N>(int64_t c, const Vec<A, N>& g) {
        const Vec<A, N> whole = regularized(g, load<N>(to + c));
        squares += sum_lanes(whole * whole);
      });
      step_with(rule.for_row(gradient, row, squares, table.width));
    } else {
      step_with(rule);
    }
  }

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& merged) const {
    if (segment.length() > 0) apply<false>(rows[segment.index], merged);
  }

  // The common options as constants, with which the compiler drops their tests from the loop.
  KERNEL_INLINE bool is_plain() const { return sign == 1 && l2 == 0 && !rounds_stochastically; }
  KERNEL_INLINE UpdateRow as_plain() const {
    UpdateRow plain = *this;
    plain.sign = 1, plain.l2 = 0, plain.rounds_stochastically = false;
    return plain;
  }

  // What a segment's update will touch.
  struct Rows {
    const T* of_table;
    const A* of_states[std::tuple_size_v<decltype(rule.states())>];

    KERNEL_INLINE void prefetch_line(int64_t c) const {
      prefetch<1, Prefetch::kToL2>(of_table, c);
      UNROLL for (const A* state : of_states) {
        if (!std::is_same_v<Rule, Sgd<A>> || state)
          prefetch<1, Prefetch::kToL2>(state, kIsRowwise ? 0 : c);
      }
    }
  };

  KERNEL_INLINE Rows rows_of(int64_t segment) const {
    const int64_t row = rows.data[segment];
    const auto of = [&](auto... states) {
      return Rows{in_register(table.row<T>(row)), {in_register(states.template row<A>(row))...}};
    };
    return std::apply(of, rule.states());
  }
};

template <class A, class AnyTeam>
struct ZeroGradient : AnyTeam {
  int64_t width;

  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    this->columns(width, [&]<int N>(Lanes<N>, int64_t c) { f(c, Vec<A, N>{}); });
  }
};

// What a dense optimizer does to the rows that the gradient leaves out.
template <class T, class Rule>
struct UpdateUntouched {
  UpdateRow<T, Rule> update;
  int64_t touched_count;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    const int64_t* touched = update.rows.data;
    int64_t next = first_where(0, touched_count, [&](int64_t i) { return touched[i] >= begin; });
    for (int64_t row = begin; row < end; ++row) {
      if (next < touched_count && touched[next] == row) {
        ++next;
      } else {
        update.template apply<true>(row, ZeroGradient<Acc<T>, AnyTeam>{team, update.table.width});
      }
    }
  }
};

// The arguments that all rules share. `rows`, `offsets` and `order` come from group_rows.
class Update : public Call {
 public:
  Update(const Tensor& table, const Tensor& values, const Tensor& rows, const Tensor& offsets,
         const OptionalTensor& order)
      : Call(table), table_(output("the parameter", table)) {
    const Matrix source = input("the gradient", values);
    gather_ = make_gather(
        source, {segments("offsets", offsets, source.rows), this->order(order, source.rows)});
    require(gather_.source.width == table_.width, "the gradient has width ", gather_.source.width,
            ", expected ", table_.width);
    rows_ = indices<int64_t>("rows", rows, gather_.segments.count, table_.rows);
  }

  Matrix state(const char* name, const OptionalTensor& tensor) {
    return output(name, tensor, {table_.rows, table_.width, accumulator_dtype()});
  }

  Matrix state_per_row(const char* name, const Tensor& tensor) {
    return {output_array<void>(name, tensor, {table_.rows, 1, accumulator_dtype()}), table_.rows, 1,
            1};
  }

  struct Options {
    bool lazy, maximize;
    std::optional<int64_t> noise_key;
    double l2, shrink = 1;
  };

  template <class T, class Rule>
  void run(const Rule& rule, const Options& options) {
    using A = Acc<T>;
    const UpdateRow<T, Rule> update{rule,
                                    table_,
                                    rows_,
                                    A(options.maximize ? -1 : 1),
                                    A(options.l2),
                                    A(options.shrink),
                                    options.noise_key.has_value(),
                                    uint64_t(options.noise_key.value_or(0))};
    update_segments<T>(*this, gather_, update);
    if (!options.lazy && (update.decays() || rule.coasts())) {
      for_rows<T>({table_.rows, table_.width, 2, kStrip},
                  UpdateUntouched<T, Rule>{update, gather_.segments.count});
    }
  }

 private:
  Matrix table_;
  Gather gather_;
  IndexList<int64_t> rows_;
};

inline void sgd_step(const Tensor& table, const Tensor& values, const Tensor& rows,
                     const Tensor& offsets, const OptionalTensor& order, bool lazy, bool maximize,
                     std::optional<int64_t> noise_key, double lr, double weight_decay,
                     const OptionalTensor& momentum_buffer, double momentum, double dampening,
                     bool nesterov) {
  Update update(table, values, rows, offsets, order);
  const Matrix velocity = update.state("momentum_buffer", momentum_buffer);
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    update.run<T>(Sgd<A>{velocity, A(lr), A(momentum), A(1 - dampening), nesterov},
                  {lazy, maximize, noise_key, weight_decay});
  });
}

inline void adagrad_step(const Tensor& table, const Tensor& values, const Tensor& rows,
                         const Tensor& offsets, const OptionalTensor& order, bool lazy,
                         bool maximize, std::optional<int64_t> noise_key, double lr,
                         double weight_decay, const Tensor& sum, double eps, bool rowwise) {
  Update update(table, values, rows, offsets, order);
  const Matrix squares = rowwise ? update.state_per_row("sum", sum) : update.state("sum", sum);
  const Update::Options options{lazy, maximize, noise_key, weight_decay};
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    if (rowwise) return update.run<T>(RowwiseAdagrad<A>{squares, A(lr), A(eps)}, options);
    update.run<T>(Adagrad<A>{squares, A(lr), A(eps)}, options);
  });
}

inline void adam_step(const Tensor& table, const Tensor& values, const Tensor& rows,
                      const Tensor& offsets, const OptionalTensor& order, bool lazy, bool maximize,
                      std::optional<int64_t> noise_key, double lr, double weight_decay,
                      const Tensor& exp_avg, const Tensor& exp_avg_sq, double beta1, double beta2,
                      double eps, double step, bool decoupled) {
  Update update(table, values, rows, offsets, order);
  const Matrix mean = update.state("exp_avg", exp_avg),
               square = update.state("exp_avg_sq", exp_avg_sq);
  const double step_size = lr / (1 - std::pow(beta1, step));
  const double root_correction = 1 / std::sqrt(1 - std::pow(beta2, step));
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    update.run<T>(Adam<A>{mean, square, A(step_size), A(1 - beta1), A(beta2), A(1 - beta2),
                          A(root_correction), A(eps)},
                  {lazy, maximize, noise_key, decoupled ? 0 : weight_decay,
                   decoupled ? 1 - lr * weight_decay : 1});
  });
}

PADDLE_OPS_ENTRIES(update_rows) {
  const std::string common =
      "(Tensor(a!) table, Tensor values, Tensor rows, Tensor offsets, Tensor? order, bool lazy, "
      "bool maximize, int? noise_key, float lr, float weight_decay, ";
  entries.add<&sgd_step>("sgd_step", common +
                                         "Tensor(b!)? momentum_buffer, float momentum, "
                                         "float dampening, bool nesterov) -> ()");
  entries.add<&adagrad_step>("adagrad_step",
                             common + "Tensor(b!) sum, float eps, bool rowwise) -> ()");
  entries.add<&adam_step>("adam_step",
                          common +
                              "Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float beta1, "
                              "float beta2, float eps, float step, bool decoupled) -> ()");
}

}  // namespace paddle_ops
