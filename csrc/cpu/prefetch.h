// Starts loading memory ahead of its use.
#pragma once

#include "common/portable.h"

namespace paddle_ops {

// The values are __builtin_prefetch's localities. L2 can wait for more lines at once than L1, which
// pays for rows from far away.
enum class Prefetch { kNone, kToL2 = 2, kToL1 = 3 };

// The offset may come from an index that is not checked yet, so no pointer is formed from it.
template <int kBytes, Prefetch kWhere = Prefetch::kToL1, class T>
KERNEL_INLINE void prefetch(const T* base, int64_t offset) {
  const uintptr_t address = uintptr_t(base) + offset * sizeof(T);
  UNROLL for (int byte = 0; byte < kBytes; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, int(kWhere));
  }
}

}  // namespace paddle_ops
