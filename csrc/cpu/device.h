// What operators ask of the CPU: index validation, scratch memory and a parallel loop over rows.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "core/arguments.h"
#include "core/segments.h"
#include "cpu/parallel.h"
#include "cpu/team.h"

namespace paddle_ops {

class Device : public Arguments {
 public:
  using Arguments::Arguments;

  template <class T>
  T* scratch(int64_t rows, int64_t width = 1) {
    if (const double bytes = double(rows) * width * sizeof(T); 0 < bytes && bytes <= kSmallBytes) {
      return static_cast<T*>(small_scratch_.emplace_back(operator new(bytes, kLine)).get());
    }
    T* memory = Arguments::scratch<T>(rows, width);
    prepare_to_fill(memory, rows * width * sizeof(T));
    return memory;
  }

  // Calls f(team, begin, end) on ranges that cover the items.
  template <class T, class F>
  void for_rows(const Work& work, const F& f) const {
    if (work.width == 0) return;
    parallel_ranges(work.items, double(work.width + kRowOverhead) * work.rows_per_item,
                    [&](int64_t begin, int64_t end) {
                      const F local =
                          f;  // Its fields cannot alias the stores, so stay in registers.
                      local(Team<T>{}, begin, end);
                    });
  }

  // Calls f(begin, end) on ranges that cover [0, count).
  template <class F>
  void for_items(int64_t count, const F& f) const {
    parallel_ranges(count, 2, [&](int64_t begin, int64_t end) { F{f}(begin, end); });
  }

  // Raises unless the offsets are valid, and tightens `longest`.
  static void validate(std::string_view name, Segments& segments) {
    const int64_t* offsets = segments.offsets;
    // Offsets and lengths that are all non-negative leave the top bit clear.
    uint64_t signs = 0, longest = 0;
    for (int64_t i = 0; i < segments.count; ++i) {
      const uint64_t length = uint64_t(offsets[i + 1]) - uint64_t(offsets[i]);
      signs |= length | offsets[i + 1];
      longest = greater(longest, length);
    }
    segments.longest = longest;
    if (signs >> 63 == 0 && segments.is_valid_at(0) && segments.is_valid_at(segments.count)) return;
    int64_t bad = 0;
    while (segments.is_valid_at(bad)) ++bad;
    fail_offset(name, bad, offsets[bad], bad ? offsets[bad - 1] : 0, segments.entries);
  }

  template <class Index>
  static void validate(std::string_view name, const IndexList<Index>& list, int64_t count) {
    std::atomic<bool> valid = true;
    parallel_ranges(count, 0.5, [&](int64_t begin, int64_t end) {
      if (!list.in_range(largest_unsigned(list.data + begin, end - begin))) valid = false;
    });
    if (valid) return;
    int64_t bad = 0;
    while (list.is_valid_at(bad)) ++bad;
    fail_index(name, bad, list.data[bad], list.limit);
  }

  // A number that a kernel of this call wrote.
  template <class T>
  static T fetch(const T* address) {
    return *address;
  }

 protected:
  static Matrix prepare_result(Matrix matrix, size_t element_size) {
    constexpr size_t kStreamedBytes = 4 << 20;
    const size_t row_bytes = matrix.width * element_size, bytes = matrix.rows * row_bytes;
    const size_t misalignment =
        reinterpret_cast<uintptr_t>(matrix.data) | row_bytes | matrix.stride * element_size;
    matrix.streams = bytes >= kStreamedBytes && misalignment % 64 == 0;
    prepare_to_fill(matrix.data, bytes);
    return matrix;
  }

 private:
  // Faulting in a large fresh output 4 KB at a time takes longer than computing it.
  static void prepare_to_fill([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHugePage = 2 << 20;
    if (bytes < 2 * kHugePage) return;
    const auto address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
    const uintptr_t end = (address + bytes) & -kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }

  static constexpr int64_t kRowOverhead = 16;       // What starting a row costs, in elements.
  static constexpr int64_t kSmallBytes = 64 << 10;  // Not worth the microseconds of a tensor.

  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(void* memory) const { operator delete(memory, kLine); }
  };
  std::vector<std::unique_ptr<void, Free>> small_scratch_;
};

}  // namespace paddle_ops
