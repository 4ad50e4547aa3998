// A linear layer's products, a tile of samples at a time.
//
// SIMD lanes must lie across samples, so the batch has to be transposed. Each thread does that for
// one tile, which then stays in its cache. What belongs to the segments passes through a small
// block.
#include "ops/sample_tiles.h"

#include <numeric>

#include "cpu/prefetch.h"

namespace paddle_ops {
namespace {

// The registers that a feature's samples fill. With more, less of a tile stays in L1; with fewer,
// each addition waits for the one before.
constexpr int kParts = 4;
template <class A>
constexpr int kSamples = kParts * kRegisterLanes<A>;
constexpr int kBlockFeatures = 16;
// Dots are summed over this many groups of tiles, whatever the number of threads.
constexpr int64_t kDotGroups = 4;

template <class A>
using Full = Register<A, kRegisterLanes<A>>;

// Swaps the lanes of `a` that have the bit kBit with those of `b` that lack it.
template <int kBit, int N, class R>
KERNEL_INLINE void exchange(R& a, R& b) {
  [&]<int... I>(std::integer_sequence<int, I...>) LAMBDA_INLINE {
    const R low = __builtin_shufflevector(a, b, (I & kBit ? N + I - kBit : I)...);
    b = __builtin_shufflevector(a, b, (I & kBit ? N + I : I + kBit)...);
    a = low;
  }(std::make_integer_sequence<int, N>());
}

template <int N, int kBit = N / 2, class R>
KERNEL_INLINE void transpose_registers(R* rows) {
  UNROLL for (int i = 0; i < N; ++i) {
    if (!(i & kBit)) exchange<kBit, N>(rows[i], rows[i + kBit]);
  }
  if constexpr (kBit > 1) transpose_registers<N, kBit / 2>(rows);
}

// Leaves the sum of the lanes of rows[i] in lane i of rows[0].
template <int N, int kBit = N / 2, class R>
KERNEL_INLINE void sum_registers(R* rows) {
  UNROLL for (int i = 0; i < kBit; ++i) {
    exchange<kBit, N>(rows[i], rows[i + kBit]);
    rows[i] += rows[i + kBit];
  }
  if constexpr (kBit > 1) sum_registers<N, kBit / 2>(rows);
}

// to[j, i] = from[i, j], converted.
template <class To, class From>
[[gnu::noinline]] void turn(To* to, int64_t to_stride, const From* from, int64_t from_stride,
                            int64_t rows, int64_t columns) {
  using A = Acc<From>;
  constexpr int N = kRegisterLanes<A>;
  const int64_t whole_rows = rows / N * N, whole_columns = columns / N * N;
  for (int64_t i = 0; i < whole_rows; i += N) {
    for (int64_t j = 0; j < whole_columns; j += N) {
      Full<A> square[N];
      UNROLL for (int k = 0; k < N; ++k) square[k] =
          load<N>(from + (i + k) * from_stride + j).part[0];
      transpose_registers<N>(square);
      UNROLL for (int k = 0; k < N; ++k) store(to + (j + k) * to_stride + i, Vec<A, N>{square[k]});
    }
  }
  for (int64_t i = whole_columns < columns ? 0 : whole_rows; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      store(to + j * to_stride + i, load<1>(from + i * from_stride + j));
  }
}

// Missing samples are zeros, which add nothing to the dots.
template <class T, class A>
void fill_tile(A* tile, const Matrix& batch, int64_t sample, int64_t feature, int64_t features) {
  const int64_t samples = lesser<int64_t>(kSamples<A>, batch.rows - sample);
  if (samples < kSamples<A>) std::fill_n(tile, features * kSamples<A>, A(0));
  turn(tile, kSamples<A>, batch.row<T>(sample) + feature, batch.stride, samples, features);
}

// A block's rows are too many and too short for the processor to fetch them ahead by itself.
template <class T>
void prefetch_block(const Matrix& batch, int64_t sample, int64_t samples, int64_t feature) {
  for (int64_t i = sample; i < sample + samples; ++i)
    prefetch<kBlockFeatures * sizeof(T), Prefetch::kToL2>(batch.row<T>(i), feature);
}

// The segments of one block, against one tile.
template <class A>
struct Block {
  const int64_t* offsets;
  int64_t segments;
  const int32_t* indices;
  const A *weights, *bias, *tile, *held;
  A *sums, *dots;
};

template <class A>
void add_totals(A* dots, Full<A>* products, int64_t count) {
  constexpr int N = kRegisterLanes<A>;
  int64_t i = 0;
  for (; i + N <= count; i += N) {
    Full<A> rows[N];
    UNROLL for (int k = 0; k < N; ++k) rows[k] = products[i + k];
    sum_registers<N>(rows);
    simd::write(dots + i, simd::read<Full<A>>(dots + i) + rows[0]);
  }
  for (i = count / N * N; i < count; ++i) dots[i] += sum_lanes(Vec<A, N>{products[i]});
}

template <class A, bool kSums, bool kDots>
[[gnu::noinline]] void sweep(const Block<A> block) {
  using R = Full<A>;
  constexpr int N = kRegisterLanes<A>, kWaiting = 64;
  // Summing the lanes of N registers together takes a third of the shuffles.
  R products[kWaiting];
  int64_t waiting = 0, e = block.offsets[0];
  for (int64_t s = 0; s < block.segments; ++s) {
    R sums[kParts] = {}, own[kParts];
    if constexpr (kDots) {
      UNROLL for (int i = 0; i < kParts; ++i) own[i] =
          simd::read<R>(block.held + s * kSamples<A> + i * N);
    }
    for (const int64_t end = block.offsets[s + 1]; e < end;) {
      for (const int64_t stop = kDots ? lesser(end, e + kWaiting - waiting) : end; e < stop; ++e) {
        const A* row = in_register(block.tile + int64_t(block.indices[e]) * kSamples<A>);
        const R weight = kSums ? block.weights[e] - R{} : R{};
        R product;
        UNROLL for (int i = 0; i < kParts; ++i) {
          R x = simd::read<R>(row + i * N);
          if constexpr (kSums && kDots) x = in_register(Vec<A, N>{x}).part[0];
          if constexpr (kSums) sums[i] += x * weight;
          if constexpr (kDots) product = i == 0 ? x * own[i] : x * own[i] + product;
        }
        if constexpr (kDots) products[waiting++] = product;
      }
      if (kDots && waiting == kWaiting) {
        add_totals(block.dots + e - kWaiting, products, kWaiting);
        waiting = 0;
      }
    }
    if constexpr (kSums) {
      const A bias = block.bias ? block.bias[s] : A(-0.0);
      UNROLL for (int i = 0; i < kParts; ++i)
          simd::write(block.sums + s * kSamples<A> + i * N, sums[i] + bias);
    }
  }
  if constexpr (kDots) add_totals(block.dots + e - waiting, products, waiting);
}

// `count` numbers in the accumulator's dtype, taken in `order`.
template <class T>
const Acc<T>* widened(Call& call, const void* numbers, int64_t count, const Indices& order) {
  const T* given = static_cast<const T*>(numbers);
  if (!given) return nullptr;
  if constexpr (std::is_same_v<T, Acc<T>>) {
    if (!order) return given;
  }
  Acc<T>* wide = call.scratch<Acc<T>>(count);
  parallel_ranges(count, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) wide[i] = load<1>(given + order[i]).part[0];
  });
  return wide;
}

template <class T>
void multiply(Call& call, const SampleProducts& job) {
  using A = Acc<T>;
  const Segments& segments = job.lists.segments;
  const int64_t entries = segments.entries, features = job.source.width;
  const int64_t tiles = ceil_div(job.source.rows, kSamples<A>);
  const int64_t groups = job.dots ? lesser(tiles, kDotGroups) : tiles;
  const A* weights = widened<T>(call, job.values, entries, job.lists.order);
  const A* bias = widened<T>(call, job.bias, segments.count, {});
  A* dots = job.dots ? call.scratch<A>(groups, entries) : nullptr;
  const auto sweep_block = !job.dots  ? sweep<A, true, false>
                           : job.sums ? sweep<A, true, true>
                                      : sweep<A, false, true>;

  // With few groups, threads also share out the segments, although each then fills the same tile.
  const int64_t threads = torch::stable::get_num_threads();
  const int64_t wanted = groups >= 4 * threads ? 1 : threads / std::gcd(groups, threads);
  const int64_t parts = std::clamp<int64_t>(entries / (4 * features), 1, wanted);
  const int64_t blocks = ceil_div(segments.count, kBlockFeatures);
  const auto start_of = [&](int64_t part) {
    if (part == parts) return segments.count;
    const auto reached = [&](int64_t b) {
      return segments.offsets[b * kBlockFeatures] >= entries * part / parts;
    };
    return lesser(first_where(0, blocks, reached) * kBlockFeatures, segments.count);
  };

  const Schedule schedule(groups * parts, double(entries) * job.source.rows);
  A* all_tiles = call.scratch<A>(schedule.workers * features, kSamples<A>);
  const auto work_on = [&](int64_t group, int64_t part, A* tile) {
    alignas(64) A held[kBlockFeatures * kSamples<A>], sums[kBlockFeatures * kSamples<A>];
    const int64_t first = start_of(part), last = start_of(part + 1);
    A* own_dots = dots ? dots + group * entries : nullptr;
    if (dots) {
      const int64_t end = part + 1 == parts ? entries : segments.offsets[last];
      std::fill(own_dots + segments.offsets[first], own_dots + end, A(0));
    }
    for (int64_t t = tiles * group / groups; t < tiles * (group + 1) / groups; ++t) {
      const int64_t sample = t * kSamples<A>;
      const int64_t samples = lesser<int64_t>(kSamples<A>, job.source.rows - sample);
      fill_tile<T>(tile, job.source, sample, 0, features);
      for (int64_t s = first; s < last; s += kBlockFeatures) {
        const int64_t count = lesser<int64_t>(kBlockFeatures, last - s);
        if (dots) fill_tile<T>(held, job.held, sample, s, count);
        if (dots) prefetch_block<T>(job.held, sample, samples, s + count);
        if (job.sums) prefetch_block<T>(job.sums, sample, samples, s);
        sweep_block({segments.offsets + s, count, job.lists.indices.data, weights,
                     bias ? bias + s : nullptr, tile, held, sums, own_dots});
        if (job.sums)
          turn(job.sums.row<T>(sample) + s, job.sums.stride, sums, kSamples<A>, count, samples);
      }
    }
  };
  schedule.run([&](int64_t task, int64_t worker) {
    const int64_t end = schedule.start(task + 1, groups * parts);
    for (int64_t item = schedule.start(task, groups * parts); item < end; ++item)
      work_on(item / parts, item % parts, all_tiles + worker * features * kSamples<A>);
  });
  if (!job.dots) return;

  T* totals = static_cast<T*>(job.dots);
  if (job.lists.order) std::fill_n(totals, entries, T(0));  // An order may repeat an entry.
  parallel_ranges(entries, groups, [&](int64_t begin, int64_t end) {
    for (int64_t e = begin; e < end; ++e) {
      A total = 0;
      for (int64_t group = 0; group < groups; ++group) total += dots[group * entries + e];
      store(totals + job.lists.order[e], Vec<A, 1>{total});
    }
  });
}

}  // namespace

void multiply_in_tiles(Call& call, const SampleProducts& products) {
  call.dispatch([&]<class T>() { multiply<T>(call, products); });
}

}  // namespace paddle_ops
