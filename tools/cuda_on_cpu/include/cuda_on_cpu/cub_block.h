// CUB's block and warp collectives, for one item per thread. As in CUB, a reduction's result is
// valid in the first thread only, and reusing the storage takes a barrier.
#pragma once

#include <numeric>

#include "cccl.h"

namespace cuda_on_cpu::groups {

// Threads publish their values in the storage and meet; each then folds the slots that it needs.
template <class T, int kThreads, bool kWarp>
class Group {
 public:
  struct TempStorage {
    T slots[kThreads];
  };
  explicit Group(TempStorage& storage) : slots_(storage.slots) {}

  template <class Op>
  T Reduce(T value, Op op, int valid = kThreads, CUDA_ON_CPU_AT) {
    publish(value, at);
    if (rank() == 0)
      value = prefix(std::min(valid, kThreads), op);
    else
      std::memset(static_cast<void*>(&value), kPoison, sizeof(T));
    return value;
  }
  T Sum(T value, int valid = kThreads, CUDA_ON_CPU_AT) {
    return Reduce(value, std::plus<>(), valid, at);
  }

  template <class Op>
  void InclusiveScan(T value, T& out, Op op, CUDA_ON_CPU_AT) {
    publish(value, at);
    out = prefix(rank() + 1, op);
  }
  template <class Op>
  void ExclusiveScan(T value, T& out, T first, Op op, CUDA_ON_CPU_AT) {
    publish(value, at);
    out = std::accumulate(slots_, slots_ + rank(), first, op);
  }
  void InclusiveSum(T value, T& out, CUDA_ON_CPU_AT) {
    InclusiveScan(value, out, std::plus<>(), at);
  }
  void ExclusiveSum(T value, T& out, CUDA_ON_CPU_AT) {
    ExclusiveScan(value, out, T(), std::plus<>(), at);
  }
  void InclusiveSum(T value, T& out, T& total, CUDA_ON_CPU_AT) {
    InclusiveSum(value, out, at);
    total = prefix(kThreads, std::plus<>());
  }
  void ExclusiveSum(T value, T& out, T& total, CUDA_ON_CPU_AT) {
    ExclusiveSum(value, out, at);
    total = prefix(kThreads, std::plus<>());
  }

 private:
  static int rank() { return thread_rank() % kThreads; }

  void publish(T value, Where at) {
    if constexpr (kWarp) {
      static_assert(32 % kThreads == 0, "only logical warps of a power of two are supported");
      const unsigned mask = ~0u >> (32 - kThreads) << (thread_rank() % 32 - rank());
      __syncwarp(mask, at);  // CUB shuffles here, so back-to-back calls are safe.
      slots_[rank()] = value;
      __syncwarp(mask, at);
    } else {
      if (block_size() != kThreads) fail("CUB: the block's size differs from the collective's");
      slots_[rank()] = value;
      __syncthreads(at);
    }
  }

  template <class Op>
  T prefix(int count, Op op) const {
    return std::accumulate(slots_ + 1, slots_ + std::max(count, 1), slots_[0], op);
  }

  T* slots_;
};

}  // namespace cuda_on_cpu::groups

namespace cub {

enum BlockReduceAlgorithm {
  BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY,
  BLOCK_REDUCE_RAKING,
  BLOCK_REDUCE_WARP_REDUCTIONS
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

template <class T, int kX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int kY = 1,
          int kZ = 1>
using BlockReduce = cuda_on_cpu::groups::Group<T, kX * kY * kZ, false>;
template <class T, int kX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int kY = 1, int kZ = 1>
using BlockScan = cuda_on_cpu::groups::Group<T, kX * kY * kZ, false>;
template <class T, int kLanes = 32>
using WarpReduce = cuda_on_cpu::groups::Group<T, kLanes, true>;
template <class T, int kLanes = 32>
using WarpScan = cuda_on_cpu::groups::Group<T, kLanes, true>;

}  // namespace cub
