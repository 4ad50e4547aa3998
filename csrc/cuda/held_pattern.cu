// Compares a module's pattern buffers with their copy on CUDA: one launch, and no host sync.
#include "ops/held_pattern.h"

namespace paddle_ops {
namespace {

struct OneBlock {
  template <class F>
  KERNEL_INLINE void share(int64_t count, F f) const {
    for (int64_t i = threadIdx.x; i < count; i += kBlock) f(i);
  }

  KERNEL_INLINE void meet() const { __syncthreads(); }
  KERNEL_INLINE void unite(unsigned* to, unsigned bits) const { atomicOr(to, bits); }

  KERNEL_INLINE unsigned long long add(unsigned long long* to, unsigned long long more) const {
    return atomicAdd(to, more);
  }
};

// A block that finds a difference reconciles everything, unless another is doing so already.
__global__ void __launch_bounds__(kBlock, kResidentBlocks<double>)
    compare_kernel(const HeldPattern held, bool strict) {
  __shared__ Findings found;
  bool differs = thread_index() == 0 &&
                 (*held.checksum.given != *held.checksum.copy || held.has_old_transpose());
  held.for_lists([&](const auto& list) {
    for (int64_t i = thread_index(); i < list.count; i += thread_count())
      differs |= list.given[i] != list.copy[i];
  });
  if (!__syncthreads_or(differs)) return;
  auto* lock = reinterpret_cast<unsigned long long*>(held.lock);
  if (!__syncthreads_or(threadIdx.x == 0 && atomicExch(lock, 1ull) == 0)) return;
  __threadfence();
  const Verdict verdict = reconcile(OneBlock{}, held, found);
  __threadfence();
  __syncthreads();
  if (threadIdx.x != 0) return;
  atomicExch(lock, 0ull);
  const bool is_accepted = !strict || verdict != Verdict::kDamaged;
  DEVICE_ASSERT(is_accepted &&
                "paddle_ops: a sparse layer's pattern does not match its checksum: its integer "
                "buffers were changed in part, or averaged with those of another pattern");
}

}  // namespace

Verdict reconcile_if_changed(Call& call, const HeldPattern& held, bool strict) {
  const int64_t per_thread = greater<int64_t>(chosen("compared_per_thread", 4), 1);
  const int64_t longest = greater(held.offsets.count, held.indices.count);
  call.launch(compare_kernel, ceil_div(longest, per_thread), held, strict);
  return Verdict::kSame;
}

}  // namespace paddle_ops
