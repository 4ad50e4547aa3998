// Entries are read in batches: first all their indices, then all their rows, then the arithmetic.
// The compiler sinks a load below any branch that guards its use, so a batch has no branches.
#pragma once

#include "common/gather.h"
#include "cuda/vector.cuh"

namespace paddle_ops {

inline constexpr int kRowsInFlight = 4;

// With an unsigned row and a pitch that the host gives in bytes, an address takes few instructions.
template <class T>
struct Pitched {
  const char* data;
  uint64_t pitch;

  Pitched(const void* rows, int64_t stride)
      : data(static_cast<const char*>(rows)), pitch(stride * sizeof(T)) {}
  explicit Pitched(const Matrix& matrix) : Pitched(matrix.data, matrix.stride) {}

  KERNEL_INLINE const T* at(uint32_t row, int64_t c) const {
    return reinterpret_cast<const T*>(data + c * sizeof(T) + row * pitch);
  }
};

// Past the end of its range a batch repeats the last entry, which is then not live.
struct Batch {
  uint32_t entries[kRowsInFlight], rows[kRowsInFlight], positions[kRowsInFlight];
  bool live[kRowsInFlight];
};

// A Gather with all that the host can work out for it.
template <class T>
struct BatchReader {
  Gather gather;
  Pitched<T> source{gather.source}, weights{gather.weights, gather.heads};
  Pitched<int32_t> winners{gather.winners};
  int64_t head_width = gather.head_width();
  uint32_t row_limit = lesser(gather.source.rows, kMaxIndex + 1);

  // The entries first, first + step, ... before `end`. Their indices are not checked yet.
  KERNEL_INLINE Batch batch(uint32_t first, uint32_t step, uint32_t end) const {
    Batch batch;
    UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
      batch.rows[i] = batch.positions[i] = batch.entries[i] = lesser(first + i * step, end - 1);
      batch.live[i] = i == 0 || first + i * step < end;
    }
    const auto look_up = [&](const Indices& list, uint32_t* values) {
      if (!list) return;
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) values[i] = list.data[batch.entries[i]];
    };
    look_up(gather.rows, batch.rows);
    look_up(gather.order, batch.positions);
    return batch;
  }

  KERNEL_INLINE void assert_in_range(const Batch& batch) const {
    uint32_t row = 0, position = 0;
    UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
      row = greater(row, batch.rows[i]), position = greater(position, batch.positions[i]);
    }
    DEVICE_ASSERT(row < row_limit && position < uint32_t(gather.segments.entries) &&
                  "paddle_ops: an index is out of range");
  }

  template <int N>
  KERNEL_INLINE Words<int32_t, N> read_winners(uint32_t segment, uint32_t row, int64_t c) const {
    return Words<int32_t, N>::read(winners.at(gather.winners_by_segment ? segment : row, c));
  }
};

template <class A, int N>
KERNEL_INLINE Vec<A, N> where_won(const Words<int32_t, N>& winners, int32_t position,
                                  const Vec<A, N>& value) {
  return where_equal(winners.template unpack<IntLike<A>>(), position, value);
}

}  // namespace paddle_ops
