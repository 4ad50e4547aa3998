// Runs a fold (see core/fold.h) on the CPU, one segment and one tile of registers at a time.
#pragma once

#include "core/fold.h"
#include "cpu/whole_segments.h"
#include "ops/pattern.h"

namespace paddle_ops {

// CUDA's loaded but unconverted elements. Here the load waits for its use, to spare registers.
template <class T, int N>
struct Words {
  const T* from;

  static KERNEL_INLINE Words read(const T* from) { return {from}; }

  template <class A>
  KERNEL_INLINE Vec<A, N> unpack() const {
    return load_as<A, N>(from);
  }
};

template <class Fold>
KERNEL_INLINE void fold_tile(const Fold& fold, const Lists& lists, const Segment& segment,
                             const Lane& lane) {
  const auto entry_at = [&](int64_t e) {
    return Entry{int32_t(e), lists.indices.data[e], int32_t(lists.order[e]), true};
  };
  const auto held = fold.hold(segment.index, lane);
  typename Fold::State total{};
  for_each_chunk(segment, [&](const Segment& chunk) LAMBDA_INLINE {
    const int64_t ahead = entries_ahead(lists.segments, chunk);
    auto state = fold.start(chunk);
    for (int64_t e = chunk.begin; e < chunk.end; ++e) {
      fold.look_ahead(entry_at(e + ahead), lane);
      const Entry entry = entry_at(e);
      fold.add(state, held, fold.load(entry, lane), entry, lane);
    }
    total = chunk.begin == segment.begin ? state : fold.merge(total, state);
  });
  fold.finish(segment, total, lane);
}

// Runs Fold<T, N>{arguments} on all columns, each by itself. `look_ahead` may prefetch.
template <template <class, int> class Fold, class T, class Arguments>
void fold_columns(Call&, const Lists& lists, int64_t width, const Arguments& arguments) {
  if (width == 0) return;
  require_index_size("the width", width);
  WholeSegments(lists.segments, 2 * width).run([&](int64_t begin, int64_t end, int64_t) {
    const Arguments local = arguments;
    const Lists local_lists = lists;
    for (int64_t i = begin; i < end; ++i) {
      Team<T>{}.template columns<Fold<T, 1>::kRegisters>(
          width, [&]<int N>(Lanes<N>, int64_t column) LAMBDA_INLINE {
            fold_tile(Fold<T, N>{local}, local_lists, local_lists.segments[i], {int32_t(column)});
          });
    }
  });
}

}  // namespace paddle_ops
