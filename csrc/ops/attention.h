// Attention along the entries of a pattern, and its gradients, with nothing stored per entry.
//
// Forward keeps each row's largest score. Backward walks the rows, which gives the targets'
// gradient and each row's normaliser, and then the columns, which gives all other gradients. It
// recomputes the scores bit for bit, and does not read the result.
#pragma once

#include "ops/dropout.h"
#include "ops/pattern.h"

namespace paddle_ops {

enum class Scoring {
  kDot,         // target . source * factor + bias
  kSum,         // leaky_relu(target + source), with one number per head and `factor` as the slope
  kWeightedSum  // weight . leaky_relu(target + source)
};

struct AttentionArguments {
  using Fields = std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, bool, double,
                            OptionalTensor, double>;
  Tensor target, source, value;
  OptionalTensor weight, bias;
  bool is_additive;
  double factor;
  OptionalTensor seed;
  double dropout_p;

  // No walk would write the gradient of a bias in the slack.
  Slack slack(bool wants_bias = false) const {
    return bias || wants_bias ? Slack::kRefused : Slack::kAllowed;
  }
};

// Targets and sources are both called keys here.
struct Attention {
  Scoring scoring;
  int64_t heads, key_width, value_width;  // Widths are those of one head.
  Matrix target, source, value, weight, bias;
  double factor;
  Dropout dropout;
};

// What one walk of the backward pass follows and writes.
struct Walk {
  Lists lists;
  Matrix by_key;
  Matrix weight_shares;  // Sums over `kRowsPerShare` nodes each, which add up to `by_weight`.
};

inline constexpr int64_t kRowsPerShare = kOnGpu ? 1 : 16;

struct Backward {
  Matrix grad, largest;
  Walk rows, columns;
  bool walks_columns;
  Matrix by_value, by_bias;
};

// Each back end defines these two. `largest` has the accumulator's dtype.
void attend(Call& call, Attention attention, const Lists& rows, const Matrix& out,
            const Matrix& largest);
void attend_backward(Call& call, Attention attention, Backward backward);

template <class To, class From>
struct PadHeads {
  Matrix to, from;
  int64_t heads, width, padded_width;

  // An item is a head on the CPU, and an element on a GPU.
  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = kOnGpu ? item / padded_width : item;
      const int64_t first = kOnGpu ? item % padded_width : 0;
      const int64_t last = kOnGpu ? first + 1 : padded_width;
      const From* source = from.row<From>(head / heads) + head % heads * width;
      To* target = static_cast<To*>(to.data) + head * padded_width;
      for (int64_t c = first; c < lesser(last, width); ++c) target[c] = To(source[c]);
      for (int64_t c = greater(first, width); c < last; ++c) target[c] = To(0);
    }
  }
};

// `x`, or a copy in which zeros fill each head up to whole vectors. That costs a pass over the
// nodes, and spares the loops over the entries every special case.
template <class To, class From>
Matrix with_whole_vectors(Call& call, const Matrix& x, int64_t heads, int64_t lanes) {
  const int64_t width = x.width / heads, padded_width = ceil_div(width, lanes) * lanes;
  require_index_size("the width of all heads", heads * padded_width);
  const auto address = reinterpret_cast<uintptr_t>(x.data);
  const bool is_aligned = !kOnGpu || (address % 16 == 0 && x.stride % lanes == 0);
  if (!x || (std::is_same_v<To, From> && width == padded_width && is_aligned)) return x;
  const int64_t stride = heads * padded_width;
  const Matrix copy{call.scratch<To>(x.rows, stride), x.rows, stride, stride};
  call.for_items(x.rows * (kOnGpu ? stride : heads),
                 PadHeads<To, From>{copy, x, heads, width, padded_width});
  return copy;
}

inline Attention checked_attention(Call& call, const AttentionArguments& given,
                                   const Pattern& pattern) {
  require(given.is_additive ? !given.bias : !given.weight,
          "a bias goes with dot products, and a weight with sums");
  Attention a;
  a.scoring =
      given.weight ? Scoring::kWeightedSum : (given.is_additive ? Scoring::kSum : Scoring::kDot);
  const bool is_scalar = a.scoring == Scoring::kSum;
  require(given.value.dim() == 3 && given.target.dim() == (is_scalar ? 2 : 3) &&
              given.target.size(1) == given.value.size(1),
          "the operands must have the same heads in their second dimension");
  a.heads = given.value.size(1);
  a.key_width = is_scalar ? 1 : given.target.size(2);
  a.value_width = given.value.size(2);
  a.target = call.input("target", given.target, {pattern.rows()});
  a.source = call.input("source", given.source, {pattern.columns(), a.target.width});
  a.value = call.input("value", given.value, {pattern.columns()});
  a.bias = call.input("bias", given.bias, {pattern.entries(), a.heads});
  const void* weight = call.array<void>("weight", given.weight, {a.heads, a.key_width});
  a.weight = {const_cast<void*>(weight), 1, a.target.width, a.target.width};
  a.factor = given.factor;
  a.dropout = Dropout::checked(call, given.seed, given.dropout_p);
  return a;
}

inline std::tuple<Tensor, Tensor> attention(const AttentionArguments& given,
                                            const PatternArguments& layout) {
  Call call(given.value);
  const Pattern pattern(call, layout, kAny, given.slack());
  const Attention a = checked_attention(call, given, pattern);
  const Lists rows = pattern.by_rows();
  const Result out = call.result(with_rows(given.value, pattern.rows()));
  const Result largest = call.result_array({pattern.rows(), a.heads}, call.accumulator_dtype());
  if (a.heads > 0) attend(call, a, rows, out, largest);
  return {out.tensor, largest.tensor};
}

// The gradients of the target, source, value and bias, and rows that add up to that of the weight.
// Without `walks_columns` only the first is computed. Those that are not have no rows.
inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attention_gradients(
    const Tensor& grad, const Tensor& largest, bool walks_columns, bool wants_bias,
    const AttentionArguments& given, const PatternArguments& layout) {
  Call call(given.value);
  const Pattern pattern(call, layout, kAny, given.slack(wants_bias));
  const Attention a = checked_attention(call, given, pattern);
  const ScalarType wide = call.accumulator_dtype();
  Backward b{call.input("grad", grad, {pattern.rows(), a.value.width}),
             call.input("largest", largest, {pattern.rows(), a.heads, wide})};
  b.rows.lists = pattern.by_rows();
  if (walks_columns) b.columns.lists = pattern.by_columns();
  b.walks_columns = walks_columns;

  const int64_t columns = walks_columns ? pattern.columns() : 0;
  const Result by_target = call.result(sizes_of(given.target));
  const Result by_source = call.result(with_rows(given.source, columns));
  const Result by_value = call.result(with_rows(given.value, columns));
  const Result by_bias =
      call.result_array({walks_columns && wants_bias ? pattern.entries() : 0, a.heads});
  b.rows.by_key = by_target, b.columns.by_key = by_source;
  b.by_value = by_value, b.by_bias = by_bias;

  const bool has_shares = given.weight && walks_columns;
  const int64_t first = has_shares ? ceil_div(pattern.rows(), kRowsPerShare) : 0;
  const int64_t second = has_shares ? ceil_div(columns, kRowsPerShare) : 0;
  const Result shares = call.result_array({first + second, a.heads, a.key_width}, wide);
  if (a.heads > 0 && shares) {
    b.rows.weight_shares = b.columns.weight_shares = shares;
    b.columns.weight_shares.data =
        shares.array<char>() + first * shares.stride * shares.tensor.element_size();
  }
  if (a.heads > 0) attend_backward(call, a, b);
  return {by_target.tensor, by_source.tensor, by_value.tensor, by_bias.tensor, shares.tensor};
}

PADDLE_OPS_ENTRIES(attention) {
  const std::string arguments =
      "Tensor target, Tensor source, Tensor value, Tensor? weight, Tensor? bias, bool is_additive, "
      "float factor, Tensor? seed, float dropout_p, " +
      kPattern;
  entries.add<&attention>("attention", "(" + arguments + ") -> (Tensor, Tensor)");
  entries.add<&attention_gradients>(
      "attention_gradients", "(Tensor grad, Tensor largest, bool walks_columns, bool wants_bias, " +
                                 arguments + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops
