// Shared memory, static and dynamic, and asynchronous copies into it.
#include <algorithm>
#include <map>
#include <vector>

#include "cuda_on_cpu/collectives.h"
#include "runtime.h"

namespace cuda_on_cpu {
namespace {

alignas(1024) char dynamic[2 * kMaxShared];  // The second half absorbs overruns.
size_t dynamic_size, shared_used, shared_limit;
unsigned long block_serial;

struct Copy {
  void* to;
  char bytes[16];
  size_t size, batch;
};
struct Pipeline {
  std::vector<Copy> copies;
  size_t committed = 0;
};
std::map<int, Pipeline> pipelines;  // By thread.

}  // namespace

void* dynamic_shared() { return dynamic; }

void begin_shared(size_t size, size_t limit) {
  dynamic_size = size;
  shared_limit = limit;
  ASAN_POISON_MEMORY_REGION(dynamic, sizeof dynamic);
  ASAN_UNPOISON_MEMORY_REGION(dynamic, size);
}

void begin_block_shared() {
  ++block_serial;
  shared_used = dynamic_size;
  memset(dynamic, kPoison, dynamic_size);
  pipelines.clear();
}

// On the device an array is 16-byte aligned only by luck unless it asks; here it never is.
Shared::Shared(size_t size, size_t alignment) : size(size) {
  const size_t skew = alignment < 16 ? 8 : 0;
  if (posix_memalign(&data, std::max<size_t>(alignment, 16), skew + size)) fail("out of memory");
  ASAN_POISON_MEMORY_REGION(data, skew);
  data = static_cast<char*>(data) + skew;
}

bool Shared::reach() {
  if (block == block_serial) return false;
  block = block_serial;
  memset(data, kPoison, size);
  if ((shared_used += size) > shared_limit)
    fail("too much shared memory: " + std::to_string(shared_used) + " bytes, limit " +
         std::to_string(shared_limit));
  return true;
}

}  // namespace cuda_on_cpu

using namespace cuda_on_cpu;

void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zero_fill) {
  if ((size != 4 && size != 8 && size != 16) || zero_fill > size)
    fail("__pipeline_memcpy_async: bad size");
  if ((uintptr_t(to) | uintptr_t(from)) % size) fail("__pipeline_memcpy_async: misaligned address");
  Pipeline& pipeline = pipelines[thread_rank()];
  Copy copy{to, {}, size, pipeline.committed};
  memcpy(copy.bytes, from, size - zero_fill);
  memset(to, kPoison, size);
  pipeline.copies.push_back(copy);
}

void __pipeline_commit() { ++pipelines[thread_rank()].committed; }

void __pipeline_wait_prior(size_t batches) {
  Pipeline& pipeline = pipelines[thread_rank()];
  std::erase_if(pipeline.copies, [&](const Copy& copy) {
    const bool due = copy.batch + batches < pipeline.committed;
    if (due) memcpy(copy.to, copy.bytes, copy.size);
    return due;
  });
}
