// alpha * x + beta * encoding, with the sinusoids assembled from small tables.
#pragma once

#include "ops/row_steps.h"

namespace paddle_ops {

// A position is four digits in base 256. For digit d, row 2 * d of the table's first level holds
// the encoding of position d, and row 2 * d + 1 the same a quarter turn on. Later levels hold the
// sine and cosine of the angle that their digit adds. sequence/position_encoding.py builds it.
inline constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kLevels = 4;

template <class T>
struct EncodeRows {
  using A = Acc<T>;
  Segments segments;
  Matrix out, x, table;
  IndexList<int64_t> starts;
  int64_t start;
  A alpha, beta;

  template <int N>
  KERNEL_INLINE Vec<A, N> encoding(uint32_t position, int64_t c) const {
    const auto entry = [&](int level, int side) {
      return load<N>(table.row<A>(2 * (level * kDigits + position % kDigits) + side) + c);
    };
    Vec<A, N> value = entry(0, 0);
    if (position < kDigits) return value;
    Vec<A, N> ahead = entry(0, 1);
    for (int level = 1; (position >>= kDigitBits) != 0; ++level) {
      const Vec<A, N> sine = entry(level, 0), cosine = entry(level, 1);
      const Vec<A, N> turned = value * cosine + ahead * sine;
      ahead = ahead * cosine - value * sine;
      value = turned;
    }
    return value;
  }

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    segments.for_entries(team, begin, end, [&](int64_t row, const Segment& sequence) {
      const uint32_t position = row - sequence.begin + (starts ? starts[sequence.index] : start);
      T* to = out.row<T>(row);
      team.template read<2>(
          x.row<T>(row), x.width, [&]<int N>(int64_t c, const Vec<A, N>& value) LAMBDA_INLINE {
            const Vec<A, N> scaled = value * alpha;
            store_result(out, to + c, table ? scaled + encoding<N>(position, c) * beta : scaled);
          });
    });
  }
};

// Without a table this is alpha * x, which is the operator's own derivative.
inline Tensor position_encoding(const Tensor& x, const Tensor& offsets, const OptionalTensor& table,
                                const OptionalTensor& starts, int64_t start, double alpha,
                                double beta) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Result result = call.result(sizes_of(x));
  const Matrix sinusoids =
      call.input("table", table, {2 * kLevels * kDigits, rows.width, call.accumulator_dtype()});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  require(0 <= start && start <= kMaxIndex, "start is ", start, ", expected a value in [0, 2^31)");
  require(segments.longest <= kMaxIndex, "a sequence may have at most ", kMaxIndex, " rows");
  const auto firsts = starts
                          ? call.indices<int64_t>("start", *starts, segments.count, kMaxIndex + 1)
                          : IndexList<int64_t>{};
  call.dispatch([&]<class T>() {
    call.for_rows<T>({rows.rows, rows.width, 1, kStrip},
                     EncodeRows<T>{segments, result, rows, sinusoids, firsts, start, Acc<T>(alpha),
                                   Acc<T>(beta)});
  });
  return result.tensor;
}

PADDLE_OPS_ENTRIES(position_encoding) {
  entries.add<&position_encoding>("position_encoding",
                                  "(Tensor x, Tensor offsets, Tensor? table, Tensor? starts, "
                                  "int start, float alpha, float beta) -> Tensor");
}

}  // namespace paddle_ops
