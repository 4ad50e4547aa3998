// Sampled dot products, shared out evenly by entries whatever the segments' lengths.
#pragma once

#include "common/call.h"
#include "common/gather.h"

namespace paddle_ops {

inline constexpr int kDotStrip = 16;  // Entries per search for their segment.
inline constexpr int kDotBatch = 4;   // Rows in flight per lane.
inline constexpr int kDotLanes = 8;  // A 128-byte line per load, and only three shuffles per entry.
static_assert(kDotStrip % kDotBatch == 0);

template <class T, int N>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<T>)
    dots_kernel(const Gather gather, const Dots dots, TeamShape shape) {
  using A = Acc<T>;
  const Segments& segments = gather.segments;
  const Team<T, N> team{shape};
  const int64_t head_width = gather.head_width();
  assert_offsets_of(segments);

  team.share(ceil_div(segments.entries, kDotStrip), [&](int64_t strip) {
    const int64_t end = lesser(segments.entries, (strip + 1) * kDotStrip);
    Segment segment;
    for (int64_t first = strip * kDotStrip; first < end; first += kDotBatch) {
      // Past the end the last entry is repeated, which keeps the loads free of branches.
      int32_t owners[kDotBatch], rows[kDotBatch], positions[kDotBatch];
      UNROLL for (int i = 0; i < kDotBatch; ++i) {
        const int64_t e = lesser(first + i, end - 1);
        segment = segments.advance(segment, e);
        owners[i] = segment.index, rows[i] = gather.rows[e], positions[i] = gather.order[e];
      }
      for (int64_t head = 0; head < gather.heads; ++head) {
        A sums[kDotBatch] = {};
        team.columns(head_width, [&](auto, int64_t c) {
          c += head * head_width;
          Words<T, N> words[kDotBatch];
          UNROLL for (int i = 0; i < kDotBatch; ++i) words[i] =
              Words<T, N>::read(gather.source.row<T>(rows[i]) + c);
          UNROLL for (int i = 0; i < kDotBatch; ++i) {
            if (owners[i] == segments.count) continue;
            Vec<A, N> product =
                words[i].template unpack<A>() * load<N>(dots.held.row<T>(owners[i]) + c);
            if (gather.winners) {
              const int32_t* winners =
                  gather.winners.row<int32_t>(gather.winners_by_segment ? owners[i] : rows[i]);
              product = where_equal(load_as<IntLike<A>, N>(winners + c), positions[i], product);
            }
            sums[i] += sum_lanes(product);
          }
        });
        UNROLL for (int i = 0; i < kDotBatch; ++i) {
          const A sum = team.total(sums[i]);
          T* to = static_cast<T*>(dots.out) + positions[i] * gather.heads + head;
          if (team.leads() && first + i < end) *to = T(dots.accumulate ? sum + A(*to) : sum);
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
    call.launch(dots_kernel<T, N>, ceil_div(gather.segments.entries, kDotStrip) * shape.lanes(),
                gather, dots, shape);
  });
}

}  // namespace paddle_ops
