// CUB's device-wide calls as serial loops, with the two-phase temporary-storage protocol.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "api.h"
#include "cccl.h"

namespace cuda_on_cpu {

template <class Iterator>
using ValueOf = std::remove_cvref_t<decltype(std::declval<Iterator>()[0])>;

inline Kernel cub_calls{"cub (device-wide calls)"};

// With null storage, reports a size. Otherwise checks the size, overwrites the storage and runs
// `work`.
template <class Work>
cudaError_t two_phase(void* temp, size_t& bytes, int64_t n, size_t bytes_per_item, Work work) {
  if (n < 0) fail("CUB: negative item count");
  const size_t needed = 255 + n * bytes_per_item;
  if (!temp) return bytes = needed, cudaSuccess;
  if (bytes < needed)
    fail("CUB: temporary storage is smaller than the size query for this call reports");
  std::memset(temp, kPoison, needed);
  ++cub_calls.launches;
  return work(), cudaSuccess;
}

// The key's bits in the order that a radix sort sees them.
template <class Key>
uint64_t radix(Key key, int begin_bit, int end_bit) {
  const uint64_t sign = uint64_t{1} << (8 * sizeof(Key) - 1);
  uint64_t bits = to_bits(key);
  if constexpr (!std::is_integral_v<Key>)
    bits = bits > sign ? ~bits : bits | sign;
  else if constexpr (std::is_signed_v<Key>)
    bits ^= sign;
  return end_bit == begin_bit ? 0 : bits << (64 - end_bit) >> (64 - end_bit + begin_bit);
}

template <class K, class V>
cudaError_t radix_sort(void* temp, size_t& bytes, const K* keys, K* keys_out, const V* values,
                       V* values_out, int64_t n, int begin_bit, int end_bit, bool descending) {
  return two_phase(temp, bytes, n, sizeof(K) + sizeof(V), [&] {
    if (begin_bit < 0 || begin_bit > end_bit || end_bit > int(8 * sizeof(K)))
      fail("CUB: bad bit range");
    const auto overlap = [&](auto* a, auto* b) { return a && a < b + n && b < a + n; };
    if (overlap(keys, keys_out) || overlap(values, values_out))
      fail("CUB: a radix sort cannot run in place");
    std::vector<std::pair<uint64_t, int64_t>> order(
        n);  // Ties keep their positions: the sort is stable.
    for (int64_t i = 0; i < n; ++i)
      order[i] = {radix(keys[i], begin_bit, end_bit) ^ -uint64_t{descending}, i};
    std::sort(order.begin(), order.end());
    for (int64_t i = 0; i < n; ++i) {
      keys_out[i] = keys[order[i].second];
      if (values) values_out[i] = values[order[i].second];
    }
  });
}

}  // namespace cuda_on_cpu

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current = nullptr, T* alternate = nullptr) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
  T* d_buffers[2];
  int selector = 0;
};

#define CUDA_ON_CPU_BITS int begin_bit = 0, int end_bit = 8 * sizeof(K), cudaStream_t = nullptr
#define CUDA_ON_CPU_SORTS(suffix, descending)                                                      \
  template <class K, class V>                                                                      \
  static cudaError_t SortPairs##suffix(void* temp, size_t& bytes, const K* keys, K* keys_out,      \
                                       const V* values, V* values_out, int64_t n,                  \
                                       CUDA_ON_CPU_BITS) {                                         \
    return cuda_on_cpu::radix_sort(temp, bytes, keys, keys_out, values, values_out, n, begin_bit,  \
                                   end_bit, descending);                                           \
  }                                                                                                \
  template <class K, class V>                                                                      \
  static cudaError_t SortPairs##suffix(void* temp, size_t& bytes, DoubleBuffer<K>& keys,           \
                                       DoubleBuffer<V>& values, int64_t n, CUDA_ON_CPU_BITS) {     \
    if (temp) keys.selector ^= 1, values.selector ^= 1;                                            \
    return SortPairs##suffix(temp, bytes, keys.Alternate(), keys.Current(), values.Alternate(),    \
                             values.Current(), n, begin_bit, end_bit);                             \
  }                                                                                                \
  template <class K>                                                                               \
  static cudaError_t SortKeys##suffix(void* temp, size_t& bytes, const K* keys, K* keys_out,       \
                                      int64_t n, CUDA_ON_CPU_BITS) {                               \
    return SortPairs##suffix<K, char>(temp, bytes, keys, keys_out, nullptr, nullptr, n, begin_bit, \
                                      end_bit);                                                    \
  }                                                                                                \
  template <class K>                                                                               \
  static cudaError_t SortKeys##suffix(void* temp, size_t& bytes, DoubleBuffer<K>& keys, int64_t n, \
                                      CUDA_ON_CPU_BITS) {                                          \
    DoubleBuffer<char> none;                                                                       \
    return SortPairs##suffix(temp, bytes, keys, none, n, begin_bit, end_bit);                      \
  }
struct DeviceRadixSort {
  CUDA_ON_CPU_SORTS(, false)
  CUDA_ON_CPU_SORTS(Descending, true)
};
#undef CUDA_ON_CPU_SORTS
#undef CUDA_ON_CPU_BITS

// As in CUB, a scan accumulates in the type of its input, however wide its output is.
struct DeviceScan {
  template <class In, class Out, class Op, class T>
  static cudaError_t ExclusiveScan(void* temp, size_t& bytes, In in, Out out, Op op, T first,
                                   int64_t n, cudaStream_t = nullptr) {
    return cuda_on_cpu::two_phase(temp, bytes, n, 1, [&] {
      std::decay_t<decltype(op(first, in[0]))> total = first;
      for (int64_t i = 0; i < n; ++i) out[i] = std::exchange(total, op(total, in[i]));
    });
  }
  template <class In, class Out, class Op>
  static cudaError_t InclusiveScan(void* temp, size_t& bytes, In in, Out out, Op op, int64_t n,
                                   cudaStream_t = nullptr) {
    return cuda_on_cpu::two_phase(temp, bytes, n, 1, [&] {
      std::decay_t<decltype(op(in[0], in[0]))> total{};
      for (int64_t i = 0; i < n; ++i) out[i] = total = i ? op(total, in[i]) : in[0];
    });
  }
  template <class In, class Out>
  static cudaError_t ExclusiveSum(void* temp, size_t& bytes, In in, Out out, int64_t n,
                                  cudaStream_t = nullptr) {
    return ExclusiveScan(temp, bytes, in, out, std::plus<>(), cuda_on_cpu::ValueOf<In>(), n);
  }
  template <class In, class Out>
  static cudaError_t InclusiveSum(void* temp, size_t& bytes, In in, Out out, int64_t n,
                                  cudaStream_t = nullptr) {
    return InclusiveScan(temp, bytes, in, out, std::plus<>(), n);
  }
  template <class Data>
  static cudaError_t ExclusiveSum(void* temp, size_t& bytes, Data data, int64_t n,
                                  cudaStream_t = nullptr) {
    return ExclusiveSum(temp, bytes, data, data, n);
  }
  template <class Data>
  static cudaError_t InclusiveSum(void* temp, size_t& bytes, Data data, int64_t n,
                                  cudaStream_t = nullptr) {
    return InclusiveSum(temp, bytes, data, data, n);
  }
};

struct DeviceRunLengthEncode {
  template <class In, class Unique, class Counts, class Runs>
  static cudaError_t Encode(void* temp, size_t& bytes, In in, Unique unique, Counts counts,
                            Runs runs, int64_t n, cudaStream_t = nullptr) {
    return cuda_on_cpu::two_phase(temp, bytes, n, 1, [&] {
      int64_t run = 0;
      for (int64_t begin = 0, end = 0; begin < n; begin = end, ++run) {
        while (++end < n && in[end] == in[begin]) {
        }
        unique[run] = in[begin];
        counts[run] = end - begin;
      }
      runs[0] = run;
    });
  }
};

struct DeviceSelect {
  template <class In, class Flags, class Out, class Count>
  static cudaError_t Flagged(void* temp, size_t& bytes, In in, Flags flags, Out out, Count count,
                             int64_t n, cudaStream_t = nullptr) {
    return cuda_on_cpu::two_phase(temp, bytes, n, 1, [&] {
      int64_t kept = 0;
      for (int64_t i = 0; i < n; ++i)
        if (flags[i]) out[kept++] = in[i];
      count[0] = kept;
    });
  }
  template <class In, class Out, class Count, class Keep>
  static cudaError_t If(void* temp, size_t& bytes, In in, Out out, Count count, int64_t n,
                        Keep keep, cudaStream_t = nullptr) {
    return Flagged(temp, bytes, in, thrust::make_transform_iterator(in, keep), out, count, n);
  }
  template <class In, class Out, class Count>
  static cudaError_t Unique(void* temp, size_t& bytes, In in, Out out, Count count, int64_t n,
                            cudaStream_t = nullptr) {
    const auto starts_run = [&](int64_t i) { return i == 0 || !(in[i] == in[i - 1]); };
    const thrust::transform_iterator flags(thrust::counting_iterator<int64_t>(0), starts_run);
    return Flagged(temp, bytes, in, flags, out, count, n);
  }
};

struct DeviceReduce {
  template <class In, class Out, class Op, class T>
  static cudaError_t Reduce(void* temp, size_t& bytes, In in, Out out, int64_t n, Op op, T first,
                            cudaStream_t = nullptr) {
    return cuda_on_cpu::two_phase(temp, bytes, n, 1, [&] {
      std::decay_t<decltype(op(first, in[0]))> total = first;
      for (int64_t i = 0; i < n; ++i) total = op(total, in[i]);
      out[0] = total;
    });
  }
  template <class In, class Out>
  static cudaError_t Sum(void* temp, size_t& bytes, In in, Out out, int64_t n,
                         cudaStream_t = nullptr) {
    return Reduce(temp, bytes, in, out, n, std::plus<>(), cuda_on_cpu::ValueOf<Out>());
  }
  template <class In, class Out, class Limits = std::numeric_limits<cuda_on_cpu::ValueOf<In>>>
  static cudaError_t Min(void* temp, size_t& bytes, In in, Out out, int64_t n,
                         cudaStream_t = nullptr) {
    return Reduce(temp, bytes, in, out, n, cuda_on_cpu::Min(), Limits::max());
  }
  template <class In, class Out, class Limits = std::numeric_limits<cuda_on_cpu::ValueOf<In>>>
  static cudaError_t Max(void* temp, size_t& bytes, In in, Out out, int64_t n,
                         cudaStream_t = nullptr) {
    return Reduce(temp, bytes, in, out, n, cuda_on_cpu::Max(), Limits::lowest());
  }
};

}  // namespace cub
