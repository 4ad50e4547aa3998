// Turns assertions, misaligned accesses and signals in device code into errors that name the
// kernel.
#include <signal.h>

#include "runtime.h"

using namespace cuda_on_cpu;

extern "C" void __assert_fail(const char* condition, const char* file, unsigned line,
                              const char*) noexcept {
  if (in_kernel()) fail("device-side assertion at " + text(file, line) + ": " + condition);
  fprintf(stderr, "%s:%u: assertion failed: %s\n", file, line, condition);
  abort();
}

// The record that -fsanitize=alignment passes to its handler.
struct Misalignment {
  const char* file;
  unsigned line, column;
  struct Type {
    unsigned short kind, info;
    char name[1];
  }* type;
  unsigned char log_alignment;
};

extern "C" void __ubsan_handle_type_mismatch_v1(void* record, void* address) {
  const auto& m = *static_cast<Misalignment*>(record);
  if (in_kernel())
    fail("misaligned address " + hex(uintptr_t(address)) + " at " +
         text(m.file ? m.file : "?", m.line) + ": " + +m.type->name + " needs " +
         std::to_string(1 << m.log_alignment) + "-byte alignment");
}

#ifdef __SANITIZE_ADDRESS__

// AddressSanitizer reports signals itself, and aborts.
CatchSignals::CatchSignals() {
  __asan_set_error_report_callback([](const char*) {
    if (in_kernel())
      fprintf(stderr, "cuda_on_cpu: %s: block %s, thread %s: bad memory access, see above\n",
              describe_launch().c_str(), text(blockIdx).c_str(), text(threadIdx).c_str());
  });
}
CatchSignals::~CatchSignals() = default;

#else

namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction previous[NSIG];

void on_signal(int number, siginfo_t* info, void*) {
  if (in_kernel())
    fail(number == SIGFPE ? "integer division by zero"
                          : "illegal memory access at " + hex(uintptr_t(info->si_addr)));
  sigaction(number, &previous[number],
            nullptr);  // Not ours: the fault repeats under the old handler.
}

}  // namespace

CatchSignals::CatchSignals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  for (int number : kSignals) sigaction(number, &action, &previous[number]);
}

CatchSignals::~CatchSignals() {
  for (int number : kSignals) sigaction(number, &previous[number], nullptr);
}

#endif
