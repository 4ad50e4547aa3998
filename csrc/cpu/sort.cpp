// Counting and radix sorts on the CPU.
#include "common/sort.h"

#include <algorithm>

namespace paddle_ops {
namespace {

constexpr int kMaxDigitBits = 11;  // Write positions for more buckets would fall out of L1.

// Calls place(i, rank) for every i, ranked stably by bucket_of(i). Fills `starts` if given.
template <class BucketOf, class Place>
void counting_sort(Call& call, int64_t count, int64_t buckets, int64_t* starts, BucketOf bucket_of,
                   Place place) {
  // Every slice has its own counters, which must not outweigh the keys.
  Schedule slices(1 + count / buckets, 4.0 * count);
  slices.tasks = slices.workers;
  const int64_t stride = ceil_div(buckets, 16) * 16;
  int32_t* counters = call.scratch<int32_t>(slices.tasks * stride);
  const auto for_slices = [&](auto f) {
    slices.run([&](int64_t task, int64_t) {
      const auto local = f;
      int32_t* own = counters + task * stride;
      const int64_t end = slices.start(task + 1, count);
      for (int64_t i = slices.start(task, count); i < end; ++i) local(i, own);
    });
  };

  std::fill_n(counters, slices.tasks * stride, 0);
  for_slices([=](int64_t i, int32_t* own) { ++own[bucket_of(i)]; });
  int32_t total = 0;
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    if (starts) starts[bucket] = total;
    for (int64_t task = 0; task < slices.tasks; ++task) {
      total += std::exchange(counters[task * stride + bucket], total);
    }
  }
  for_slices([=](int64_t i, int32_t* own) { place(i, own[bucket_of(i)]++); });
}

template <class Key>
struct Item {
  Key key;
  int32_t position;
};

// Finds the runs of equal keys without a branch on the data.
template <class ItemAt>
int64_t write_runs(int64_t count, ItemAt item_at, int64_t* distinct, int64_t* offsets,
                   int32_t* order) {
  int64_t runs = 0, previous = -1;
  for (int64_t i = 0; i < count; ++i) {
    const auto item = item_at(i);
    order[i] = item.position;
    distinct[runs] = item.key;
    offsets[runs] = i;
    runs += int64_t(item.key) != std::exchange(previous, item.key);
  }
  return runs;
}

template <class Key>
const Item<Key>* radix_sort(Call& call, const int64_t* keys, int64_t count, int bits) {
  // Few keys take more passes with fewer buckets, which are cheaper to clear and add up.
  const int widest = std::clamp<int>(std::bit_width(uint64_t(count)), 4, kMaxDigitBits);
  const int passes = ceil_div(bits, widest), digit = ceil_div(bits, passes);
  const int64_t mask = (1 << digit) - 1;
  Item<Key>*items = call.scratch<Item<Key>>(count), *spare = call.scratch<Item<Key>>(count);
  counting_sort(
      call, count, mask + 1, nullptr, [=](int64_t i) { return keys[i] & mask; },
      [=](int64_t i, int32_t rank) { items[rank] = {Key(keys[i]), int32_t(i)}; });
  for (int shift = digit; shift < bits; shift += digit) {
    counting_sort(
        call, count, mask + 1, nullptr, [=](int64_t i) { return items[i].key >> shift & mask; },
        [=](int64_t i, int32_t rank) { spare[rank] = items[i]; });
    std::swap(items, spare);
  }
  return items;
}

}  // namespace

void group_keys(Call& call, IndexList<int64_t> keys, int64_t count, int64_t* distinct,
                int64_t* offsets, int32_t* order, int64_t* distinct_count) {
  const auto runs_of = [&](const auto* items) {
    return write_runs(count, [=](int64_t i) { return items[i]; }, distinct, offsets, order);
  };
  const auto in_place = [=](int64_t i) { return Item<int64_t>{keys.data[i], int32_t(i)}; };
  const int bits = std::bit_width(uint64_t(keys.limit - 1));
  const int64_t runs = std::is_sorted(keys.data, keys.data + count)
                           ? write_runs(count, in_place, distinct, offsets, order)
                       : bits <= 32 ? runs_of(radix_sort<uint32_t>(call, keys.data, count, bits))
                                    : runs_of(radix_sort<int64_t>(call, keys.data, count, bits));
  std::fill(distinct + runs, distinct + count, keys.limit);
  std::fill(offsets + runs, offsets + count + 1, count);
  *distinct_count = runs;
}

void compress_keys(Call& call, Indices major, const int32_t* minor, int64_t count, int64_t* offsets,
                   int32_t* indices, int32_t* order) {
  counting_sort(
      call, count, major.limit, offsets, [=](int64_t i) { return major.data[i]; },
      [=](int64_t i, int32_t rank) { order[rank] = i; });
  parallel_ranges(count, 4, [=](int64_t begin, int64_t end) {
    for (int64_t e = begin; e < end; ++e) indices[e] = minor[order[e]];
  });
}

}  // namespace paddle_ops
