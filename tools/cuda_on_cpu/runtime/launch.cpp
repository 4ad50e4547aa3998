// Checks a launch against the device's limits, and counts launches per kernel.
#include <unwind.h>

#include <map>
#include <mutex>

#include "runtime.h"

namespace cuda_on_cpu {
namespace {

Kernel* kernels;  // Every instantiation in the library.
Kernel* launched;
std::mutex device;
std::map<const void*, size_t> allowed_shared;

std::string check_shape(dim3 grid, dim3 block) {
  const double threads = 1.0 * block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z) return "zero-sized grid";
  if (threads == 0) return "zero-sized block";
  if (threads > kMaxThreads || block.z > 64)
    return "a block holds at most 1024 threads, and 64 along z";
  if (threads > launched->max_threads) return "more threads than __launch_bounds__ allows";
  if (grid.x > 0x7fffffff || grid.y > 65535 || grid.z > 65535)
    return "grid exceeds (2147483647, 65535, 65535)";
  return "";
}

}  // namespace

Kernel::Kernel(const char* site) : site(site), next(kernels) { kernels = this; }

void identify(Kernel& kernel, const char* signature, long max_threads, long, long) {
  if (!kernel.address) kernel.address = _Unwind_FindEnclosingFunction(__builtin_return_address(0));
  kernel.signature = signature;
  kernel.max_threads = max_threads;
  launched = &kernel;
}

std::string describe_launch() {
  return "kernel " + std::string(launched->site) + ", grid " + text(gridDim) + " of " +
         text(blockDim);
}

void allow_dynamic_shared(const void* kernel, size_t bytes) {
  if (bytes > kMaxShared)
    fail("cudaFuncSetAttribute: too much shared memory: " + std::to_string(bytes));
  const std::lock_guard lock(device);
  allowed_shared[kernel] = bytes;
}

void run(const Config& config, void (*thread)(void*), void* closure) {
  if (in_kernel()) fail("launches from device code are not supported");
  const std::lock_guard lock(device);
  identifying = true;
  thread(closure);
  identifying = false;
  gridDim = config.grid;
  blockDim = config.block;

  const auto entry = allowed_shared.find(launched->address);
  const bool opted_in = entry != allowed_shared.end();
  const size_t allowed = opted_in ? entry->second : kDefaultShared;
  std::string error = check_shape(gridDim, blockDim);
  if (config.shared > allowed)
    error = "too much shared memory: " + std::to_string(config.shared) + " bytes, limit " +
            std::to_string(allowed);
  if (error.empty()) {
    ++launched->launches;
    begin_shared(config.shared, opted_in ? kMaxShared : kDefaultShared);
    const CatchSignals catch_signals;
    error = run_grid(thread, closure);
  }
  if (!error.empty()) fail(describe_launch() + ": " + error + "\n  in " + launched->signature);
}

// One line per instantiation: launches, a tab, the kernel's site. Valid until the next call.
extern "C" [[gnu::visibility("default")]] const char* cuda_on_cpu_launch_table() {
  static std::string table;
  table.clear();
  for (Kernel* k = kernels; k; k = k->next)
    table += std::to_string(k->launches) + "\t" + k->site + "\n";
  return table.c_str();
}

}  // namespace cuda_on_cpu
