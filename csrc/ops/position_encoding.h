// alpha * x + beta * encoding, with the sinusoids assembled from small tables.
#pragma once

#include "backend/row_tiles.h"
#include "ops/window.h"

namespace paddle_ops {

// A position is four digits in base 256. For digit d, row 2 * d of the table's first level holds
// the encoding of position d, and row 2 * d + 1 the same a quarter turn on. Later levels hold the
// sine and cosine of the angle that their digit adds. sequence/position_encoding.py builds it.
inline constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kLevels = 4;

template <class A>
struct DigitTable {
  static constexpr int64_t kRows = 2 * kLevels * kDigits;
  Matrix table;

  template <int N>
  KERNEL_INLINE Vec<A, N> entry(int level, uint32_t digits, int side, int64_t c) const {
    return load<N>(table.row<A>(2 * (level * kDigits + digits % kDigits) + side) + c);
  }

  // What `finish` needs for any position. It can be loaded before the position is looked at.
  template <int N>
  KERNEL_INLINE Vec<A, N> begin(uint32_t position, int64_t c) const {
    return entry<N>(0, position, 0, c);
  }

  template <int N>
  KERNEL_INLINE Vec<A, N> finish(Vec<A, N> value, uint32_t position, int64_t c) const {
    if (position < kDigits) return value;
    Vec<A, N> ahead = entry<N>(0, position, 1, c);
    for (int level = 1; (position >>= kDigitBits) != 0; ++level) {
      const Vec<A, N> sine = entry<N>(level, position, 0, c);
      const Vec<A, N> cosine = entry<N>(level, position, 1, c);
      const Vec<A, N> turned = value * cosine + ahead * sine;
      ahead = ahead * cosine - value * sine;
      value = turned;
    }
    return value;
  }
};

// For rows so wide that such a table would dwarf a short batch. Column c holds the cosine of
// `position * table[0][c] + table[1][c]` whole turns, and this table is float64.
template <class A>
struct TurnTable {
  static constexpr int64_t kRows = 2;
  Matrix table;

  // An angle in [-pi / 2, pi / 2] whose sine is that cosine.
  template <int N>
  KERNEL_INLINE Vec<A, N> begin(uint32_t position, int64_t c) const {
    constexpr double kRounder = 0x1.8p52, kTurn = 6.283185307179586;
    const Vec<double, N> turns =
        multiply_add(load<N>(table.row<double>(0) + c), splat<N>(double(position)),
                     load<N>(table.row<double>(1) + c));
    const Vec<double, N> rest = turns - (turns + kRounder - kRounder);
    alignas(16) A angles[N];
    store(angles, map([](auto r) { return 0.25 - (r < 0 ? -r : r); }, rest) * kTurn);
    return load<N>(angles);
  }

  template <int N>
  KERNEL_INLINE Vec<A, N> finish(Vec<A, N> angle, uint32_t, int64_t) const {
    constexpr int kDegree = sizeof(A) == 8 ? 21 : 13;
    double coefficient = 1;
    UNROLL for (int k = 2; k < kDegree; k += 2) coefficient /= -k * (k + 1);
    const Vec<A, N> square = angle * angle;
    Vec<A, N> sum = splat<N>(A(coefficient));
    UNROLL for (int k = kDegree - 1; k > 2; k -= 2) {
      sum = multiply_add(sum, square, splat<N>(A(coefficient *= -k * (k + 1))));
    }
    return multiply_add(sum * square, angle, angle);
  }
};

template <class T, class Sinusoids>
struct EncodeRows {
  using A = Acc<T>;
  static constexpr int kBatch = kInFlight<4>;
  Segments segments;
  Matrix out, x;
  Sinusoids sinusoids;
  IndexList<int64_t> starts;
  int64_t start;
  A alpha, beta;

  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam& team, int64_t begin, int64_t end) const {
    Segment sequence;
    for (int64_t first = begin; first < end; first += kBatch) {
      uint32_t positions[kBatch];
      const int count = lesser<int64_t>(kBatch, end - first);
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (i == count) break;
        sequence = segments.advance(sequence, first + i, team);
        positions[i] = first + i - sequence.begin + (starts ? starts[sequence.index] : start);
      }
      team.template columns<2>(x.width, [&]<int N>(Lanes<N>, int64_t c) LAMBDA_INLINE {
        encode<N>(first, count, positions, c);
      });
    }
  }

  template <int N>
  KERNEL_INLINE void encode(int64_t first, int count, const uint32_t (&positions)[kBatch],
                            int64_t c) const {
    Fetched<T, N> rows[kBatch];
    Vec<A, N> begun[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (i < count) rows[i] = Fetched<T, N>::at(x.row<T>(first + i) + c);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (i < count && sinusoids.table) begun[i] = sinusoids.template begin<N>(positions[i], c);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (i == count) break;
      Vec<A, N> value = rows[i].value() * alpha;
      if (sinusoids.table)
        value = multiply_add(sinusoids.finish(begun[i], positions[i], c), splat<N>(beta), value);
      store_result(out, out.row<T>(first + i) + c, value);
    }
  }
};

// Without a table this is alpha * x, which is the operator's own derivative.
inline Tensor position_encoding(const Tensor& x, const Tensor& offsets, const OptionalTensor& table,
                                const OptionalTensor& starts, int64_t start, double alpha,
                                double beta) {
  Call call(x);
  const Matrix rows = call.input("x", x);
  const Result result = call.result(sizes_of(x));
  const bool has_turns = table && sizes_of(*table)[0] == TurnTable<double>::kRows;
  const Matrix sinusoids =
      call.input("table", table,
                 {has_turns ? TurnTable<double>::kRows : DigitTable<double>::kRows, rows.width,
                  has_turns ? ScalarType::Double : call.accumulator_dtype()});
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  require(0 <= start && start <= kMaxIndex, "start is ", start, ", expected a value in [0, 2^31)");
  require(segments.longest <= kMaxIndex, "a sequence may have at most ", kMaxIndex, " rows");
  const auto firsts = starts
                          ? call.indices<int64_t>("start", *starts, segments.count, kMaxIndex + 1)
                          : IndexList<int64_t>{};
  call.dispatch([&]<class T>() {
    const auto run = [&]<class Sinusoids>(Sinusoids from) {
      call.for_rows<T>({rows.rows, rows.width, 1, team_strip("encode_strip", 16)},
                       EncodeRows<T, Sinusoids>{segments, result, rows, from, firsts, start,
                                                Acc<T>(alpha), Acc<T>(beta)});
    };
    has_turns ? run(TurnTable<Acc<T>>{sinusoids}) : run(DigitTable<Acc<T>>{sinusoids});
  });
  return result.tensor;
}

PADDLE_OPS_ENTRIES(position_encoding) {
  entries.add<&position_encoding>("position_encoding",
                                  "(Tensor x, Tensor offsets, Tensor? table, Tensor? starts, "
                                  "int start, float alpha, float beta) -> Tensor");
}

}  // namespace paddle_ops
