// Boundaries that cut a list of entries into segments: sequence offsets, a CSR indptr, runs of ids.
#pragma once

#include "core/portable.h"

namespace paddle_ops {

// A long segment is reduced in chunks of this many entries, whose results are combined in order.
// That balances the work and fixes the rounding, whatever the number of threads. CUDA's segment
// loop evens its chunks out; see cuda/parts.cuh.
inline constexpr int64_t kChunk = kOnGpu ? 128 : 1024;

// The entries [begin, end) of segment `index`, or a chunk of them.
struct Segment {
  int64_t index = -1, begin = 0, end = 0;

  SHARED_INLINE int64_t length() const { return end - begin; }
  SHARED_INLINE Segment first_chunk() const { return {index, begin, lesser(end, begin + kChunk)}; }

  // Calls f(slot) for every chunk after the first, in order.
  template <class F>
  KERNEL_INLINE void for_later_slots(F f) const {
    for (int64_t at = begin + kChunk; at < end; at += kChunk) f(at / kChunk);
  }
};

// Stands in for a team where one thread has to search by itself.
struct Alone {
  template <class Predicate>
  KERNEL_INLINE int64_t search(int64_t low, int64_t high, Predicate reached) const {
    return first_where(low, high, reached);
  }
};

struct Segments {
  const int64_t* offsets = nullptr;
  int64_t count = 0, entries = 0;
  bool allows_slack = false;  // Whether entries may follow the last segment; they are ignored.
  int64_t longest = 0;        // An upper bound.

  KERNEL_INLINE Segment operator[](int64_t i) const {
    const Segment segment{i, offsets[i], offsets[i + 1]};
    DEVICE_ASSERT(0 <= segment.begin && segment.begin <= segment.end && segment.end <= entries &&
                  "paddle_ops: offsets must not decrease or exceed the number of rows");
    return segment;
  }

  KERNEL_INLINE bool is_valid_at(int64_t i) const {
    const int64_t value = offsets[i];
    if (i == 0 ? value != 0 : value < offsets[i - 1]) return false;
    return value <= entries && (i < count || allows_slack || value == entries);
  }

  // The segment that holds `entry`. Slack forms a segment with index `count`.
  template <class AnyTeam = Alone>
  KERNEL_INLINE Segment holding(int64_t entry, const AnyTeam& team = {}) const {
    return around(entry, first_ending_after(entry, 0, team));
  }

  // The same for an entry that is not before `current`, and likely near it.
  template <class AnyTeam>
  KERNEL_INLINE Segment advance(const Segment& current, int64_t entry, const AnyTeam& team) const {
    if (entry < current.end) return current;
    const int64_t next = current.index + 1;
    const bool is_next = next < count && offsets[next + 1] > entry;
    return around(entry, is_next ? next : first_ending_after(entry, next, team));
  }

  // Calls f(segment, first, last) for the part of each segment that lies in [begin, end).
  template <class AnyTeam, class F>
  KERNEL_INLINE void for_parts(const AnyTeam& team, int64_t begin, int64_t end, F f) const {
    for (Segment segment; begin < end; begin = segment.end) {
      segment = advance(segment, begin, team);
      f(segment, begin, lesser(segment.end, end));
    }
  }

  // Calls f(entry, segment) for each entry in [begin, end).
  template <class AnyTeam, class F>
  KERNEL_INLINE void for_entries(const AnyTeam& team, int64_t begin, int64_t end, F f) const {
    Segment segment;
    for (int64_t entry = begin; entry < end; ++entry)
      f(entry, segment = advance(segment, entry, team));
  }

  // Chunks after a segment's first start at least kChunk entries apart, so `start / kChunk` gives
  // each a slot of its own. No plan is needed to find them, and so no host sync.
  SHARED_INLINE int64_t slots() const { return longest > kChunk ? ceil_div(entries, kChunk) : 0; }

  // Calls f(chunk) for the chunks in the slots [first, last).
  template <class AnyTeam, class F>
  KERNEL_INLINE void for_later_chunks(const AnyTeam& team, int64_t first, int64_t last, F f) const {
    // A chunk starts in a slot only if its segment also holds the slot's first entry.
    const int64_t stop = (last - 1) * kChunk;
    for (int64_t i = holding(first * kChunk, team).index; i < count && offsets[i] <= stop; ++i) {
      const Segment whole = (*this)[i];
      if (whole.length() <= kChunk) continue;
      const int64_t from = greater(whole.begin + kChunk, first * kChunk + whole.begin % kChunk);
      for (int64_t at = from; at < whole.end && at / kChunk < last; at += kChunk) {
        f(Segment{i, at, whole.end}.first_chunk());
      }
    }
  }

 private:
  template <class AnyTeam>
  KERNEL_INLINE int64_t first_ending_after(int64_t entry, int64_t from, const AnyTeam& team) const {
    return team.search(from, count, [&](int64_t s) { return offsets[s + 1] > entry; });
  }

  // Each thread asserts for itself: another's assertion may come after this one's stray read.
  KERNEL_INLINE Segment around([[maybe_unused]] int64_t entry, int64_t i) const {
    const Segment segment = i < count ? (*this)[i] : Segment{count, offsets[count], entries};
    DEVICE_ASSERT(0 <= segment.begin && segment.begin <= entry && entry < segment.end &&
                  (i < count || allows_slack) &&
                  "paddle_ops: offsets must start at 0 and end at the number of rows");
    return segment;
  }
};

enum class Chunks { kFirst, kLater };

}  // namespace paddle_ops
