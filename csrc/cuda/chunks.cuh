// Gives every chunk of every segment a team: the launch behind the segment loop and softmax.
#pragma once

#include "common/call.h"

namespace paddle_ops {

template <class T, int N, Chunks kWhich, class F>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<T>)
    chunks_kernel(const F f, const Segments segments, TeamShape shape) {
  const Team<T, N> team{shape};
  if constexpr (kWhich == Chunks::kFirst) {
    assert_offsets_of(segments);
    team.share(segments.count, [&](int64_t i) { f(team, segments[i]); });
  } else {
    team.share(segments.slots(), [&](int64_t slot) {
      segments.for_later_chunks(slot, slot + 1, [&](const Segment& chunk) { f(team, chunk); });
    });
  }
}

// Calls f(team, segment) for whole segments, or f(team, chunk) for the chunks after their first.
// A pack of columns never straddles a multiple of `unit`.
template <class T, Chunks kWhich, class F>
void for_chunks(Call& call, const Segments& segments, int64_t width, int64_t unit, const F& f) {
  constexpr int kFewestLanes = 8;  // Together they read a whole 32-byte sector of indices.
  if (width == 0) return;
  call.with_packs<T>(unit, [&]<int N>() {
    const TeamShape shape = TeamShape::covering(width / N, kFewestLanes);
    const int64_t teams = kWhich == Chunks::kFirst ? segments.count : segments.slots();
    call.launch(chunks_kernel<T, N, kWhich, F>, teams * shape.lanes(), f, segments, shape);
  });
}

}  // namespace paddle_ops
