// Spans for one column of adjacent entries, whose lanes lie across the entries.
#pragma once

#include <algorithm>

#include "backend/span_work.h"

namespace paddle_ops {

inline constexpr bool kHasMaskedStores = kRegisterBytes == 64;

// A chunk that is not empty, N entries at a time.
template <class T, int N>
struct EntrySpan {
  using A = Acc<T>;
  using V = Vec<A, N>;
  Segment chunk;

  struct FullRun {
    int64_t entry;

    KERNEL_INLINE V read(const Matrix& from, A) const {
      return load<N>(static_cast<const T*>(from.data) + entry);
    }
    KERNEL_INLINE void write(T* to, const V& value) const { store(to + entry, value); }
  };

  struct LastRun {
    int64_t entry, count;

    KERNEL_INLINE V read(const Matrix& from, A fill) const {
      const T* source = static_cast<const T*>(from.data) + entry;
      if (entry + N > from.rows) {
        T tail[N] = {};
        std::copy_n(source, count, tail);
        return keep_first(load<N>(tail), count, fill);
      }
      return keep_first(load<N>(source), count, fill);
    }
    KERNEL_INLINE void write(T* to, const V& value) const { store_first(to + entry, value, count); }
  };

  template <class F>
  KERNEL_INLINE void each(F f) const {
    int64_t e = chunk.begin;
    for (; chunk.end - e > N; e += N) f(FullRun{e});
    f(LastRun{e, chunk.end - e});
  }

  template <class F>
  KERNEL_INLINE void rewrite(const Matrix& out, F f) const {
    each([&](const auto& at) { at.write(static_cast<T*>(out.data), f(at)); });
  }

  template <class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine combine) const {
    return splat<N>(fold(value, combine).part[0]);
  }

  KERNEL_INLINE V restore(const A* row) const { return splat<N>(*row); }
  KERNEL_INLINE void save(A* row, const V& value) const { *row = value.part[0][0]; }
};

// Short segments side by side, each with `kLanes` lanes of every register. A short segment mostly
// waits for its maximum, its sum and their quotient, and these share the wait. With a fixed count
// of registers the sweeps are straight-line code, so the compiler loads and exponentiates only
// once.
template <class T, int kSegments, int kLanes, int kRegisters>
struct ShortSpan {
  static constexpr int N = kSegments * kLanes;
  using A = Acc<T>;
  using V = Vec<A, N>;
  int64_t bounds[kSegments + 1];  // A copy, since masked stores may alias anything.

  KERNEL_INLINE explicit ShortSpan(const int64_t* offsets) {
    UNROLL for (int s = 0; s <= kSegments; ++s) bounds[s] = offsets[s];
  }

  // The segments' parts of a register, from part(segment).
  template <int kCount = kSegments, class Part>
  KERNEL_INLINE static auto joined(Part part, int first = 0) {
    if constexpr (kCount == 1) {
      return part(first);
    } else {
      return join(joined<kCount / 2>(part, first), joined<kCount / 2>(part, first + kCount / 2));
    }
  }

  struct Run {
    const int64_t* bounds;
    int skipped;

    KERNEL_INLINE V read(const Matrix& from, A fill) const {
      using Int = IntLike<A>;
      const T* data = static_cast<const T*>(from.data) + skipped;
      const V values = joined([&](int s) { return load<kLanes>(data + bounds[s]); });
      if (kSegments == 1 && skipped < (kRegisters - 1) * kLanes) return values;
      const auto lengths =
          joined([&](int s) { return splat<kLanes>(Int(bounds[s + 1] - bounds[s])); });
      const auto places = joined([](int) { return lane_numbers<Int, kLanes>(); }) + Int(skipped);
      const auto keep = [](auto x, auto other, auto place, auto length) {
        return place < length ? x : other;
      };
      return map(keep, values, splat<N>(fill), places, lengths);
    }
  };

  template <class F>
  KERNEL_INLINE void each(F f) const {
    UNROLL for (int i = 0; i < kRegisters; ++i) f(Run{bounds, i * kLanes});
  }

  template <class F>
  KERNEL_INLINE void rewrite(const Matrix& out, F f) const {
    A values[kRegisters][N];
    UNROLL for (int i = 0; i < kRegisters; ++i) store(values[i], f(Run{bounds, i * kLanes}));
    UNROLL for (int s = 0; s < kSegments; ++s) {
      T* to = static_cast<T*>(out.data) + bounds[s];
      const uint64_t is_kept = first_marks(bounds[s + 1] - bounds[s]);
      UNROLL for (int i = 0; i < kRegisters; ++i) {
        // What a whole register writes past its segment, later segments overwrite.
        const bool is_whole = !kHasMaskedStores || (kSegments == 1 && i + 1 < kRegisters);
        const auto part = load<kLanes>(values[i] + s * kLanes);
        is_whole ? store(to + i * kLanes, part)
                 : store_marked(to + i * kLanes, part, is_kept >> i * kLanes);
      }
    }
  }

  // Each lane meets those of its segment in the order of `fold`, and so gets the same bits.
  template <int kDistance = kLanes / 2, class Combine>
  KERNEL_INLINE V across_entries(const V& value, Combine combine) const {
    if constexpr (kDistance == 0) {
      return value;
    } else {
      const V others = [&]<int... I>(std::integer_sequence<int, I...>) {
        return V{__builtin_shufflevector(value.part[0], value.part[0], (I ^ kDistance)...)};
      }(std::make_integer_sequence<int, N>());
      return across_entries<kDistance / 2>(combine(value, others), combine);
    }
  }
};

// Chooses the spans. A segment's result does not depend on its neighbours, since every span for
// its length adds in the same order.
template <class T>
struct FlatSpans {
  static constexpr int N = kRegisterLanes<Acc<T>>;
  static constexpr int kTinyLanes = lesser(N, 4), kTinySegments = N / kTinyLanes;
  static constexpr int kShortLanes = lesser(N, 8), kShortSegments = N / kShortLanes;
  static constexpr int kLongestShort = lesser(8 * N, 64);

  template <class F>
  KERNEL_INLINE static void visit_chunk(const F& f, const Segment& chunk) {
    if (chunk.length() > 0) f(EntrySpan<T, N>{chunk});
  }

  // The first chunks of the segments [begin, end).
  template <class F>
  KERNEL_INLINE static void visit(const F& f, const Segments& segments, int64_t begin,
                                  int64_t end) {
    const int64_t last_own = segments.offsets[end];  // Another thread writes what lies beyond.
    for (int64_t s = begin; s < end;) {
      const int64_t* bounds = segments.offsets + s;
      const auto longest_of = [&](int count) {
        int64_t longest = 0;
        if (s + count > end || bounds[count] + kLongestShort > last_own) return kChunk;
        UNROLL for (int i = 0; i < count; ++i) longest =
            greater(longest, bounds[i + 1] - bounds[i]);
        return longest;
      };
      if (const int64_t longest = longest_of(kShortSegments); longest > kLongestShort) {
        const Segment chunk = segments[s++].first_chunk();
        if (kShortLanes < N && chunk.length() <= kLongestShort) {
          if (chunk.length() > 0) f(EntrySpan<T, kShortLanes>{chunk});
        } else {
          visit_chunk(f, chunk);
        }
      } else if (longest == 0) {
        s += kShortSegments;
      } else if (longest <= kTinyLanes && longest_of(kTinySegments) <= kTinyLanes) {
        f(ShortSpan<T, kTinySegments, kTinyLanes, 1>{bounds});
        s += kTinySegments;
      } else {
        visit_short(f, bounds, longest);
        s += kShortSegments;
      }
    }
  }

 private:
  template <int kRegisters = 1, class F>
  KERNEL_INLINE static void visit_short(const F& f, const int64_t* bounds, int64_t longest) {
    if constexpr (kRegisters * kShortLanes < kLongestShort) {
      if (longest > kRegisters * kShortLanes)
        return visit_short<kRegisters + 1>(f, bounds, longest);
    }
    f(ShortSpan<T, kShortSegments, kShortLanes, kRegisters>{bounds});
  }
};

}  // namespace paddle_ops
