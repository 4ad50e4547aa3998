// Counting and radix sorts on the CPU.
#include "common/sort.h"

#include <algorithm>
#include <numeric>

namespace paddle_ops {
namespace {

constexpr int kDigitBits = 8;    // More write positions than this many bits make would thrash L1.
constexpr int kBucketBits = 11;  // A bucket of about this many bits of keys is sorted within L1.

// Calls place(i, rank) for every i, ranked stably by bucket_of(i). Fills `starts[bucket]`.
template <class BucketOf, class Place>
void counting_sort(Call& call, int64_t count, int64_t buckets, int64_t* starts, BucketOf bucket_of,
                   Place place) {
  // Every slice has its own counters, which must not outweigh the keys.
  Schedule slices(1 + count / buckets, 4.0 * count);
  slices.tasks = slices.workers;
  const int64_t stride = ceil_div(buckets, 16) * 16;
  int32_t* counters = call.scratch<int32_t>(slices.tasks, stride);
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
    starts[bucket] = total;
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

struct Runs {
  int64_t *distinct, *offsets;
  int32_t* order;

  // Records the runs among the sorted items [begin, end), after `runs` earlier ones, and returns
  // the new count. Rewriting the current run at every item avoids a branch on the data.
  template <class ItemAt>
  int64_t write(ItemAt item_at, int64_t begin, int64_t end, int64_t runs) const {
    for (int64_t i = begin, previous = -1; i < end; ++i) {
      const auto item = item_at(i);
      runs += int64_t(item.key) != std::exchange(previous, item.key);
      order[i] = item.position;
      distinct[runs - 1] = item.key;
      offsets[runs] = i + 1;
    }
    return runs;
  }
};

// One stable pass over the digit at `shift`.
template <class Key>
void sort_digit(const Item<Key>* from, Item<Key>* to, int64_t count, int shift, int bits) {
  const Key mask = (1 << bits) - 1;
  int32_t next[1 << kDigitBits];
  std::fill_n(next, mask + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++next[from[i].key >> shift & mask];
  std::exclusive_scan(next, next + mask + 1, next, 0);
  for (int64_t i = 0; i < count; ++i) to[next[from[i].key >> shift & mask]++] = from[i];
}

// Only the pass over the top bits moves items between cores. Its buckets are then sorted on their
// own.
template <class Key>
int64_t sort_and_group(Call& call, const int64_t* keys, int64_t count, int bits, const Runs& runs) {
  const int top =
      std::clamp<int>(std::bit_width(uint64_t(count >> kBucketBits)), 0, lesser(bits, kDigitBits));
  const int low = bits - top, passes = ceil_div(low, kDigitBits);
  const int64_t buckets = 1 << top;
  Item<Key>* sides[] = {call.scratch<Item<Key>>(count), call.scratch<Item<Key>>(count)};
  std::vector<int64_t> starts(buckets + 1, count), runs_before(buckets + 1, 0);
  counting_sort(
      call, count, buckets, starts.data(), [=](int64_t i) { return keys[i] >> low; },
      [to = sides[0], keys](int64_t i, int32_t rank) { to[rank] = {Key(keys[i]), int32_t(i)}; });

  const Item<Key>* sorted = sides[passes % 2];
  const auto for_buckets = [&](auto f) {
    parallel_ranges(buckets, 8.0 * count / buckets, [&](int64_t first, int64_t last) {
      for (int64_t bucket = first; bucket < last; ++bucket)
        f(bucket, starts[bucket], starts[bucket + 1]);
    });
  };
  for_buckets([&](int64_t bucket, int64_t begin, int64_t end) {
    for (int pass = 0; pass < passes; ++pass) {
      const int shift = low * pass / passes;
      sort_digit(sides[pass % 2] + begin, sides[1 - pass % 2] + begin, end - begin, shift,
                 low * (pass + 1) / passes - shift);
    }
    int64_t found = begin < end;
    for (int64_t i = begin + 1; i < end; ++i) found += sorted[i].key != sorted[i - 1].key;
    runs_before[bucket + 1] = found;
  });
  std::partial_sum(runs_before.begin(), runs_before.end(), runs_before.begin());
  for_buckets([&](int64_t bucket, int64_t begin, int64_t end) {
    Runs{runs}.write([=](int64_t i) { return sorted[i]; }, begin, end, runs_before[bucket]);
  });
  return runs_before.back();
}

}  // namespace

void group_keys(Call& call, IndexList<int64_t> keys, int64_t count, int64_t* distinct,
                int64_t* offsets, int32_t* order, int64_t* distinct_count) {
  const Runs runs{distinct, offsets, order};
  const auto in_place = [=](int64_t i) { return Item<int64_t>{keys.data[i], int32_t(i)}; };
  const int bits = std::bit_width(uint64_t(keys.limit - 1));
  offsets[0] = 0;
  const int64_t found = std::is_sorted(keys.data, keys.data + count)
                            ? runs.write(in_place, 0, count, 0)
                        : bits <= 32 ? sort_and_group<uint32_t>(call, keys.data, count, bits, runs)
                                     : sort_and_group<int64_t>(call, keys.data, count, bits, runs);
  parallel_ranges(count - found, 4, [=](int64_t begin, int64_t end) {
    std::fill(distinct + found + begin, distinct + found + end, keys.limit);
    std::fill(offsets + found + begin + 1, offsets + found + end + 1, count);
  });
  *distinct_count = found;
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
