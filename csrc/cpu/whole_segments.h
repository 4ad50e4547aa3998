// Shares whole segments among threads, by their number of entries.
#pragma once

#include "core/segments.h"
#include "cpu/parallel.h"

namespace paddle_ops {

class WholeSegments {
 public:
  // `cost` is the elements touched per entry. Ranges start at multiples of `granule`.
  WholeSegments(const Segments& segments, int64_t cost, int64_t granule = 1)
      : segments_(segments),
        granule_(granule),
        schedule_(ceil_div(segments.count, granule), double(work_before(segments.count)) * cost) {}

  int64_t workers() const { return schedule_.workers; }

  // Calls f(begin, end, worker) on ranges that cover the segments.
  void run(Callback<int64_t, int64_t, int64_t> f) const {
    schedule_.run([&](int64_t task, int64_t worker) { f(start(task), start(task + 1), worker); });
  }

 private:
  static constexpr int64_t kSegmentCost = 4;  // In entries.

  int64_t work_before(int64_t i) const { return segments_.offsets[i] + kSegmentCost * i; }

  int64_t start(int64_t task) const {
    const int64_t work = schedule_.start(task, work_before(segments_.count));
    const auto is_reached = [&](int64_t g) { return work_before(g * granule_) >= work; };
    const int64_t first = first_where(0, ceil_div(segments_.count, granule_), is_reached);
    return lesser(first * granule_, segments_.count);
  }

  Segments segments_;
  int64_t granule_;
  Schedule schedule_;
};

// Calls f(chunk) for each chunk of the segment, and once if it is empty.
template <class F>
KERNEL_INLINE void for_each_chunk(const Segment& segment, F f) {
  Segment rest = segment;
  do {
    f(rest.first_chunk());
    rest.begin += kChunk;
  } while (rest.begin < rest.end);
}

// The indices some entries further on, whose rows are worth prefetching. They may belong to later
// segments, and can be read wherever the chunk's own can.
KERNEL_INLINE int64_t entries_ahead(const Segments& segments, const Segment& chunk) {
  constexpr int64_t kAhead = 8;
  return lesser(kAhead, segments.entries - chunk.end);
}

}  // namespace paddle_ops
