// Runs a grid one block at a time, and a block one thread at a time.
//
// The first thread that can run always runs, until it waits or ends. Threads thus drift as far
// apart as the barriers allow, which exposes a missing one. A thread that ends hands its fiber to
// the next, so a kernel that never waits is a plain loop.
#include <stdexcept>
#include <utility>
#include <vector>

#include "cuda_on_cpu/collectives.h"
#include "fiber.h"
#include "runtime.h"

namespace cuda_on_cpu {
namespace {

const char* const reverse_setting = getenv("CUDA_ON_CPU_REVERSE");
const bool reverse = reverse_setting && *reverse_setting == '1';

struct Thread {
  uint3 index;
  unsigned mask;  // With `combine` and `at`: what the thread waits in.
  Combine combine;
  Where at;
  Fiber* fiber;  // Null before the thread starts and after it ends.
};

struct Warp {
  unsigned lanes, ready, meeting, converging;  // One bit a lane.
};

Thread threads[kMaxThreads];
Lane lanes[kMaxThreads];
Warp warps[kMaxThreads / 32];
int thread_count, warp_count, live_threads;
int warp_turn;              // How many warps have nothing to do until the next barrier opens.
int current;                // The running thread.
thread_local bool running;  // Other host threads carry on meanwhile.
uint64_t blocks_started, block_count;
struct {
  int arrived, votes, result;
  Where at;
} barrier;

void (*thread_body)(void*);
void* thread_closure;
std::string error;

Fiber host, fibers[kMaxThreads];
std::vector<Fiber*> idle;
int fibers_used;

bool same(Where a, Where b) {
  return a.line() == b.line() && a.column() == b.column() && !strcmp(a.file_name(), b.file_name());
}

uint3 unflatten(uint64_t i, dim3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

void wake_block() {
  for (int w = 0; w < warp_count; ++w) warps[w].ready = warps[w].lanes;
  warp_turn = barrier.arrived = barrier.votes = 0;
}

bool begin_block() {
  if (blocks_started == block_count) return false;
  blockIdx = unflatten(reverse ? block_count - 1 - blocks_started : blocks_started, gridDim);
  ++blocks_started;
  live_threads = thread_count;
  begin_block_shared();
  wake_block();
  return true;
}

std::string describe_thread(int i) {
  if (!threads[i].fiber) return "has exited";
  if (!(warps[i / 32].meeting >> i % 32 & 1))
    return "waits in __syncthreads at " + text(threads[i].at);
  return "waits in a warp intrinsic with mask " + hex(threads[i].mask) + " at " +
         text(threads[i].at);
}

[[noreturn]] void deadlock(const char* cause, int waiter, int absent) {
  threadIdx = threads[waiter].index;
  fail(std::string("deadlock, ") + cause + ": this thread " + describe_thread(waiter) +
       ", but thread " + text(threads[absent].index) + " " + describe_thread(absent));
}

// Returns a thread that thread i's warp intrinsic still waits for, or -1.
int absent_partner(int i) {
  const Warp& warp = warps[i / 32];
  const unsigned named = threads[i].mask & warp.lanes;
  unsigned absent = named & ~warp.meeting;
  if (!absent)
    for_lanes(named, [&](int lane) {
      const Thread& other = threads[(i & -32) + lane];
      if (other.mask != threads[i].mask || other.combine != threads[i].combine)
        absent |= 1u << lane;
    });
  return absent ? (i & -32) + __builtin_ctz(absent) : -1;
}

// Wakes the lanes that stand at the same __activemask() as the first.
void converge(int w) {
  const Where at = threads[32 * w + __builtin_ctz(warps[w].converging)].at;
  for_lanes(warps[w].converging,
            [&](int lane) { warps[w].ready |= same(threads[32 * w + lane].at, at) << lane; });
  for_lanes(warps[w].ready, [&](int lane) { lanes[32 * w + lane].out = warps[w].ready; });
  warps[w].converging &= ~warps[w].ready;
}

// Returns the next thread to run, or -1 when the grid is done.
int pick() {
  do {
    for (; warp_turn < warp_count; ++warp_turn) {
      const int w = reverse ? warp_count - 1 - warp_turn : warp_turn;
      Warp& warp = warps[w];
      if (!warp.ready && warp.converging) converge(w);
      if (warp.ready) {
        const int lane = reverse ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
        warp.ready &= ~(1u << lane);
        return 32 * w + lane;
      }
      if (warp.meeting) {
        const int waiter = 32 * w + __builtin_ctz(warp.meeting);
        deadlock("a lane in the mask never arrives", waiter, absent_partner(waiter));
      }
    }
    if (live_threads) {
      const auto first = [](bool live) {
        return std::find_if(threads, threads + thread_count,
                            [&](Thread& t) { return !!t.fiber == live; }) -
               threads;
      };
      deadlock("divergent barrier", first(true), first(false));
    }
  } while (begin_block());
  return -1;
}

void work();

// Continues with thread `next`, or with the host if it is -1.
void resume(Fiber& self, int next) {
  current = next;
  if (next < 0) return self.switch_to(host);
  Thread& thread = threads[next];
  threadIdx = thread.index;
  if (!thread.fiber) {
    if (idle.empty()) {
      fibers[fibers_used].reset(work);
      idle.push_back(&fibers[fibers_used++]);
    }
    thread.fiber = idle.back();
    idle.pop_back();
  }
  if (thread.fiber != &self) self.switch_to(*thread.fiber);
}

void work() {
  Fiber& self = *threads[current].fiber;
  self.arrive();
  for (;;) {
    try {
      thread_body(thread_closure);
    } catch (const std::exception& e) {
      error = std::string("device code threw a C++ exception: ") + e.what();
    }
    if (!error.empty()) fail(error);
    threads[current].fiber = nullptr;
    --live_threads;
    idle.push_back(&self);
    resume(self, pick());
  }
}

Thread& running_thread(Where at) {
  if (!running) fail("device intrinsic called on the host at " + text(at));
  threads[current].at = at;
  return threads[current];
}

}  // namespace

bool in_kernel() { return running; }

void fail(const std::string& message) {
  if (!in_kernel()) throw std::runtime_error("cuda_on_cpu: " + message);
  error = "block " + text(blockIdx) + ", thread " + text(threadIdx) + ": " + message;
  Fiber abandoned;
  resume(abandoned, -1);
  __builtin_unreachable();
}

std::string run_grid(void (*thread)(void*), void* closure) {
  thread_body = thread;
  thread_closure = closure;
  thread_count = block_size();
  warp_count = (thread_count + 31) / 32;
  for (int i = 0; i < thread_count; ++i) threads[i] = {.index = unflatten(i, blockDim)};
  for (int w = 0; w < warp_count; ++w)
    warps[w] = {.lanes = ~0u >> std::max(0, 32 * (w + 1) - thread_count)};
  blocks_started = 0;
  block_count = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  begin_block();
  running = true;
  resume(host, pick());
  running = false;
  if (!error.empty()) idle.clear(), fibers_used = 0;  // Abandoned fibers start afresh.
  return std::exchange(error, {});
}

int meet_block(bool predicate, Where at) {
  Thread& self = running_thread(at);
  if (barrier.arrived++ == 0) barrier.at = at;
  if (memcmp(&at, &barrier.at, sizeof at) && !same(at, barrier.at))
    fail("deadlock, divergent barrier: this thread waits at " + text(at) + ", others at " +
         text(barrier.at));
  barrier.votes += predicate;
  if (barrier.arrived == thread_count) {
    barrier.result = barrier.votes;
    wake_block();
  }
  resume(*self.fiber, pick());
  return barrier.result;
}

uint64_t meet_warp(unsigned mask, Combine combine, uint64_t in, int source, Where at) {
  Thread& self = running_thread(at);
  const int i = current;
  if (!(mask >> i % 32 & 1))
    fail("mask " + hex(mask) + " at " + text(at) + " leaves out the calling lane");
  self.mask = mask;
  self.combine = combine;
  lanes[i] = {in, 0, source};
  Warp& warp = warps[i / 32];
  warp.meeting |= 1u << i % 32;
  if (absent_partner(i) < 0) {
    combine(&lanes[i & -32], mask & warp.lanes);
    warp.meeting &= ~mask;
    warp.ready |= mask & warp.lanes;
  }
  resume(*self.fiber, pick());
  return lanes[i].out;
}

unsigned converged_lanes(Where at) {
  Thread& self = running_thread(at);
  warps[current / 32].converging |= 1u << current % 32;
  resume(*self.fiber, pick());
  return lanes[current].out;
}

}  // namespace cuda_on_cpu
