// Compares a module's pattern buffers with their copy on the CPU.
#include "ops/held_pattern.h"

#include <mutex>

namespace paddle_ops {
namespace {

struct OneThread {
  template <class F>
  void share(int64_t count, F f) const {
    for (int64_t i = 0; i < count; ++i) f(i);
  }

  void meet() const {}
  void unite(unsigned* to, unsigned bits) const { *to |= bits; }

  unsigned long long add(unsigned long long* to, unsigned long long more) const {
    return std::exchange(*to, *to + more);
  }
};

template <class Index>
bool is_level(const Mirrored<Index>& list) {
  const auto agree = [&](int64_t begin, int64_t end) {
    return std::equal(list.given + begin, list.given + end, list.copy + begin);
  };
  constexpr int64_t kShort = 1 << 16;
  if (list.count < kShort) return agree(0, list.count);
  std::atomic<bool> all = true;
  parallel_ranges(list.count, 1, [&](int64_t begin, int64_t end) {
    if (!agree(begin, end)) all = false;
  });
  return all;
}

}  // namespace

Verdict reconcile_if_changed(Call&, const HeldPattern& held, bool) {
  bool is_same = is_level(held.checksum) && !held.has_old_transpose();
  held.for_lists([&](const auto& list) { is_same = is_same && is_level(list); });
  if (is_same) return Verdict::kSame;
  // Threads that call one layer would all find the change, and write over each other.
  static std::mutex one_at_a_time;
  const std::lock_guard guard(one_at_a_time);
  Findings found;
  return reconcile(OneThread{}, held, found);
}

}  // namespace paddle_ops
