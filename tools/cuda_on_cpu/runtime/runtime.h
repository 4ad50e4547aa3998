// What the runtime's files share.
#pragma once

#include <sanitizer/asan_interface.h>

#include <string>

#include "cuda_on_cpu/launch.h"

namespace cuda_on_cpu {

// scheduler.cpp
std::string run_grid(void (*thread)(void*), void* closure);  // Returns the error, if any.
bool in_kernel();

// launch.cpp
std::string describe_launch();

// shared.cpp
void begin_shared(size_t dynamic, size_t limit);
void begin_block_shared();

// faults.cpp: while one lives, a segmentation fault or a division by zero fails the kernel.
struct CatchSignals {
  CatchSignals();
  ~CatchSignals();
};

inline std::string text(uint3 v) {
  return "(" + std::to_string(v.x) + ", " + std::to_string(v.y) + ", " + std::to_string(v.z) + ")";
}
inline std::string text(const char* file, unsigned line) {
  return file + (":" + std::to_string(line));
}
inline std::string text(Where at) {
  return text(at.file_name(), at.line()) + ":" + std::to_string(at.column());
}
inline std::string hex(uint64_t value) {
  char digits[20];
  return snprintf(digits, sizeof digits, "0x%08lx", value), digits;
}

}  // namespace cuda_on_cpu
