// Stacks that take turns on one operating-system thread (x86-64, System V).
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace cuda_on_cpu {

// Saves the callee-saved registers and the stack pointer in *from, then restores those of `to`.
[[gnu::naked, gnu::noipa, gnu::no_sanitize_address]] inline void swap_stacks(void** /*from*/,
                                                                             void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

class Fiber {
 public:
  // Makes the next switch to this fiber call `entry`, which calls arrive() and never returns.
  void reset(void (*entry)()) {
    if (!bottom_) allocate();
    ASAN_UNPOISON_MEMORY_REGION(bottom_, size_);
    void** top =
        reinterpret_cast<void**>(const_cast<char*>(static_cast<const char*>(bottom_)) + size_);
    for (int i = 1; i <= 8; ++i) top[-i] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 8;
  }

  void switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    previous_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
    swap_stacks(&pointer_, next.pointer_);
    arrive();
  }

  void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  void allocate() {
    constexpr size_t kGuard = 64 << 10, kStack = 512 << 10;
    void* region =
        mmap(nullptr, kGuard + kStack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    char* bottom = static_cast<char*>(region) + kGuard;
    if (region == MAP_FAILED || mprotect(bottom, kStack, PROT_READ | PROT_WRITE))
      throw std::bad_alloc();
    static size_t count = 0;
    bottom_ = bottom;
    size_ = kStack - count++ % 128 * 448;  // Staggered tops fall into different cache sets.
  }

  static inline Fiber* previous_;
  void* pointer_ = nullptr;
  void* fake_stack_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
};

}  // namespace cuda_on_cpu
