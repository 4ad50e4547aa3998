// Sparse x sparse on the CPU, row by row (Gustavson's method). Bitmaps list a row's columns in
// order, so nothing is sorted. CUDA needs no kernel of its own; see sparse/product_routes.py.
#include <bit>
#include <numeric>

#include "ops/pattern.h"

namespace paddle_ops {
namespace {

using Bits = uint64_t;
constexpr int kBits = 64;

// Writes `base` plus the position of each set bit. Most words have few bits, so the first positions
// are written without a branch, and `to` needs room for kSpare more than there are.
constexpr int kSpare = 4;
KERNEL_INLINE int32_t* list_bits(Bits bits, uint32_t base, int32_t* to) {
  int32_t* end = to + std::popcount(bits);
  do {
    UNROLL for (int i = 0; i < kSpare; ++i, bits &= bits - 1)* to++ = base + std::countr_zero(bits);
  } while (bits);
  return end;
}

// Lists the bits of the words that [first, last) names, and clears those words.
KERNEL_INLINE int32_t* take_bits(Bits* words, const int32_t* first, const int32_t* last,
                                 int32_t* to) {
  for (; first < last; ++first) to = list_bits(std::exchange(words[*first], 0), *first * kBits, to);
  return to;
}

template <class T>
T* zeros(Call& call, int64_t count) {
  T* memory = call.scratch<T>(count + 1);
  std::fill_n(memory, count + 1, T{});
  return memory;
}

// The columns that a row of the right operand has among 64 adjacent ones.
struct Word {
  Bits bits;
  uint32_t index;
};

// The right operand's rows as words. Row k has those from offsets[k] to ends[k].
struct PackedRows {
  const int64_t* offsets;
  int32_t* ends;
  Word* words;

  PackedRows(Call& call, const Lists& rows)
      : offsets(rows.segments.offsets),
        ends(call.scratch<int32_t>(rows.segments.count)),
        words(call.scratch<Word>(rows.segments.entries)) {
    const int64_t count = rows.segments.count;
    parallel_ranges(count, 4.0 * (count + rows.segments.entries) / greater<int64_t>(count, 1),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t k = begin; k < end; ++k) pack(k, rows.indices.data);
                    });
  }

  template <class F>
  KERNEL_INLINE void for_words(int64_t k, F f) const {
    for (const Word *word = words + offsets[k], *end = words + ends[k]; word < end; ++word)
      f(Word{*word});
  }

 private:
  void pack(int64_t k, const int32_t* columns) const {
    int64_t last = offsets[k] - 1;
    Word word{0, ~0u};
    for (int64_t f = offsets[k], end = offsets[k + 1]; f < end; ++f) {
      const uint32_t column = columns[f];
      const bool is_same = column / kBits == word.index;
      word = {(word.bits & -Bits(is_same)) | Bits(1) << column % kBits, column / kBits};
      words[last += !is_same] = word;
    }
    ends[k] = last + 1;
  }
};

// One worker's set of columns. Each level has a bit for every word of the level below it.
class ColumnSet {
 public:
  ColumnSet(Call& call, int64_t columns)
      : groups_(ceil_div(columns, kBits * kBits)),
        is_wide_(groups_ > kMostScanned),
        low_(zeros<Bits>(call, ceil_div(columns, kBits))),
        middle_(zeros<Bits>(call, groups_)),
        high_(zeros<Bits>(call, ceil_div(groups_, kBits))),
        columns_(call.scratch<int32_t>(columns + kSpare)),
        words_(call.scratch<int32_t>(ceil_div(columns, kBits) + kSpare)) {}

  KERNEL_INLINE void add(const Word& word) const {
    const uint32_t group = word.index / kBits;
    low_[word.index] |= word.bits;
    middle_[group] |= Bits(1) << word.index % kBits;
    if (is_wide_) high_[group / kBits] |= Bits(1) << group % kBits;
  }

  // Empties the set, and gives its columns in order.
  KERNEL_INLINE const int32_t* take() const {
    int32_t* groups = columns_;  // The columns overwrite the groups once those have been read.
    if (is_wide_) {
      for (int64_t i = 0; i * kBits < groups_; ++i)
        if (high_[i]) groups = list_bits(std::exchange(high_[i], 0), i * kBits, groups);
    } else {
      for (int64_t i = 0; i < groups_; ++i) *groups = i, groups += middle_[i] != 0;
    }
    take_bits(low_, words_, take_bits(middle_, columns_, groups, words_), columns_);
    return columns_;
  }

 private:
  static constexpr int64_t kMostScanned = 32;
  int64_t groups_;
  bool is_wide_;
  Bits *low_, *middle_, *high_;
  int32_t *columns_, *words_;
};

// The operands by rows. Tasks get equal numbers of the left operand's entries.
struct Factors {
  Lists left, right;
  int64_t columns;
  Schedule schedule;

  Factors(const Lists& left, const Lists& right)
      : left(left),
        right(right),
        columns(right.indices.limit),
        schedule(left.segments.count,
                 8.0 * left.segments.entries *
                     (2 + double(right.segments.entries) / (right.segments.count + 1))) {
    require(left.indices.limit == right.segments.count,
            "the inner sizes differ: ", left.indices.limit, " and ", right.segments.count);
  }

  // Calls f(begin, end, worker) on ranges of rows.
  void for_rows(Callback<int64_t, int64_t, int64_t> f) const {
    const Segments& rows = left.segments;
    const auto first_of = [&](int64_t task) {
      const int64_t share = schedule.start(task, rows.entries + rows.count);
      return first_where(0, rows.count, [&](int64_t i) { return rows.offsets[i] + i >= share; });
    };
    schedule.run(
        [&](int64_t task, int64_t worker) { f(first_of(task), first_of(task + 1), worker); });
  }
};

// Fills the result's offsets, and refuses too many entries as soon as it has seen that many.
void count_entries(Call& call, const Factors& factors, const PackedRows& packed, int64_t* offsets) {
  struct Seen {
    Bits bits;
    int64_t by_row;  // A word of an earlier row counts as empty, so that none needs clearing.
  };
  const int64_t stride = ceil_div(factors.columns, kBits) + 4;
  Seen* all_seen = zeros<Seen>(call, factors.schedule.workers * stride);
  std::atomic<int64_t> total = 0;
  factors.for_rows([&](int64_t begin, int64_t end, int64_t worker) {
    const Lists left = factors.left;
    const PackedRows right = packed;
    Seen* seen = all_seen + worker * stride;
    int64_t found = 0;
    for (int64_t i = begin; i < end && found + total.load() <= kMaxIndex; ++i) {
      const Segment row = left.segments[i];
      int64_t count = 0;
      for (int64_t e = row.begin; e < row.end; ++e) {
        right.for_words(left.indices.data[e], [&](const Word& word) {
          const Bits before = seen[word.index].bits & -Bits(seen[word.index].by_row == i);
          count += std::popcount(word.bits & ~before);
          seen[word.index] = {before | word.bits, i};
        });
      }
      found += offsets[i + 1] = count;
    }
    total += found;
  });
  require(total <= kMaxIndex, "the product has more entries than the limit, ", kMaxIndex);
  offsets[0] = 0;
  std::partial_sum(offsets, offsets + factors.left.segments.count + 1, offsets);
}

// The values head by head, each in the order of the lists.
template <class T>
const T* by_heads(Call& call, const Matrix& values, Indices order) {
  if (!order && values.width == 1 && values.stride == 1) return values.row<T>(0);
  T* copy = call.scratch<T>(values.width, values.rows);
  for (int64_t head = 0; head < values.width; ++head) {
    call.for_items(values.rows, [=](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e)
        copy[head * values.rows + e] = values.row<T>(order[e])[head];
    });
  }
  return copy;
}

template <class T>
void multiply(Call& call, const Factors& factors, const PackedRows& packed, const Matrix& a,
              const Matrix& b, const int64_t* offsets, int32_t* indices, const Matrix& out) {
  const T *all_a = by_heads<T>(call, a, factors.left.order),
          *all_b = by_heads<T>(call, b, factors.right.order);
  std::vector<std::pair<ColumnSet, T*>> scratch;
  for (int64_t worker = 0; worker < factors.schedule.workers; ++worker)
    scratch.emplace_back(ColumnSet(call, factors.columns), zeros<T>(call, factors.columns));
  factors.for_rows([&](int64_t begin, int64_t end, int64_t worker) {
    const Lists left = factors.left, right = factors.right;
    const PackedRows words = packed;
    const ColumnSet set = scratch[worker].first;
    T* sums = scratch[worker].second;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = offsets[i], count = offsets[i + 1] - first;
      if (count == 0) continue;
      const Segment row = left.segments[i];
      for (int64_t e = row.begin; e < row.end; ++e)
        words.for_words(left.indices.data[e], [&](const Word& word) { set.add(word); });
      const int32_t* columns = set.take();
      std::copy_n(columns, count, indices + first);
      for (int64_t head = 0, heads = out.width; head < heads; ++head) {
        const T *factor = all_a + head * a.rows, *other = all_b + head * b.rows;
        for (int64_t e = row.begin; e < row.end; ++e) {
          const Segment terms = right.segments[left.indices.data[e]];
          const T weight = factor[e];
          for (int64_t f = terms.begin; f < terms.end; ++f)
            sums[right.indices.data[f]] += weight * other[f];
        }
        T* to = out.row<T>(first) + head;
        for (int64_t j = 0; j < count; ++j) to[j * heads] = std::exchange(sums[columns[j]], 0);
      }
    }
  });
}

// Entry (i, k) gets the dot product of row i of the gradient with row k of the right operand.
template <class T>
void left_gradient(Call& call, const Factors& factors, const Lists& product, const Matrix& grad,
                   const Matrix& b, const Matrix& out) {
  const T* all_b = by_heads<T>(call, b, factors.right.order);
  const int64_t stride = factors.columns + 16;
  T* all_rows = zeros<T>(call, factors.schedule.workers * stride);
  std::fill_n(out.row<T>(0), out.rows * out.width, 0);
  factors.for_rows([&](int64_t begin, int64_t end, int64_t worker) {
    const Lists left = factors.left, right = factors.right;
    T* spread = all_rows + worker * stride;  // A row reads only columns that it has just written.
    for (int64_t i = begin; i < end; ++i) {
      const Segment row = left.segments[i], given = product.segments[i];
      for (int64_t head = 0; head < out.width; ++head) {
        for (int64_t g = given.begin; g < given.end; ++g)
          spread[product.indices.data[g]] = grad.row<T>(product.order[g])[head];
        const T* other = all_b + head * b.rows;
        for (int64_t e = row.begin; e < row.end; ++e) {
          const Segment terms = right.segments[left.indices.data[e]];
          T sum = 0;
          for (int64_t f = terms.begin; f < terms.end; ++f)
            sum += spread[right.indices.data[f]] * other[f];
          out.row<T>(left.order[e])[head] = sum;
        }
      }
    }
  });
}

// Half precision comes here as float32.
template <class F>
void dispatch_wide(const Call& call, F f) {
  require(call.dtype() == call.accumulator_dtype(), "expected float32 or float64, got ",
          call.dtype());
  call.dtype() == ScalarType::Double ? f(double{}) : f(float{});
}

// A pattern that is stored by rows.
struct RowsArguments {
  using Fields = std::tuple<Tensor, Tensor, OptionalTensor, int64_t>;
  Tensor offsets, indices;
  OptionalTensor order;
  int64_t minor;

  static std::string schema(const std::string& name) {
    return ", Tensor " + name + "_offsets, Tensor " + name + "_indices, Tensor? " + name +
           "_order, int " + name + "_minor";
  }

  Lists checked(Call& call) const {
    const int64_t entries = entry_count("indices", indices);
    require_index_size("the number of columns", minor);
    return {call.segments("offsets", offsets, entries),
            call.indices("indices", indices, entries, minor), call.order(order, entries)};
  }
};

// The values, offsets and indices of the product.
std::tuple<Tensor, Tensor, Tensor> sparse_product(const Tensor& left_values,
                                                  const Tensor& right_values,
                                                  const RowsArguments& left_given,
                                                  const RowsArguments& right_given) {
  Call call(left_values);
  const Factors factors(left_given.checked(call), right_given.checked(call));
  const Segments &left = factors.left.segments, &right = factors.right.segments;
  const Matrix a = call.input("left_values", left_values, {left.entries}),
               b = call.input("right_values", right_values, {right.entries, a.width});
  const PackedRows packed(call, factors.right);
  const Result offsets = call.result_array({left.count + 1}, ScalarType::Long);
  count_entries(call, factors, packed, offsets.array<int64_t>());
  const int64_t entries = offsets.array<int64_t>()[left.count];
  const Result indices = call.result_array({entries}, ScalarType::Int),
               values = call.result_array(with_rows(left_values, entries));
  dispatch_wide(call, [&]<class T>(T) {
    multiply<T>(call, factors, packed, a, b, offsets.array<int64_t>(), indices.array<int32_t>(),
                values);
  });
  return {values.tensor, offsets.tensor, indices.tensor};
}

// The gradient of the left operand's values. That of the right comes from the transposed product.
Tensor sparse_product_gradient(const Tensor& grad, const Tensor& right_values,
                               const RowsArguments& left_given, const RowsArguments& right_given,
                               const RowsArguments& product_given) {
  Call call(grad);
  const Factors factors(left_given.checked(call), right_given.checked(call));
  const Segments &left = factors.left.segments, &right = factors.right.segments;
  const Lists product = product_given.checked(call);
  require(product.segments.count == left.count && product.indices.limit == factors.columns,
          "the product's pattern has another shape than the product");
  const Matrix g = call.input("grad", grad, {product.segments.entries}),
               b = call.input("right_values", right_values, {right.entries, g.width});
  const Result out = call.result_array(with_rows(grad, left.entries));
  dispatch_wide(call, [&]<class T>(T) { left_gradient<T>(call, factors, product, g, b, out); });
  return out.tensor;
}

PADDLE_OPS_ENTRIES(sparse_product) {
  const std::string factors = RowsArguments::schema("left") + RowsArguments::schema("right");
  entries.add<&sparse_product>("sparse_product", "(Tensor left_values, Tensor right_values" +
                                                     factors + ") -> (Tensor, Tensor, Tensor)");
  entries.add<&sparse_product_gradient>("sparse_product_gradient",
                                        "(Tensor grad, Tensor right_values" + factors +
                                            RowsArguments::schema("product") + ") -> Tensor");
}

}  // namespace
}  // namespace paddle_ops
