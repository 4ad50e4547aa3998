// Spreads tasks over torch's intra-op threads.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/vector.h"

namespace paddle_ops {

// A borrowed callable. Unlike a template parameter, it lets the callee be compiled once.
template <class... Args>
class Callback {
 public:
  Callback() = default;

  template <class F>
    requires(!std::is_same_v<F, Callback>)
  Callback(const F& f) : closure_(&f), call_(&invoke<F>) {}

  void operator()(Args... args) const { call_(closure_, args...); }

 private:
  // Flattened, so that vectors stay in registers across the lambdas that kernels are made of.
  template <class F>
  [[gnu::flatten]] static void invoke(const void* closure, Args... args) {
    (*static_cast<const F*>(closure))(args...);
  }

  const void* closure_ = nullptr;
  void (*call_)(const void*, Args...) = nullptr;
};

// How a job is cut up. It depends on the thread count, so results must not depend on it.
struct Schedule {
  int64_t tasks, workers;

  // `elements` estimates how many numbers the whole job touches. A worker's share is cut into tasks
  // only as far as they keep `items_per_task`.
  Schedule(int64_t items, double elements, int64_t items_per_task = 1) {
    constexpr double kElementsPerWorker = 1 << 15;  // Several times the cost of waking a thread.
    constexpr double kElementsPerTask = 1 << 18;    // Many times the cost of finding its start.
    constexpr double kMostTasksEach = 16;
    const int64_t threads = lesser<int64_t>(items, torch::stable::get_num_threads());
    workers = lesser<double>(threads, greater(elements / kElementsPerWorker, 1.0));
    const int64_t each =
        workers > 1 ? std::clamp(elements / kElementsPerTask / workers, 1.0, kMostTasksEach) : 1;
    tasks = workers ? workers * std::clamp<int64_t>(items / items_per_task / workers, 1, each) : 0;
  }

  // Where `task` starts when `total` items are shared out evenly.
  int64_t start(int64_t task, int64_t total) const {
    return total / tasks * task + lesser(task, total % tasks);
  }

  // Calls f(task, worker), which must not throw. Each worker starts on a share of its own, which
  // keeps its rows in its cache from call to call, and then helps the others.
  void run(Callback<int64_t, int64_t> f) const {
    if (workers <= 1) {
      for (int64_t task = 0; task < tasks; ++task) f(task, 0);
      return finish_stores();
    }
    struct alignas(64) Share {
      std::atomic<int64_t> taken{0};
    };
    std::vector<Share> shares(workers);
    torch::stable::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
      for (int64_t step = 0; step < workers; ++step) {
        const int64_t owner = (worker + step) % workers;
        const int64_t first = tasks * owner / workers, last = tasks * (owner + 1) / workers;
        for (int64_t task; (task = first + shares[owner].taken++) < last;) f(task, worker);
      }
      finish_stores();
    });
  }
};

// Calls f(begin, end) on ranges that cover [0, items); `cost` is the elements touched per item.
inline void parallel_ranges(int64_t items, double cost, Callback<int64_t, int64_t> f) {
  const Schedule schedule(items, items * cost);
  schedule.run([&](int64_t task, int64_t) {
    f(schedule.start(task, items), schedule.start(task + 1, items));
  });
}

}  // namespace paddle_ops
