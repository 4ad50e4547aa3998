// Sampled dot products, shared out evenly by entries whatever the segments' lengths.
#pragma once

#include "common/call.h"
#include "cuda/batch.cuh"

namespace paddle_ops {

inline constexpr int kDotStrip = 16;  // Entries per search for their segment.
inline constexpr int kDotLanes = 8;  // A 128-byte line per load, and only three shuffles per entry.
static_assert(kDotStrip % kRowsInFlight == 0);

// Follows rising entries through the segments. Slack has the index `count`, which not even bad
// offsets can take it past.
struct Owner {
  int32_t index = -1;
  uint32_t end = 0;

  template <class AnyTeam>
  KERNEL_INLINE uint32_t of(uint32_t entry, const Segments& segments, const AnyTeam& team) {
    const auto end_of = [&](uint32_t s) -> uint32_t {
      return s < segments.count ? segments.offsets[s + 1] : segments.entries;
    };
    if (entry >= end) end = end_of(++index);
    if (entry >= end) {
      index = team.search(index + 1, segments.count, [&](uint32_t s) { return end_of(s) > entry; });
      end = end_of(index);
    }
    return index;
  }
};

// With three resident blocks there would be too few registers for a batch's loads.
template <class T, int N, bool kMasked>
__global__ void __launch_bounds__(kBlock, 2)
    dots_kernel(const BatchReader<T> reader, const Pitched<T> held, const Dots dots,
                TeamShape shape) {
  using A = Acc<T>;
  const Gather& gather = reader.gather;
  const Segments& segments = gather.segments;
  const Team<T, N> team{shape};
  const uint32_t count = segments.count;
  assert_offsets_of(segments);

  team.share(ceil_div(segments.entries, kDotStrip), [&](uint32_t strip) {
    const uint32_t end = lesser<uint32_t>(segments.entries, (strip + 1) * kDotStrip);
    Owner owner;
    for (uint32_t first = strip * kDotStrip; first < end; first += kRowsInFlight) {
      const Batch batch = reader.batch(first, 1, end);
      uint32_t owners[kRowsInFlight];
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        owners[i] = owner.of(batch.entries[i], segments, team);
      }
      reader.assert_in_range(batch);

      for (int64_t head = 0; head < gather.heads; ++head) {
        Vec<A, kRowsInFlight> sums{};
        team.columns(count ? reader.head_width : 0, [&](auto, int64_t c) {
          c += head * reader.head_width;
          const auto is_new = [&](int i) { return i == 0 || owners[i] != owners[i - 1]; };
          Words<T, N> words[kRowsInFlight], held_words[kRowsInFlight] = {};
          [[maybe_unused]] Words<int32_t, N> winners[kRowsInFlight];
          UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
            const uint32_t segment = lesser(owners[i], count - 1), row = batch.rows[i];
            words[i] = Words<T, N>::read(reader.source.at(row, c));
            if (is_new(i)) held_words[i] = Words<T, N>::read(held.at(segment, c));
            if constexpr (kMasked) winners[i] = reader.template read_winners<N>(segment, row, c);
          }
          Vec<A, N> factor{};
          UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
            factor = select(is_new(i), held_words[i].template unpack<A>(), factor);
            Vec<A, N> product = words[i].template unpack<A>() * factor;
            if constexpr (kMasked) product = where_won(winners[i], batch.positions[i], product);
            sums.part[i] += sum_lanes(product);
          }
        });
        sums = team.total(sums);
        if (!team.leads()) continue;

        T* to[kRowsInFlight];
        UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
          to[i] = static_cast<T*>(dots.out) + batch.positions[i] * gather.heads + head;
          if (owners[i] == count) sums.part[i] = 0;
        }
        if (dots.accumulate) {
          UNROLL for (int i = 0; i < kRowsInFlight; ++i) sums.part[i] += A(*to[i]);
        }
        UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
          if (batch.live[i]) *to[i] = T(sums.part[i]);
        }
      }
    }
  });
}

template <class T>
void dot_segments(Call& call, const Gather& gather, const Dots& dots) {
  if (!dots.out) return;
  require(gather.segments.count <= kMaxIndex, "a pattern may have at most ", kMaxIndex, " rows");
  call.with_packs<T>(gather.head_width(), [&]<int N>() {
    const TeamShape shape = TeamShape::covering(gather.head_width() / N, 1, kDotLanes);
    call.launch(gather.winners ? dots_kernel<T, N, true> : dots_kernel<T, N, false>,
                ceil_div(gather.segments.entries, kDotStrip) * shape.lanes(),
                BatchReader<T>{gather}, Pitched<T>(dots.held), dots, shape);
  });
}

}  // namespace paddle_ops
