// Entries are read in batches: first all their indices, then all their rows, then the arithmetic.
// The compiler sinks a load below any branch that guards its use, so a batch has no branches.
// Past the end of its segment it repeats the last entry, which is then not live.
#pragma once

#include "core/gather.h"
#include "cuda/team.cuh"

namespace paddle_ops {

// With an unsigned row and a pitch that the host gives in bytes, an address takes few instructions.
template <class T>
struct Pitched {
  const char* data;
  uint64_t pitch;

  Pitched(const void* rows, int64_t stride)
      : data(static_cast<const char*>(rows)), pitch(stride * sizeof(T)) {}
  explicit Pitched(const Matrix& matrix) : Pitched(matrix.data, matrix.stride) {}

  // Only one, if the host has seen that the pitch fits in a narrower type.
  template <class Pitch = uint64_t>
  KERNEL_INLINE const T* at(uint32_t row, int64_t c) const {
    return reinterpret_cast<const T*>(data + c * sizeof(T) + uint64_t(row) * Pitch(pitch));
  }
};

// An entry's source row, and its position in the caller's order.
struct Lookup {
  uint32_t row, position;
};

// A Gather with all that the host can work out for it.
template <class T>
struct BatchReader {
  Gather gather;
  Pitched<T> source{gather.source}, weights{gather.weights, gather.heads};
  Pitched<int32_t> winners{gather.winners};
  int64_t head_width = gather.head_width();
  uint32_t row_limit = lesser(gather.source.rows, kMaxIndex + 1);

  // The result is not checked yet.
  KERNEL_INLINE Lookup look_up(uint32_t entry) const {
    return {gather.rows ? gather.rows.data[entry] : entry,
            gather.order ? gather.order.data[entry] : entry};
  }

  KERNEL_INLINE void assert_in_range(const Lookup& found) const {
    DEVICE_ASSERT(found.row < row_limit && found.position < uint32_t(gather.segments.entries) &&
                  "paddle_ops: an index is out of range");
  }

  KERNEL_INLINE Acc<T> weight(uint32_t position, int64_t head) const {
    return gather.weights ? Acc<T>(*weights.at(position, head)) : Acc<T>(1);
  }

  template <int N>
  KERNEL_INLINE Words<int32_t, N> read_winners(uint32_t segment, uint32_t row, int64_t c) const {
    return Words<int32_t, N>::read(winners.at(gather.winners_by_segment ? segment : row, c));
  }
};

// Walks along a segment. Each lane looks up all the entries that it reads, so any team will do.
template <class T>
class LoneBatches {
 public:
  static constexpr int kSize = 4;

  KERNEL_INLINE LoneBatches(const BatchReader<T>& reader, const TeamShape& team,
                            const Segment& segment, int64_t c)
      : reader_(reader),
        head_(reader.gather.heads > 1 ? c / reader.head_width : 0),
        step_(team.entry_lanes()),
        first_(segment.begin + team.entry_lane()),
        end_(segment.end) {}

  template <class F>
  KERNEL_INLINE void for_each(F f) {
    for (; first_ < end_; first_ += kSize * step_) {
      Lookup largest{};
      UNROLL for (int i = 0; i < kSize; ++i) {
        found_[i] = reader_.look_up(entry(i));
        largest = {greater(largest.row, row(i)), greater(largest.position, position(i))};
      }
      reader_.assert_in_range(largest);
      UNROLL for (int i = 0; i < kSize; ++i) weights_[i] = reader_.weight(position(i), head_);
      f();
    }
  }

  KERNEL_INLINE uint32_t entry(int i) const { return lesser(first_ + i * step_, end_ - 1); }
  KERNEL_INLINE bool is_live(int i) const { return i == 0 || first_ + i * step_ < end_; }
  KERNEL_INLINE uint32_t row(int i) const { return found_[i].row; }
  KERNEL_INLINE uint32_t position(int i) const { return found_[i].position; }
  KERNEL_INLINE const T* source(int i, int64_t c) const { return reader_.source.at(row(i), c); }
  KERNEL_INLINE Acc<T> weight(int i) const { return weights_[i]; }

 private:
  const BatchReader<T>& reader_;
  int64_t head_;
  uint32_t step_, first_, end_;
  Lookup found_[kSize];
  Acc<T> weights_[kSize];
};

// The same in half the instructions. Eight neighbours look up one entry each, a batch ahead,
// and pass it around.
template <class T>
class SharedBatches {
 public:
  static constexpr int kSize = 8;

  static bool serves(const BatchReader<T>& reader, const TeamShape& team) {
    return team.entry_bits == 0 && reader.gather.heads == 1 && reader.source.pitch >> 32 == 0;
  }

  KERNEL_INLINE SharedBatches(const BatchReader<T>& reader, const TeamShape&,
                              const Segment& segment, int64_t)
      : reader_(reader), first_(segment.begin), end_(segment.end) {}

  template <class F>
  KERNEL_INLINE void for_each(F f) {
    if (first_ == end_) return;
    const int own = threadIdx.x % kSize;
    for (Lookup ahead = reader_.look_up(entry(own)); first_ < end_; first_ += kSize) {
      reader_.assert_in_range(ahead);
      row_ = ahead.row;
      weight_ = reader_.weight(ahead.position, 0);
      ahead = reader_.look_up(entry(kSize + own));
      f();
    }
  }

  KERNEL_INLINE uint32_t entry(int i) const { return lesser(first_ + i, end_ - 1); }
  KERNEL_INLINE bool is_live(int i) const { return i == 0 || i < end_ - first_; }
  KERNEL_INLINE const T* source(int i, int64_t c) const {
    return reader_.source.template at<uint32_t>(from_lane(i, row_), c);
  }
  KERNEL_INLINE Acc<T> weight(int i) const { return from_lane(i, weight_); }

 private:
  template <class Value>
  static KERNEL_INLINE Value from_lane(int i, Value value) {
    return __shfl_sync(TeamShape{3, 0}.members(), value, i, kSize);
  }

  const BatchReader<T>& reader_;
  uint32_t first_, end_, row_;
  Acc<T> weight_;
};

template <class A, int N>
KERNEL_INLINE Vec<A, N> where_won(const Words<int32_t, N>& winners, int32_t position,
                                  const Vec<A, N>& value) {
  return where_equal(winners.template unpack<IntLike<A>>(), position, value);
}

}  // namespace paddle_ops
