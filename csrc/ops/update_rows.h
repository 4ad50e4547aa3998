// Optimizer steps as epilogues of the segment loop: the merged gradient never reaches memory.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "backend/update_loop.h"
#include "ops/terms.h"
#include "ops/update_rules.h"

namespace paddle_ops {

template <class T, class Rule>
struct UpdateRow {
  using A = Acc<T>;
  static constexpr bool kIsRowwise = std::is_same_v<Rule, RowwiseAdagrad<A>>;
  Rule rule;
  Matrix table;
  const int64_t* rows;  // The table row of each segment.
  A scale, l2, shrink;  // g = scale * g + l2 * p, then p *= shrink.
  bool rounds_stochastically;
  uint64_t noise_key;

  SHARED_INLINE bool decays() const { return l2 != 0 || shrink != 1; }

  template <bool kUntouched, class Gradient>
  KERNEL_INLINE void apply(int64_t row, const Gradient& gradient) const {
    T* to = table.row<T>(row);
    const auto regularized = [&](const auto& g, const auto& p) {
      return l2 != 0 ? g * scale + p * l2 : g * scale;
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
      Vec<A, kRegisterLanes<A>> by_lane{};
      A squares = 0;
      gradient.for_each([&]<int N>(int64_t c, const Vec<A, N>& g) {
        const Vec<A, N> whole = regularized(g, load<N>(to + c));
        if constexpr (N == kRegisterLanes<A>) {
          by_lane = by_lane + whole * whole;
        } else {
          squares += sum_lanes(whole * whole);
        }
      });
      squares += sum_lanes(by_lane);
      step_with(rule.for_row(gradient, row, squares, table.width));
    } else {
      step_with(rule);
    }
  }

  template <class Row>
  KERNEL_INLINE void operator()(const Segment& segment, const Row& merged) const {
    const int64_t row = rows[segment.index];
    if (!kOnGpu || row < table.rows) apply<false>(row, merged);
  }

  // What a segment's update will touch.
  struct Rows {
    const T* of_table;
    const A* of_states[std::tuple_size_v<decltype(rule.states())>];

    KERNEL_INLINE void prefetch_line(int64_t c) const {
      prefetch<1, Prefetch::kToL2>(of_table, c);
      UNROLL for (const A* state : of_states) {
        if (state) prefetch<1, Prefetch::kToL2>(state, kIsRowwise ? 0 : c);
      }
    }
  };

  KERNEL_INLINE Rows rows_of(int64_t segment) const {
    const int64_t row = rows[segment];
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
    const int64_t* touched = update.rows;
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

// `Options` in rows/update.py describes the fields.
struct StepOptions {
  using Fields = std::tuple<double, double, bool, std::optional<int64_t>>;
  double scale, weight_decay;
  bool lazy;
  std::optional<int64_t> noise_key;
};

// A call that sorts a gradient's terms, sums them and updates the table.
class Update : public Call {
 public:
  Update(const Tensor& table, const Terms& terms, const StepOptions& options)
      : Call(table),
        table_(output("the parameter", table)),
        sorted_(sort_terms(*this, terms, table_)),
        options_(options) {}

  Matrix state(const char* name, const OptionalTensor& tensor) {
    return output(name, tensor, {table_.rows, table_.width, accumulator_dtype()});
  }

  Matrix state_per_row(const char* name, const Tensor& tensor) {
    return {output_array<void>(name, tensor, {table_.rows, 1, accumulator_dtype()}), table_.rows, 1,
            1};
  }

  // Weight decay adds to the gradient, unless it has a `decoupled_lr` of its own.
  template <class T, class Rule>
  void run(const Rule& rule, std::optional<double> decoupled_lr = {}) {
    using A = Acc<T>;
    const UpdateRow<T, Rule> update{rule,
                                    table_,
                                    sorted_.rows,
                                    A(options_.scale * sorted_.scale),
                                    A(decoupled_lr ? 0 : options_.weight_decay),
                                    A(decoupled_lr ? 1 - *decoupled_lr * options_.weight_decay : 1),
                                    options_.noise_key.has_value(),
                                    uint64_t(options_.noise_key.value_or(0))};
    update_with_sums<T>(*this, sorted_.gather, update);
    if (!options_.lazy && (update.decays() || rule.coasts())) {
      for_rows<T>({table_.rows, table_.width, 2, kStrip},
                  UpdateUntouched<T, Rule>{update, sorted_.gather.segments.count});
    }
  }

 private:
  Matrix table_;
  SortedTerms sorted_;
  StepOptions options_;
};

inline void sgd_step(const Tensor& table, const Terms& terms, const StepOptions& options, double lr,
                     const OptionalTensor& momentum_buffer, double momentum, double dampening,
                     bool nesterov) {
  Update update(table, terms, options);
  const Matrix velocity = update.state("momentum_buffer", momentum_buffer);
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    update.run<T>(Sgd<A>{velocity, A(lr), A(momentum), A(1 - dampening), nesterov});
  });
}

inline void adagrad_step(const Tensor& table, const Terms& terms, const StepOptions& options,
                         double lr, const Tensor& sum, double eps, bool rowwise) {
  Update update(table, terms, options);
  const Matrix squares = rowwise ? update.state_per_row("sum", sum) : update.state("sum", sum);
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    if (rowwise) return update.run<T>(RowwiseAdagrad<A>{squares, A(lr), A(eps)});
    update.run<T>(RootOfSquares<A>{squares, A(lr), A(eps)});
  });
}

inline void rmsprop_step(const Tensor& table, const Terms& terms, const StepOptions& options,
                         double lr, const Tensor& square_avg, const OptionalTensor& grad_avg,
                         const OptionalTensor& momentum_buffer, double alpha, double momentum,
                         double eps, bool paddle_formula) {
  Update update(table, terms, options);
  const Matrix squares = update.state("square_avg", square_avg),
               mean = update.state("grad_avg", grad_avg),
               velocity = update.state("momentum_buffer", momentum_buffer);
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    RootOfSquares<A> rule{squares,      A(lr), A(eps),   A(alpha),
                          A(1 - alpha), mean,  velocity, A(momentum)};
    if (paddle_formula)
      std::swap(rule.eps, rule.eps_in_root), std::swap(rule.lr, rule.lr_in_velocity);
    update.run<T>(rule);
  });
}

inline void adam_step(const Tensor& table, const Terms& terms, const StepOptions& options,
                      double lr, const Tensor& exp_avg, const Tensor& exp_avg_sq, double beta1,
                      double beta2, double eps, double step, bool decoupled) {
  Update update(table, terms, options);
  const Matrix mean = update.state("exp_avg", exp_avg),
               square = update.state("exp_avg_sq", exp_avg_sq);
  const double step_size = lr / (1 - std::pow(beta1, step));
  const double root_correction = 1 / std::sqrt(1 - std::pow(beta2, step));
  update.dispatch([&]<class T>() {
    using A = Acc<T>;
    update.run<T>(Adam<A>{mean, square, A(step_size), A(1 - beta1), A(beta2), A(1 - beta2),
                          A(root_correction), A(eps)},
                  decoupled ? std::optional(lr) : std::nullopt);
  });
}

PADDLE_OPS_ENTRIES(update_rows) {
  const auto step = [](const char* rule) {
    return "(Tensor(a!) table, " + kTerms +
           ", float scale, float weight_decay, bool lazy, int? noise_key, float lr, " + rule +
           ") -> ()";
  };
  entries.add<&sgd_step>(
      "sgd_step",
      step("Tensor(b!)? momentum_buffer, float momentum, float dampening, bool nesterov"));
  entries.add<&adagrad_step>("adagrad_step", step("Tensor(b!) sum, float eps, bool rowwise"));
  entries.add<&rmsprop_step>(
      "rmsprop_step",
      step("Tensor(b!) square_avg, Tensor(c!)? grad_avg, Tensor(d!)? momentum_buffer, float alpha, "
           "float momentum, float eps, bool paddle_formula"));
  entries.add<&adam_step>("adam_step",
                          step("Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float beta1, "
                               "float beta2, float eps, float step, bool decoupled"));
}

}  // namespace paddle_ops
