// The segment loop on the CPU: for each segment, gather rows, reduce them, run an epilogue.
// The reduction is compiled once, in segment_loop.cpp, and hands epilogues a block of rows in L1.
#pragma once

#include "backend/call.h"
#include "core/gather.h"

namespace paddle_ops {

// The reduced rows of the segments [first, last).
struct Block {
  int64_t first, last;
  Matrix values, entries;
  bool is_direct = false;  // Whether `values` lies in the sink's result, and so has its dtype.
};

struct Sink {
  Matrix direct;  // If present, sums go straight into it, and only long segments to `finish`.

  Callback<const Block&, int64_t, int64_t> finish;  // Also gets the first column and the width.
  bool takes_slabs = true;  // Whether a row may arrive a few columns at a time.
};

template <class T>
void run_segment_loop(Call& call, const Gather& gather, Reduction reduction, const Sink& sink,
                      const Dots& dots);

// One segment's result, as an epilogue sees it.
template <class T, Reduction kReduction>
struct Reduced : Team<T> {
  const Acc<T>* values;
  const int32_t* entries;
  int64_t first_column, width;

  // Calls f(column, value), where the value is a Vec of sums or a Best.
  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    this->columns(width, [&]<int N>(Lanes<N>, int64_t c) {
      if constexpr (kReduction == Reduction::kMax) {
        f(first_column + c,
          Best<Acc<T>, N>{load<N>(values + c), load_as<IntLike<Acc<T>>, N>(entries + c)});
      } else {
        f(first_column + c, load<N>(values + c));
      }
    });
  }
};

// Calls epilogue(segment, reduced) for every segment, and computes `dots` in the same pass.
template <class T, Reduction kReduction, class Epilogue>
void reduce_segments(Call& call, const Gather& gather, const Epilogue& epilogue,
                     const Dots& dots = {}) {
  const auto finish_rows = [&](const Block& block, int64_t first_column, int64_t width) {
    const Epilogue local = epilogue;
    for (int64_t s = block.first; s < block.last; ++s) {
      const int64_t i = s - block.first;
      const Reduced<T, kReduction> reduced{
          {}, block.values.row<Acc<T>>(i), block.entries.row<int32_t>(i), first_column, width};
      local(gather.segments[s], reduced);
    }
  };
  // With a constant width, a single column pays for no loops over columns.
  const auto finish = [&](const Block& block, int64_t first_column, int64_t width) {
    width == 1 ? finish_rows(block, first_column, 1) : finish_rows(block, first_column, width);
  };
  Sink sink{{}, finish, requires { epilogue.plain_target(); }};
  if constexpr (requires { epilogue.plain_target(); }) sink.direct = epilogue.plain_target();
  run_segment_loop<T>(call, gather, kReduction, sink, dots);
}

template <class T>
void dot_segments(Call& call, const Gather& gather, const Dots& dots) {
  run_segment_loop<T>(call, gather, Reduction::kNone, {}, dots);
}

}  // namespace paddle_ops
