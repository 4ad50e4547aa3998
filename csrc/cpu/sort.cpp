// Counting and radix sorts on the CPU.
#include "core/sort.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "backend/call.h"
#include "core/config.h"
#include "cpu/stages.h"
#include "ops/group_features.h"

namespace paddle_ops {
namespace {

constexpr int kDigitBits = 8;    // More write positions than this many bits make would thrash L1.
constexpr int kBucketBits = 11;  // A bucket of about this many bits of keys is sorted within L1.
constexpr int kWidestDigitBits = 11;  // For keys so few that they stay in L2.
constexpr int kItemsAhead = 16;

template <class BucketOf>
KERNEL_INLINE void count_buckets(int64_t begin, int64_t end, int32_t* counters,
                                 BucketOf bucket_of) {
  in_stages(begin, end, bucket_of, [=](int64_t, int64_t bucket) { ++counters[bucket]; });
}

// Stores item_at(i) in the next place of its bucket. `prefetches` is a constant.
template <class BucketOf, class ItemAt, class Item>
KERNEL_INLINE void distribute(int64_t begin, int64_t end, int32_t* next, BucketOf bucket_of,
                              ItemAt item_at, Item* to, auto prefetches) {
  in_stages(
      begin, end, bucket_of,
      [=](int64_t i, int64_t bucket) {
        const int64_t rank = next[bucket]++;
        // The hardware follows too few streams.
        if (prefetches) prefetch<1>(to, rank + kItemsAhead);
        return std::pair(rank, item_at(i));
      },
      [=](int64_t, std::pair<int64_t, Item> ranked) { to[ranked.first] = ranked.second; });
}

// Sorts item_at(i) into `to`, stably by bucket_of(i). Fills `starts[bucket]`.
template <class BucketOf, class ItemAt, class Item>
void counting_sort(Call& call, int64_t count, int64_t buckets, int64_t* starts, BucketOf bucket_of,
                   ItemAt item_at, Item* to, auto prefetches) {
  // Every slice has its own counters, which must not outweigh the keys.
  Schedule slices(1 + count / buckets, 4.0 * count);
  slices.tasks = slices.workers;
  const int64_t stride = ceil_div(buckets, 16) * 16;
  int32_t* counters = call.scratch<int32_t>(slices.tasks, stride);
  const auto for_slices = [&](auto f) {
    slices.run([&](int64_t task, int64_t) {
      f(slices.start(task, count), slices.start(task + 1, count), counters + task * stride);
    });
  };

  std::fill_n(counters, slices.tasks * stride, 0);
  for_slices(
      [=](int64_t begin, int64_t end, int32_t* own) { count_buckets(begin, end, own, bucket_of); });
  int32_t total = 0;
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    starts[bucket] = total;
    for (int64_t task = 0; task < slices.tasks; ++task) {
      total += std::exchange(counters[task * stride + bucket], total);
    }
  }
  for_slices([=](int64_t begin, int64_t end, int32_t* own) {
    distribute(begin, end, own, bucket_of, item_at, to, prefetches);
  });
}

template <class Key>
struct Item {
  Key key;
  int32_t label;
};

struct Runs {
  int64_t *distinct, *offsets;
  int32_t* order;

  // Records the runs among the sorted items [begin, end), after `runs` earlier ones, and returns
  // the new count. Rewriting the current run at every item avoids a branch on the data.
  template <class ItemAt>
  int64_t write(ItemAt item_at, int64_t begin, int64_t end, int64_t runs) const {
    int64_t previous = -1;
    in_stages(begin, end, item_at, [&](int64_t i, auto item) {
      runs += int64_t(item.key) != std::exchange(previous, item.key);
      order[i] = item.label;
      distinct[runs - 1] = item.key;
      offsets[runs] = i + 1;
    });
    return runs;
  }
};

// One stable pass over the digit at `shift` of `key - least`.
template <class Key>
void sort_digit(const Item<Key>* from, Item<Key>* to, int64_t count, Key least, int shift,
                int bits) {
  const Key mask = (1 << bits) - 1;
  int32_t next[1 << kWidestDigitBits];
  std::fill_n(next, mask + 1, 0);
  const auto digit_of = [=](int64_t i) -> int64_t { return (from[i].key - least) >> shift & mask; };
  count_buckets(0, count, next, digit_of);
  std::exclusive_scan(next, next + mask + 1, next, 0);
  distribute(0, count, next, digit_of, [=](int64_t i) { return from[i]; }, to, std::false_type{});
}

// Sorts items whose keys lie in [least, least + 2^bits). Returns the number of distinct keys.
template <class Key>
int64_t sort_bucket(Item<Key>* from, Item<Key>* to, int64_t size, Key least, int bits,
                    int digit_bits) {
  const int passes = ceil_div(bits, digit_bits);
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int shift = bits * pass / passes;
    sort_digit(from, to, size, least, shift, bits * (pass + 1) / passes - shift);
  }
  if (passes % 2) std::copy_n(from, size, to);
  int64_t found = size > 0;
  for (int64_t i = 1; i < size; ++i) found += from[i].key != from[i - 1].key;
  return found;
}

// Only the pass over the top bits moves items between cores. Its buckets are then sorted on their
// own.
template <class Key, class Index>
int64_t sort_and_group(Call& call, const Index* keys, Indices labels, int64_t count, int bits,
                       const Runs& runs) {
  const int top =
      std::clamp<int>(std::bit_width(uint64_t(count >> kBucketBits)), 0, lesser(bits, kDigitBits));
  const int low = bits - top;
  const int64_t buckets = 1 << top;
  Item<Key>* items = call.scratch<Item<Key>>(count);
  std::vector<int64_t> starts(buckets + 1, count), runs_before(buckets + 1, 0);
  counting_sort(
      call, count, buckets, starts.data(), [=](int64_t i) { return int64_t(keys[i]) >> low; },
      [=](int64_t i) { return Item<Key>{Key(keys[i]), int32_t(labels[i])}; }, items,
      std::true_type{});

  // Each worker sorts all its buckets through one spare, which stays in its cache. A huge bucket
  // means few workers, so that their spares hold no more than a few times the items.
  int64_t largest = 0;
  for (int64_t b = 0; b < buckets; ++b) largest = greater(largest, starts[b + 1] - starts[b]);
  const Schedule schedule(lesser(buckets, ceil_div(count, largest) * 2), 32.0 * count);
  Item<Key>* spares = call.scratch<Item<Key>>(schedule.workers, largest);
  const auto first_of = [&](int64_t task) {
    const int64_t share = schedule.start(task, count);
    return first_where(0, buckets, [&](int64_t b) { return starts[b] >= share; });
  };
  const auto for_buckets = [&](auto f) {
    schedule.run([&](int64_t task, int64_t worker) {
      for (int64_t b = first_of(task), stop = first_of(task + 1); b < stop; ++b)
        f(b, starts[b], starts[b + 1], worker);
    });
  };
  for_buckets([&](int64_t bucket, int64_t begin, int64_t end, int64_t worker) {
    runs_before[bucket + 1] = sort_bucket(items + begin, spares + worker * largest, end - begin,
                                          Key(bucket << low), low, kDigitBits);
  });
  std::partial_sum(runs_before.begin(), runs_before.end(), runs_before.begin());
  for_buckets([&](int64_t bucket, int64_t begin, int64_t end, int64_t) {
    // A copy cannot alias the stores.
    Runs{runs}.write([=](int64_t i) { return items[i]; }, begin, end, runs_before[bucket]);
  });
  return runs_before.back();
}

// Whether the keys are sorted and distinct, as those of a merged gradient are.
template <class Index>
bool rise_strictly(const Index* keys, int64_t count) {
  std::atomic<bool> rise = true;
  parallel_ranges(count, 2, [&](int64_t begin, int64_t end) {
    const Index* last = keys + lesser(end + 1, count);
    if (std::adjacent_find(keys + begin, last, std::greater_equal{}) != last) rise = false;
  });
  return rise;
}

}  // namespace

template <class Index>
void group_keys(Call& call, IndexList<Index> keys, const int32_t* labels, int64_t count,
                int64_t* distinct, int64_t* offsets, int32_t* order, int64_t* distinct_count) {
  const Runs runs{distinct, offsets, order};
  const Indices names{labels};
  const auto in_place = [=](int64_t i) { return Item<int64_t>{keys.data[i], int32_t(names[i])}; };
  const int bits = std::bit_width(uint64_t(keys.limit - 1));
  offsets[0] = 0;
  if (rise_strictly(keys.data, count)) {
    *distinct_count = count;
    return parallel_ranges(
        count, 2, [=](int64_t begin, int64_t end) { runs.write(in_place, begin, end, begin); });
  }
  *distinct_count = std::is_sorted(keys.data, keys.data + count) ? runs.write(in_place, 0, count, 0)
                    : bits <= 32
                        ? sort_and_group<uint32_t>(call, keys.data, names, count, bits, runs)
                        : sort_and_group<int64_t>(call, keys.data, names, count, bits, runs);
}

template void group_keys(Call&, IndexList<int32_t>, const int32_t*, int64_t, int64_t*, int64_t*,
                         int32_t*, int64_t*);
template void group_keys(Call&, IndexList<int64_t>, const int32_t*, int64_t, int64_t*, int64_t*,
                         int32_t*, int64_t*);

// The features are the buckets. That spares the labels and the pass over the top bits, which would
// put all the small tables into one bucket, for one thread.
bool group_features(Call& call, const Segments& bags, const int32_t* rows, int64_t features,
                    bool by_position, int64_t* distinct, int64_t* offsets, int32_t* order,
                    int64_t* distinct_count) {
  constexpr int64_t kLargestFeature = 1 << 17;  // In entries. Larger ones leave the caches.
  constexpr int64_t kBagsAhead = 8;
  if (features < 2 || bags.count < features || bags.count % features) return false;
  const int64_t* bounds = bags.offsets;
  const int64_t count = bounds[bags.count];
  std::vector<int64_t> starts(features + 1, 0), runs_before(features + 1, 0);
  for (int64_t first = 0; first < bags.count; first += features) {
    for (int64_t f = 0; f < features; ++f)
      starts[f + 1] += bounds[first + f + 1] - bounds[first + f];
  }
  const int64_t largest = *std::max_element(starts.begin(), starts.end());
  const bool is_balanced = largest * Schedule(count, 32.0 * count).workers <= 2 * count;
  if (!chosen("by_feature", largest <= kLargestFeature && is_balanced)) return false;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  const Schedule schedule(features, 32.0 * count);
  const auto for_features = [&](auto f) {
    schedule.run([&](int64_t task, int64_t worker) {
      for (int64_t i = schedule.start(task, features); i < schedule.start(task + 1, features); ++i)
        f(i, worker);
    });
  };
  auto* items = call.scratch<Item<uint32_t>>(count);
  auto* spares = call.scratch<Item<uint32_t>>(schedule.workers, largest);
  for_features([&](int64_t f, int64_t worker) {
    Item<uint32_t>*const own = items + starts[f], *to = own;
    uint32_t least = -1, most = 0;
    for (int64_t bag = f, stop = bags.count, step = features; bag < stop; bag += step) {
      const int64_t later = lesser(bag + kBagsAhead * step, stop - 1);
      prefetch<1>(bounds, later + kBagsAhead * step);
      prefetch<1>(rows, bounds[later]), prefetch<1>(rows, bounds[later + 1] - 1);
      for (int64_t e = bounds[bag], end = bounds[bag + 1]; e < end; ++e) {
        const uint32_t row = in_register(rows[e]);  // Vectorized, short bags would take longer.
        *to++ = {row, int32_t(by_position ? e : bag)};
        least = lesser(least, row), most = greater(most, row);
      }
    }
    const uint64_t size = to - own;
    if (size == 0) return;
    const int digit_bits = lesser<int>(std::bit_width(size), kWidestDigitBits);
    runs_before[f + 1] = sort_bucket(own, spares + worker * largest, size, least,
                                     std::bit_width(most - least), digit_bits);
  });
  for (const int64_t at : starts) {
    if (0 < at && at < count && items[at - 1].key >= items[at].key) return false;
  }
  std::partial_sum(runs_before.begin(), runs_before.end(), runs_before.begin());
  offsets[0] = 0;
  for_features([&](int64_t f, int64_t) {
    Runs{distinct, offsets, order}.write([=](int64_t i) { return items[i]; }, starts[f],
                                         starts[f + 1], runs_before[f]);
  });
  *distinct_count = runs_before.back();
  return true;
}

void compress_keys(Call& call, Indices major, const int32_t* minor, int64_t count, int64_t* offsets,
                   int32_t* indices, int32_t* order) {
  counting_sort(
      call, count, major.limit, offsets, [=](int64_t i) { return major.data[i]; },
      [](int64_t i) { return int32_t(i); }, order, std::false_type{});
  parallel_ranges(count, 4, [=](int64_t begin, int64_t end) {
    for (int64_t e = begin; e < end; ++e) indices[e] = minor[order[e]];
  });
}

}  // namespace paddle_ops
