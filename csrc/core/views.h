// What kernels see of tensors: plain structs that can be passed to a GPU.
#pragma once

#include "core/portable.h"

namespace paddle_ops {

// Rows of adjacent elements. An optional argument that was left out has no data.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0, width = 0, stride = 0;
  bool streams = false;  // A result that is written past the caches; see store_result.

  SHARED_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  SHARED_INLINE T* row(int64_t i) const {
    return static_cast<T*>(data) + i * stride;
  }
};

// Values in [0, limit). Without data, the identity.
template <class Index>
struct IndexList {
  const Index* data = nullptr;
  int64_t limit = 0;

  SHARED_INLINE explicit operator bool() const { return data != nullptr; }

  KERNEL_INLINE bool in_range(int64_t value) const { return uint64_t(value) < uint64_t(limit); }
  KERNEL_INLINE bool is_valid_at(int64_t i) const { return in_range(data[i]); }

  KERNEL_INLINE int64_t operator[](int64_t i) const {
    if (!data) return i;
    const int64_t value = data[i];
    DEVICE_ASSERT(in_range(value) && "paddle_ops: an index is out of range");
    return value;
  }
};

using Indices = IndexList<int32_t>;

// The size of a loop over rows, from which each device chooses how to spread it.
struct Work {
  int64_t items, width;
  int64_t rows_per_item = 1;  // How many rows of that width one item reads or writes.
  int64_t strip = 1;          // Adjacent items per GPU team, to share one search for their segment.
};

// Indices and entry numbers are stored in 32 bits, which halves their traffic.
inline constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

}  // namespace paddle_ops
