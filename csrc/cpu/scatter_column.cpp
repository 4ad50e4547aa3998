// A pattern's transpose times one column, without forming the transpose.
//
// The segment loop would fetch each weight from its place in the caller's order, at a cache miss
// apiece. This reads the entries as they are stored, and adds each to its column's sum. Every part
// of the entries has sums of its own, so no two threads meet. They are doubles, because a column's
// terms are added one by one, not in chunks.
#include "ops/scatter_column.h"

#include "cpu/entry_lanes.h"

namespace paddle_ops {
namespace {

// Clearing and adding up a part's sums must not outweigh its entries. Threads play no role here,
// since the parts decide the rounding.
int64_t count_parts(int64_t entries, int64_t columns) {
  constexpr int64_t kFewestParts = 4, kMostParts = 64, kEntriesPerSum = 32;
  const int64_t worthwhile = entries / greater(8 * kChunk, kEntriesPerSum * columns);
  return std::bit_floor<uint64_t>(std::clamp(worthwhile, kFewestParts, kMostParts));
}

template <class T>
struct Scatter {
  using A = Acc<T>;
  static constexpr int N = kEntryLanes<T>;
  Segments segments;
  Indices columns;
  Matrix source;
  const T *weights, *held;
  T* dots;

  // Takes up to kChunk entries. Returns false at the first index that is out of range.
  [[gnu::flatten, gnu::noinline]] bool add_block(double* sums, int64_t begin, int64_t end) const {
    alignas(64) A factors[kChunk + 2 * N];
    const Scatter local = *this;
    const int64_t* offsets = local.segments.offsets;
    for (int64_t s = local.segments.holding(begin).index, first = begin; first < end;
         first = offsets[++s]) {
      spread_factor<2 * N>(factors, first - begin, lesser(offsets[s + 1], end) - begin,
                           local.source.template row<T>(s));
    }
    const auto terms_at = [&]<int M>(Lanes<M>, int64_t e) {
      const auto factor = load<M>(factors + (e - begin));
      return local.weights ? factor * load<M>(local.weights + e) : factor;
    };

    const int32_t* indices = local.columns.data;
    int64_t e = begin;
    for (; e + N <= end; e += N) {
      if (!all_below<N>(indices + e, local.columns.limit)) [[unlikely]]
        return false;
      const IndexPairs<N> targets(indices + e);
      if (local.dots)
        store(local.dots + e, targets.gather(local.held, 1) * load<N>(factors + (e - begin)));
      double terms[N];
      store(terms, terms_at(Lanes<N / 2>{}, e));
      store(terms + N / 2, terms_at(Lanes<N / 2>{}, e + N / 2));
      UNROLL for (int i = 0; i < N; ++i) sums[targets[i]] += terms[i];
    }
    for (; e < end; ++e) {
      const int64_t target = indices[e];
      if (!local.columns.in_range(target)) return false;
      if (local.dots) store(local.dots + e, load<1>(local.held + target) * factors[e - begin]);
      sums[target] += terms_at(Lanes<1>{}, e).part[0];
    }
    return true;
  }
};

template <class T>
void add_up_parts(T* out, const Matrix& sums, bool accumulate) {
  parallel_ranges(sums.width, sums.rows, [&](int64_t begin, int64_t end) {
    Team<double>{}.columns<4>(end - begin, [&]<int N>(Lanes<N>, int64_t c) {
      T* to = out + begin + c;
      Vec<double, N> total{};
      for (int64_t part = 0; part < sums.rows; ++part)
        total = total + load<N>(sums.row<double>(part) + begin + c);
      Acc<T> lanes[N];
      store(lanes, total);
      store(to, accumulate ? load<N>(lanes) + load<N>(to) : load<N>(lanes));
    });
  });
}

}  // namespace

void scatter_column(Call& call, const Gather& gather, const Matrix& out, bool accumulate,
                    const Dots& dots) {
  const Segments& segments = gather.segments;
  call.dispatch([&]<class T>() {
    const Scatter<T> scatter{segments,
                             gather.rows,
                             gather.source,
                             static_cast<const T*>(gather.weights),
                             static_cast<const T*>(dots.held.data),
                             static_cast<T*>(dots.out)};
    const int64_t used = segments.offsets[segments.count], parts = count_parts(used, out.rows);
    const int64_t stride = ceil_div(out.rows, 8) * 8;
    const Matrix sums{call.scratch<double>(parts, stride), parts, out.rows, stride};
    std::atomic<bool> is_valid = true;
    parallel_ranges(parts, 8.0 * used / parts, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        double* own = sums.row<double>(part);
        std::fill_n(own, out.rows, 0.0);
        for (int64_t e = used * part / parts, end = used * (part + 1) / parts; e < end; e += kChunk)
          if (!scatter.add_block(own, e, lesser(e + kChunk, end))) is_valid = false;
      }
    });
    if (!is_valid) Call::validate("indices", scatter.columns, segments.entries);
    if (scatter.dots) std::fill(scatter.dots + used, scatter.dots + segments.entries, T(0));
    add_up_parts(out.row<T>(0), sums, accumulate);
  });
}

}  // namespace paddle_ops
