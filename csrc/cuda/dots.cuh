// Sampled dot products, shared out evenly by entries whatever the segments' lengths. A warp takes
// a tile of 32 entries: each lane looks one up and stores its result, and neighbours read the rows.
#pragma once

#include "backend/call.h"
#include "cuda/batch.cuh"

namespace paddle_ops {

// Follows a warp's rising entries through the segments. Slack has the index `count`, which not even
// bad offsets can take it past.
class Owners {
 public:
  KERNEL_INLINE Owners(const Segments& segments, uint32_t first) : segments_(segments) {
    skip_to(0, first);
  }

  // Each lane holds one of the next 32 boundaries, and bisects those of the others.
  KERNEL_INLINE uint32_t of(uint32_t entry) {
    constexpr uint32_t kUnknown = ~0u;
    uint32_t owner = kUnknown;
    while (true) {
      const uint32_t end = end_of(next_ + threadIdx.x % kWarp);
      uint32_t passed = 0;
      UNROLL for (int step = kWarp / 2; step > 0; step /= 2) {
        passed += __shfl_sync(kWholeWarp, end, passed + step - 1) <= entry ? step : 0;
      }
      const bool is_near = entry < __shfl_sync(kWholeWarp, end, kWarp - 1);
      if (is_near && owner == kUnknown) owner = lesser<uint32_t>(next_ + passed, segments_.count);
      const unsigned waiting = __ballot_sync(kWholeWarp, owner == kUnknown);
      if (waiting == 0) break;
      skip_to(next_ + kWarp, __shfl_sync(kWholeWarp, entry, __ffs(waiting) - 1));
    }
    next_ = __shfl_sync(kWholeWarp, owner, kWarp - 1);
    return owner;
  }

 private:
  KERNEL_INLINE uint32_t end_of(uint32_t s) const {
    return s < uint32_t(segments_.count) ? segments_.offsets[s + 1] : segments_.entries;
  }

  KERNEL_INLINE void skip_to(uint32_t from, uint32_t entry) {
    next_ = whole_warp().search<uint32_t>(from, segments_.count,
                                          [&](uint32_t s) { return end_of(s) > entry; });
  }

  const Segments& segments_;
  uint32_t next_;
};

// Of kLanes neighbours, the i-th gets the total of everyone's sums[i]. Each round halves the sums
// that a lane carries, so that all take fewer shuffles than there are sums.
template <class A, int kLanes>
KERNEL_INLINE A own_total(A (&sums)[kLanes]) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool is_upper = threadIdx.x & half;
    UNROLL for (int i = 0; i < half; ++i) {
      const A kept = is_upper ? sums[half + i] : sums[i],
              sent = is_upper ? sums[i] : sums[half + i];
      sums[i] = kept + __shfl_xor_sync(kWholeWarp, sent, half);
    }
  }
  return sums[0];
}

template <class T, int N, int kLanes, bool kMasked>
struct TileDots {
  using A = Acc<T>;
  BatchReader<T> reader;
  Pitched<T> held;

  // This lane's entry in one head.
  KERNEL_INLINE A operator()(uint32_t segment, const Lookup& found, int64_t head) const {
    const auto of = [](int lane, uint32_t x) { return __shfl_sync(kWholeWarp, x, lane, kLanes); };
    A sums[kLanes] = {};
    for (int64_t start = 0; start < reader.head_width; start += kLanes * N) {
      const int64_t wanted = start + threadIdx.x % kLanes * N;
      const bool is_live = wanted < reader.head_width;
      const int64_t c = head * reader.head_width + (is_live ? wanted : start);
      Words<T, N> words[kLanes], held_words[kLanes];
      [[maybe_unused]] Words<int32_t, N> winners[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const uint32_t its_row = of(i, found.row), its_segment = of(i, segment);
        words[i] = Words<T, N>::read(reader.source.at(its_row, c));
        held_words[i] = Words<T, N>::read(held.at(its_segment, c));
        if constexpr (kMasked)
          winners[i] = reader.template read_winners<N>(its_segment, its_row, c);
      }
      UNROLL for (int i = 0; i < kLanes; ++i) {
        Vec<A, N> product = words[i].template unpack<A>() * held_words[i].template unpack<A>();
        if constexpr (kMasked) product = where_won(winners[i], of(i, found.position), product);
        const A sum = sums[i] + sum_lanes(product);
        sums[i] = is_live ? sum : sums[i];
      }
    }
    return own_total(sums);
  }
};

template <class T, int N, int kLanes, bool kMasked>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<double>)
    dots_kernel(const TileDots<T, N, kLanes, kMasked> dots, T* out, bool accumulate,
                uint32_t strip) {
  const Gather& gather = dots.reader.gather;
  const Segments& segments = gather.segments;
  const uint32_t count = segments.count, entries = segments.entries;
  assert_offsets_of(segments);

  if (whole_warp().index() * strip >= entries) return;
  const uint32_t begin = whole_warp().index() * strip, end = lesser(entries, begin + strip);
  Lookup ahead = dots.reader.look_up(lesser(begin + whole_warp().lane(), end - 1));
  Owners owners(segments, begin);
  for (uint32_t first = begin; first < end; first += kWarp) {
    const uint32_t own = first + whole_warp().lane(), owner = owners.of(lesser(own, end - 1));
    const Lookup found = ahead;
    ahead = dots.reader.look_up(lesser(own + kWarp, end - 1));
    dots.reader.assert_in_range(found);
    for (int64_t head = 0; head < gather.heads; ++head) {
      const Acc<T> dot = count ? dots(lesser(owner, count - 1), found, head) : 0;
      if (own >= end) continue;
      T& to = out[found.position * gather.heads + head];
      const Acc<T> value = owner < count ? dot : 0;
      to = T(accumulate ? value + Acc<T>(to) : value);
    }
  }
}

// Gives a row the fewest lanes that cover it, up to the eight that read a 128-byte line. A mask
// leaves registers for four.
template <class T, int N, bool kMasked, int kLanes = 1>
void launch_dots(Call& call, const Gather& gather, const Dots& dots) {
  if constexpr (kLanes < (kMasked ? 4 : 8)) {
    if (gather.head_width() > kLanes * N)
      return launch_dots<T, N, kMasked, 2 * kLanes>(call, gather, dots);
  }
  // Tiles share a search for their first segment, once there are more than a GPU runs at a time.
  constexpr int64_t kEnoughWarps = 8192, kMostTiles = 8;
  const int64_t entries = gather.segments.entries;
  const uint32_t strip = kWarp * lesser(ceil_div(entries, kWarp * kEnoughWarps), kMostTiles);
  call.launch(dots_kernel<T, N, kLanes, kMasked>, ceil_div(entries, strip) * kWarp,
              TileDots<T, N, kLanes, kMasked>{{gather}, Pitched<T>(dots.held)},
              static_cast<T*>(dots.out), dots.accumulate, strip);
}

template <class T>
void dot_segments(Call& call, const Gather& gather, const Dots& dots) {
  if (!dots.out) return;
  require(gather.segments.count <= kMaxIndex, "a pattern may have at most ", kMaxIndex, " rows");
  call.with_packs<T>(gather.head_width(), [&]<int N>() {
    if (gather.winners) return launch_dots<T, N, true>(call, gather, dots);
    launch_dots<T, N, false>(call, gather, dots);
  });
}

}  // namespace paddle_ops
