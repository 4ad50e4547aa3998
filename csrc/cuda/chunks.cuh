// Gives every chunk of every segment a team: the launch behind softmax.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

template <class T, int N, Chunks kWhich, class F>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<T>)
    chunks_kernel(const F f, const Segments segments, TeamShape shape) {
  const Team<T, N> team{shape};
  const int64_t i = team.index();
  if constexpr (kWhich == Chunks::kFirst) {
    assert_offsets_of(segments);
    if (i < segments.count) f(team, segments[i]);
  } else if (i < segments.slots()) {
    segments.for_later_chunks(team, i, i + 1, [&](const Segment& chunk) { f(team, chunk); });
  }
}

// Calls f(team, segment) for whole segments, or f(team, chunk) for the chunks after their first.
template <class T, Chunks kWhich, class F>
void for_chunks(Call& call, const Segments& segments, int64_t width, const F& f) {
  if (width == 0) return;
  call.with_packs<T>(width, [&]<int N>() {
    const TeamShape shape = TeamShape::gathering(width / N);
    const int64_t teams = kWhich == Chunks::kFirst ? segments.count : segments.slots();
    call.launch(chunks_kernel<T, N, kWhich, F>, teams * shape.lanes(), f, segments, shape);
  });
}

}  // namespace paddle_ops
