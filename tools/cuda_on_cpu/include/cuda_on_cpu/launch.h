// What the rewritten sources call: launches, kernel entries and shared memory.
#pragma once

#include <cstddef>
#include <source_location>
#include <string>

#include "vectors.h"

using cudaStream_t = struct CUstream_st*;

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;
inline constexpr int warpSize = 32;

namespace cuda_on_cpu {

using Where = std::source_location;

inline constexpr int kMaxThreads = 1024;
inline constexpr size_t kDefaultShared = 48 << 10, kMaxShared = 227 << 10;
inline constexpr int kPoison = 0xff;  // NaN in every float type, -1 in every signed integer.

// Abandons the running kernel, if any, and throws std::runtime_error on the host.
[[noreturn]] void fail(const std::string& message);

// One instantiation of a __global__ function.
struct Kernel {
  explicit Kernel(const char* site);
  const char* site;  // "name (file:line)"
  const char* signature = nullptr;
  const void* address = nullptr;
  long max_threads = kMaxThreads, launches = 0;
  Kernel* next;
};
template <class Site>
inline Kernel kernel_at{Site::text()};

// A launch may hold only a function pointer, so it first calls the kernel to ask who it is.
inline bool identifying = false;
void identify(Kernel& kernel, const char* signature, long max_threads = kMaxThreads, long = 0,
              long = 0);

#define CUDA_ON_CPU_KERNEL(site, ...)                                       \
  struct CudaOnCpuSite {                                                    \
    static const char* text() { return site; }                              \
  };                                                                        \
  if (::cuda_on_cpu::identifying)                                           \
    return ::cuda_on_cpu::identify(::cuda_on_cpu::kernel_at<CudaOnCpuSite>, \
                                   __PRETTY_FUNCTION__ __VA_OPT__(, ) __VA_ARGS__);

struct Config {
  dim3 grid, block;
  size_t shared;
};
void run(const Config& config, void (*thread)(void*), void* closure);
void allow_dynamic_shared(const void* kernel, size_t bytes);

// `k<<<config>>>(args)` becomes `launch([&](auto&... a) { k(a...); }, config)(args)`.
template <class Call>
auto launch(Call call, dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr) {
  return [=](auto... args) {
    auto thread = [&] { call(args...); };
    run({grid, block, shared}, [](void* p) { (*static_cast<decltype(thread)*>(p))(); }, &thread);
  };
}

// One `__shared__` declaration. Blocks run one after another, so they all use the same storage.
struct Shared {
  Shared(size_t size, size_t alignment);
  bool reach();  // Poisons the storage when a block's first thread reaches the declaration.
  void* data;
  size_t size;
  unsigned long block = 0;
};
void* dynamic_shared();

}  // namespace cuda_on_cpu

[[noreturn]] inline void __trap(cuda_on_cpu::Where at = cuda_on_cpu::Where::current()) {
  cuda_on_cpu::fail(std::string("__trap() at ") + at.file_name() + ":" + std::to_string(at.line()));
}
