// Starts loading memory ahead of its use.
#pragma once

#include "core/portable.h"

namespace paddle_ops {

// The values are __builtin_prefetch's localities. L2 can wait for more lines at once than L1, which
// pays for rows from far away.
enum class Prefetch { kNone, kToL2 = 2, kToL1 = 3 };

// The offset may come from an index that is not checked yet, so no pointer is formed from it.
template <class T>
KERNEL_INLINE uintptr_t address_of(const T* base, int64_t offset) {
  return uintptr_t(base) + offset * sizeof(T);
}

template <int kBytes, Prefetch kWhere = Prefetch::kToL1>
KERNEL_INLINE void prefetch(uintptr_t address) {
  UNROLL for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, int(kWhere));
  }
}

template <int kBytes, Prefetch kWhere = Prefetch::kToL1, class T>
KERNEL_INLINE void prefetch(const T* base, int64_t offset) {
  prefetch<kBytes, kWhere>(address_of(base, offset));
}

}  // namespace paddle_ops
