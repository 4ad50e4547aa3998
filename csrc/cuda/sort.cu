// Grouping of integer keys on CUDA, on CUB's radix sort. Nothing here waits for the device.
#include <thrust/iterator/counting_iterator.h>

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "backend/call.h"
#include "core/sort.h"

namespace paddle_ops {
namespace {

// CUB is called twice: first for the size of its scratch, then to work.
template <class Algorithm>
void run_cub(Call& call, Algorithm algorithm) {
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  check_cuda(algorithm(call.scratch<char>(bytes + 1), bytes));
}

template <class Index, class Key>
struct NumberKeys {
  IndexList<Index> keys;
  const int32_t* labels;
  Key* narrowed;
  int32_t* positions;

  KERNEL_INLINE void operator()(int64_t i, int64_t) const {
    narrowed[i] = keys[i];
    positions[i] = labels ? labels[i] : i;
  }
};

// Sorts only the bits that the limit needs. Returns the sorted keys.
template <class Key, class Index>
const Key* sort_keys(Call& call, IndexList<Index> keys, const int32_t* labels, int count,
                     int32_t* order) {
  if (count == 0) return nullptr;
  Key *unsorted = call.scratch<Key>(count), *sorted = call.scratch<Key>(count);
  int32_t* positions = call.scratch<int32_t>(count);
  call.for_items(count, NumberKeys<Index, Key>{keys, labels, unsorted, positions});
  const int bits = std::bit_width(uint64_t(greater<int64_t>(keys.limit - 1, 1)));
  run_cub(call, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, unsorted, sorted, positions, order,
                                           count, 0, bits, call.stream());
  });
  return sorted;
}

template <class Key>
struct StartsRun {
  const Key* sorted;

  SHARED_INLINE bool operator()(int64_t i) const { return i == 0 || sorted[i] != sorted[i - 1]; }
};

template <class Key>
struct FinishRuns {
  const Key* sorted;
  const int64_t* runs;
  int64_t count, limit;
  int64_t *distinct, *offsets;

  KERNEL_INLINE void operator()(int64_t i, int64_t) const {
    if (i >= *runs) offsets[i] = count;
    if (i < count) distinct[i] = i < *runs ? int64_t(sorted[offsets[i]]) : limit;
  }
};

struct FinishSegments {
  const uint32_t* sorted;
  const int32_t *minor, *order;
  int64_t count, boundaries;
  int64_t* offsets;
  int32_t* indices;

  KERNEL_INLINE void operator()(int64_t i, int64_t) const {
    if (i < count) indices[i] = minor[order[i]];
    if (i < boundaries)
      offsets[i] = first_where(0, count, [&](int64_t e) { return sorted[e] >= i; });
  }
};

}  // namespace

template <class Index>
void group_keys(Call& call, IndexList<Index> keys, const int32_t* labels, int64_t count,
                int64_t* distinct, int64_t* offsets, int32_t* order, int64_t* distinct_count) {
  const auto find_runs = [&]<class Key>(const Key* sorted) {
    run_cub(call, [&](void* scratch, size_t& bytes) {
      return cub::DeviceSelect::If(scratch, bytes, thrust::counting_iterator<int64_t>(0), offsets,
                                   distinct_count, count, StartsRun<Key>{sorted}, call.stream());
    });
    call.for_items(count + 1,
                   FinishRuns<Key>{sorted, distinct_count, count, keys.limit, distinct, offsets});
  };
  if (keys.limit <= int64_t(1) << 32)
    return find_runs(sort_keys<uint32_t>(call, keys, labels, count, order));
  find_runs(sort_keys<uint64_t>(call, keys, labels, count, order));
}

template void group_keys(Call&, IndexList<int32_t>, const int32_t*, int64_t, int64_t*, int64_t*,
                         int32_t*, int64_t*);
template void group_keys(Call&, IndexList<int64_t>, const int32_t*, int64_t, int64_t*, int64_t*,
                         int32_t*, int64_t*);

void compress_keys(Call& call, Indices major, const int32_t* minor, int64_t count, int64_t* offsets,
                   int32_t* indices, int32_t* order) {
  const uint32_t* sorted = sort_keys<uint32_t>(call, major, nullptr, count, order);
  call.for_items(greater(count, major.limit),
                 FinishSegments{sorted, minor, order, count, major.limit, offsets, indices});
}

}  // namespace paddle_ops
