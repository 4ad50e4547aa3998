// Sparse x dense and sampled products, and both gradients of the first.
//
// `winners`, from a maximum or minimum, lets an entry count only in the columns that it won. It has
// a row for each of the pattern's rows if `by_row`, and for each of its columns otherwise.
#pragma once

#include "backend/choose.h"
#include "ops/epilogues.h"
#include "ops/scatter_column.h"

namespace paddle_ops {

// A dense operand of three dimensions has its heads in the middle.
inline int64_t heads_of(const Tensor& dense) { return dense.dim() == 3 ? dense.size(1) : 1; }

// The shape of a pattern's values, to go with this operand.
inline Sizes per_entry(const Pattern& pattern, const Tensor& dense) {
  return dense.dim() == 3 ? Sizes{pattern.entries(), dense.size(1)} : Sizes{pattern.entries()};
}

// A fresh result is dropped after an error, so its indices can be checked as they are used.
inline Report report_for(const Target& target) {
  return target.out ? Report::kInKernel : Report::kOnUse;
}

inline Gather weighted_gather(Call& call, const Matrix& source, const Lists& lists,
                              const OptionalTensor& values, int64_t heads) {
  Gather gather = make_gather(source, lists, heads);
  gather.weights = call.array<void>("values", values, {lists.segments.entries, heads});
  return gather;
}

// For the product of the stored lists' transpose with `width` columns.
inline bool scatters(const PatternArguments& given, int64_t width) {
  return width == 1 && given.indices && !given.order &&
         scatters_column(given.indices->numel(), given.minor);
}

// Whether a plain product with the stored lists' transpose would use a kept one.
inline bool reads_transpose(int64_t width, const PatternArguments& given) {
  return !scatters(given, width);
}

inline void scatter_product(Call& call, const Lists& stored, const OptionalTensor& values,
                            const Matrix& source, const Matrix& out, bool accumulate,
                            const Dots& dots = {}) {
  if constexpr (!kOnGpu) {
    const void* weights = call.array<void>("values", values, {stored.segments.entries, 1});
    require(out.stride == 1, "out must be contiguous");
    scatter_column(call, {stored.segments, source, stored.indices, {}, weights}, out, accumulate,
                   dots);
  }
}

inline Tensor spmm(const Target& target, const OptionalTensor& values, const Tensor& dense,
                   const OptionalTensor& winners, bool by_row, int64_t code,
                   const PatternArguments& given) {
  Call call(dense);
  const Pattern pattern(call, given);
  const Pooling pooling = checked_pooling(code);
  const Matrix source = call.input("the dense operand", dense, {pattern.columns()});
  const Result out = call.result(target, with_rows(dense, pattern.rows()));
  if (given.transposed && pooling == Pooling::kSum && !winners && scatters(given, source.width)) {
    scatter_product(call, pattern.stored(report_for(target)), values, source, out,
                    target.accumulate);
    return out.tensor;
  }
  Gather gather =
      weighted_gather(call, source, pattern.by_rows(report_for(target)), values, heads_of(dense));
  set_winners(call, gather, winners, by_row);
  sum_segments(call, gather, out, pooling, 0, target.accumulate);
  return out.tensor;
}

inline std::tuple<Tensor, Tensor> spmm_extreme(const OptionalTensor& values, const Tensor& dense,
                                               bool minimum, const PatternArguments& given) {
  Call call(dense);
  const Pattern pattern(call, given);
  const Matrix source = call.input("the dense operand", dense, {pattern.columns()});
  const Gather gather = weighted_gather(call, source, pattern.by_rows(), values, heads_of(dense));
  return extreme_of_segments(call, gather, with_rows(dense, pattern.rows()), minimum, 0);
}

// For each entry, the dot product of its row of `a` with its column's row of `b`.
inline void sample(Call& call, const Pattern& pattern, Matrix a, Matrix b, int64_t heads,
                   const OptionalTensor& winners, bool by_row, const Target& target, void* out) {
  if (pattern.is_transposed()) {  // Swapping the operands does as well as transposing the pattern.
    std::swap(a, b);
    by_row = !by_row;
  }
  Gather gather = make_gather(b, pattern.stored(report_for(target)), heads);
  set_winners(call, gather, winners, by_row);
  call.dispatch([&]<class T>() { dot_segments<T>(call, gather, {a, out, target.accumulate}); });
}

inline Tensor sddmm(const Target& target, const Tensor& a, const Tensor& b,
                    const OptionalTensor& winners, bool by_row, const PatternArguments& given) {
  Call call(a);
  const Pattern pattern(call, given);
  const Matrix left = call.input("a", a, {pattern.rows()});
  const Matrix right = call.input("b", b, {pattern.columns(), left.width});
  const Result out = call.result_array(target, per_entry(pattern, a));
  sample(call, pattern, left, right, heads_of(a), winners, by_row, target, out.data);
  return out.tensor;
}

// The gradient of a mean, as that of a sum.
template <class T>
struct ShareOut {
  Segments segments;
  Matrix shares, grad;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      const T length = greater<int64_t>(segments[i].length(), 1);
      team.read(grad.row<T>(i), grad.width, [&](int64_t c, const auto& value) LAMBDA_INLINE {
        store(shares.row<T>(i) + c, value / length);
      });
    }
  }
};

inline Matrix share_out(Call& call, const Segments& segments, const Matrix& grad) {
  Matrix shares{nullptr, grad.rows, grad.width, grad.width};
  call.dispatch([&]<class T>() {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      shares.data = call.scratch<T>(grad.rows, grad.width);
      call.for_rows<T>({grad.rows, grad.width}, ShareOut<T>{segments, shares, grad});
    } else {
      fail("the shares of a mean need float32 or float64");
    }
  });
  return shares;
}

// The gradients of `values` and `dense` in spmm, each empty unless it is wanted. That of `values`
// is wanted if `dense` is given.
inline std::tuple<Tensor, Tensor> spmm_gradients(const Tensor& grad_out,
                                                 const OptionalTensor& values,
                                                 const OptionalTensor& dense,
                                                 const OptionalTensor& winners, bool by_row,
                                                 int64_t code, bool wants_dense,
                                                 const PatternArguments& given) {
  Call call(grad_out);
  const Pattern pattern(call, given);
  const int64_t heads = heads_of(grad_out);
  Matrix grad = call.input("grad", grad_out, {pattern.rows()});
  const Matrix held = call.input("the dense operand", dense, {pattern.columns(), grad.width});
  const Pooling pooling = checked_pooling(code);
  require(pooling <= Pooling::kMean, "reduction ", code, " has no gradient here");
  if (pooling == Pooling::kMean)
    grad = share_out(call, pattern.by_rows(Report::kOnUse).segments, grad);
  const Result by_values = call.result_array(dense ? per_entry(pattern, grad_out) : Sizes{0});
  const Result by_dense = call.result(with_rows(grad_out, wants_dense ? pattern.columns() : 0));
  const Dots dots{held, by_values.data};
  bool has_dots = !dense;

  // In this order, each pass finds an operand of the one before in the cache.
  if (wants_dense && !given.transposed && !winners && scatters(given, grad.width)) {
    const bool is_shared = held.stride == 1;
    scatter_product(call, pattern.stored(Report::kOnUse), values, grad, by_dense, false,
                    is_shared ? dots : Dots{});
    has_dots |= is_shared;
  } else if (wants_dense) {
    Gather gather = weighted_gather(call, grad, pattern.by_columns(Report::kOnUse), values, heads);
    set_winners(call, gather, winners, !by_row);
    if (dense && !winners && fuses_gradients(gather.head_width() * grad_out.element_size())) {
      call.dispatch([&]<class T>() {
        if constexpr (!kOnGpu)
          reduce_segments<T, Reduction::kSum>(
              call, gather, StoreSums<T>{by_dense, Pooling::kSum, 0, false}, dots);
      });
      has_dots = true;
    } else {
      sum_segments(call, gather, by_dense, Pooling::kSum);
    }
  }
  if (!has_dots) sample(call, pattern, grad, held, heads, winners, by_row, {}, by_values.data);
  return {by_values.tensor, by_dense.tensor};
}

// A transposed copy of a dense operand, since the products gather whole rows.
inline Tensor transposed_copy(const Tensor& x) {
  Call call(x);
  const Matrix source = call.input("x", x);
  const Result out = call.result({source.width, source.rows});
  transpose(call, out, source);
  return out.tensor;
}

PADDLE_OPS_ENTRIES(products) {
  const std::string mask = "Tensor? winners, bool by_row, ";
  entries.add_with_out<&spmm>("spmm",
                              "Tensor? values, Tensor dense, " + mask + "int pooling, " + kPattern);
  entries.add<&spmm_extreme>("spmm_extreme", "(Tensor? values, Tensor dense, bool minimum, " +
                                                 kPattern + ") -> (Tensor, Tensor)");
  entries.add_with_out<&sddmm>("sddmm", "Tensor a, Tensor b, " + mask + kPattern);
  entries.add<&spmm_gradients>("spmm_gradients", "(Tensor grad, Tensor? values, Tensor? dense, " +
                                                     mask + "int pooling, bool wants_dense, " +
                                                     kPattern + ") -> (Tensor, Tensor)");
  entries.add<&reads_transpose>("reads_transpose", "(int width, " + kPattern + ") -> bool");
  entries.add<&transposed_copy>("transposed_copy", "(Tensor x) -> Tensor");
}

}  // namespace paddle_ops
