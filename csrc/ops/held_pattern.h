// Reconciles a module's pattern buffers, which other tools write, with our own copy of them.
//
// The usual call only finds them equal. Anything else is rare, and is the work of one crew: a CPU
// thread, or one CUDA block. So the GPU follows a change without telling the host.
#pragma once

#include "core/config.h"
#include "ops/pattern.h"

namespace paddle_ops {

// The numbers match those in paddle_ops/sparse/held.py.
enum class Verdict {
  kSame,
  kTaken,     // The buffers hold another pattern that matches its checksum. The copy now does too.
  kRepaired,  // A moving average had truncated some numbers, which are restored from the copy.
  kDamaged,
};

template <class Index>
struct Mirrored {
  Index *given, *copy;
  int64_t count;
};

struct HeldPattern {
  Mirrored<int64_t> offsets;
  Mirrored<int32_t> indices, order;
  Mirrored<int64_t> checksum;
  int64_t minor;
  int64_t *lock, *transpose_is_old;
  // The three parts of the copy's transpose, if one is kept.
  int32_t *transpose = nullptr, *transpose_rows = nullptr, *transpose_order = nullptr;

  template <class F>
  KERNEL_INLINE void for_lists(F f) const {
    f(offsets), f(indices), f(order);
  }

  KERNEL_INLINE bool has_old_transpose() const { return transpose && *transpose_is_old; }
};

// What a crew finds in one pass over the buffers.
struct Findings {
  static constexpr unsigned kDiffers = 1, kIsNoDrift = 2, kIsInvalid = 4;
  static constexpr int kWords = 1024;

  unsigned long long total;
  unsigned flags;
  // Which numbers stayed somewhere, and which moved. An average treats equal numbers alike.
  unsigned stayed[kWords], moved[kWords];
};

// Whether averaging `before` with itself in float32, again and again, can give `now`. Each step
// truncates, until the pull of (1 - decay) outweighs the rounding: this allows a decay of 0.99999.
KERNEL_INLINE bool is_drift(int64_t now, int64_t before) {
  return uint64_t(before) <= uint64_t(kMaxIndex) && before - 1 - (before >> 6) <= now &&
         now <= before + (before >> 22);
}

KERNEL_INLINE unsigned flags_of(int64_t now, int64_t before) {
  if (now == before) return 0;
  return Findings::kDiffers | (is_drift(now, before) ? 0 : Findings::kIsNoDrift);
}

// Checkpoints hold this number, and `checksum_of` in paddle_ops/sparse/held.py computes it too.
KERNEL_INLINE int64_t checksum_of(uint64_t total) {
  constexpr uint64_t kFactor = 648391, kModulus = 1048573;
  return total % kModulus * kFactor % kModulus;
}

template <class Crew>
KERNEL_INLINE unsigned validity_flags(const Crew& crew, const HeldPattern& held) {
  const int64_t entries = held.indices.count;
  const Segments segments{held.offsets.given, held.offsets.count - 1, entries};
  const Indices indices{held.indices.given, held.minor}, order{held.order.given, entries};
  bool is_valid = true;
  crew.share(held.offsets.count, [&](int64_t i) { is_valid &= segments.is_valid_at(i); });
  crew.share(entries, [&](int64_t i) { is_valid &= indices.is_valid_at(i); });
  crew.share(held.order.count, [&](int64_t i) { is_valid &= order.is_valid_at(i); });
  return is_valid ? 0 : Findings::kIsInvalid;
}

template <class Crew>
KERNEL_INLINE Verdict judge(const Crew& crew, const HeldPattern& held, Findings& found) {
  crew.share(Findings::kWords, [&](int64_t i) { found.stayed[i] = found.moved[i] = 0; });
  crew.share(1, [&](int64_t) { found.total = found.flags = 0; });
  crew.meet();

  const int64_t checksum = *held.checksum.given;
  unsigned flags = flags_of(checksum, *held.checksum.copy) | validity_flags(crew, held);
  unsigned long long total = 0;
  held.for_lists([&](const auto& list) {
    crew.share(list.count, [&](int64_t i) {
      const int64_t now = list.given[i], before = list.copy[i];
      total += now, flags |= flags_of(now, before);
      if (uint64_t(before) < 32 * Findings::kWords)
        crew.unite((now == before ? found.stayed : found.moved) + before / 32, 1u << before % 32);
    });
  });
  crew.add(&found.total, total);
  crew.meet();
  crew.share(Findings::kWords, [&](int64_t i) {
    if (found.stayed[i] & found.moved[i]) flags |= Findings::kIsNoDrift;
  });
  crew.unite(&found.flags, flags);
  crew.meet();

  flags = found.flags;
  const bool differs = flags & Findings::kDiffers;
  if (!(flags & Findings::kIsInvalid) && checksum_of(found.total) == checksum)
    return differs ? Verdict::kTaken : Verdict::kSame;
  return differs && !(flags & Findings::kIsNoDrift) ? Verdict::kRepaired : Verdict::kDamaged;
}

// Heapsort, which needs no memory. `carried` moves with the keys.
KERNEL_INLINE void sort_pairs(int32_t* keys, int32_t* carried, int64_t count) {
  const auto exchange = [&](int64_t a, int64_t b) {
    const int32_t key = keys[a], other = carried[a];
    keys[a] = keys[b], carried[a] = carried[b];
    keys[b] = key, carried[b] = other;
  };
  const auto sink = [&](int64_t at, int64_t end) {
    for (int64_t child; (child = 2 * at + 1) < end; at = child) {
      child += child + 1 < end && keys[child + 1] > keys[child];
      if (keys[at] >= keys[child]) break;
      exchange(at, child);
    }
  };
  for (int64_t i = count / 2; i-- > 0;) sink(i, count);
  for (int64_t end = count; --end > 0;) exchange(0, end), sink(0, end);
}

// Gives what `write_transpose` does, but needs neither scratch memory nor a launch of its own.
template <class Crew>
KERNEL_INLINE void transpose_again(const Crew& crew, const HeldPattern& held) {
  const int64_t entries = held.indices.count;
  auto* offsets = reinterpret_cast<unsigned long long*>(held.transpose);
  int32_t *rows = held.transpose_rows, *positions = held.transpose_order;
  const auto for_entries = [&](auto f) {
    crew.share(entries, [&](int64_t e) {
      if (const uint64_t column = held.indices.copy[e]; column < uint64_t(held.minor)) f(e, column);
    });
    crew.meet();
  };

  // A column's end first counts its entries, then moves from its start as they arrive.
  unsigned long long* ends = offsets + 1;
  crew.share(held.minor + 1, [&](int64_t i) { offsets[i] = 0; });
  crew.meet();
  for_entries([&](int64_t, int64_t column) { crew.add(ends + column, 1); });
  crew.share(1, [&](int64_t) {
    for (int64_t column = 0, start = 0; column < held.minor; ++column) {
      const int64_t length = ends[column];
      ends[column] = start, start += length;
    }
  });
  crew.meet();
  for_entries([&](int64_t e, int64_t column) {
    const int64_t slot = crew.add(ends + column, 1);
    const int64_t* row_ends = held.offsets.copy + 1;
    rows[slot] = first_where(0, held.offsets.count - 1, [&](int64_t r) { return row_ends[r] > e; });
    positions[slot] = held.order.count ? held.order.copy[e] : e;
  });
  crew.share(held.minor, [&](int64_t column) {
    const int64_t start = offsets[column];
    sort_pairs(positions + start, rows + start, ends[column] - start);
  });
}

// Unless they are damaged, the buffers, the copy and its transpose agree afterwards.
template <class Crew>
KERNEL_INLINE Verdict reconcile(const Crew& crew, const HeldPattern& held, Findings& found) {
  const bool was_old = *held.transpose_is_old;
  const Verdict verdict = judge(crew, held, found);
  if (verdict == Verdict::kDamaged) return verdict;
  const auto level = [&](const auto& list) {
    crew.share(list.count, [&](int64_t i) {
      if (verdict == Verdict::kTaken) list.copy[i] = list.given[i];
      if (verdict == Verdict::kRepaired) list.given[i] = list.copy[i];
    });
  };
  held.for_lists(level), level(held.checksum);
  crew.meet();
  // A CUDA graph that was captured before the transpose existed leaves it to a later call.
  const bool is_old = was_old || verdict == Verdict::kTaken;
  if (is_old && held.transpose) transpose_again(crew, held);
  crew.share(1, [&](int64_t) { *held.transpose_is_old = is_old && !held.transpose; });
  return verdict;
}

// The GPU always answers kSame, and asserts on damage if it is `strict`.
Verdict reconcile_if_changed(Call& call, const HeldPattern& held, bool strict);

template <class Index>
Mirrored<Index> mirrored(Call& call, const char* name, const Tensor& given, const Tensor& copy) {
  const int64_t count = count_of(name, copy);
  require(copy.is_contiguous(), "the copy of ", name, " must be contiguous");
  // As an index array, the copy may not overlap the transpose that is built from it.
  return {call.output_array<Index>(name, given, {count, 1, Call::index_dtype<Index>()}),
          const_cast<Index*>(call.index_array<Index>("the copy", copy, count)), count};
}

// `state` holds the copy's checksum, a lock, and whether the transpose is out of date.
inline int64_t reconcile_pattern(const Tensor& indptr, const Tensor& indices, const Tensor& order,
                                 const Tensor& checksum, const Tensor& own_offsets,
                                 const Tensor& own_indices, const Tensor& own_order,
                                 const Tensor& state, const OptionalTensor& transpose,
                                 int64_t minor, bool strict) {
  Call call(state);
  require_index_size("the size that indices refer to", minor);
  require(checksum.numel() == 1 && checksum.scalar_type() == ScalarType::Long &&
              checksum.is_cuda() == state.is_cuda() &&
              checksum.get_device_index() == state.get_device_index(),
          "checksum must be one int64 on the device of the other arguments");
  int64_t* notes = call.output_array<int64_t>("state", state, {3, 1, ScalarType::Long});
  HeldPattern held{mirrored<int64_t>(call, "indptr", indptr, own_offsets),
                   mirrored<int32_t>(call, "indices", indices, own_indices),
                   mirrored<int32_t>(call, "order", order, own_order),
                   {static_cast<int64_t*>(checksum.data_ptr()), notes, 1},
                   minor,
                   notes + 1,
                   notes + 2};
  const int64_t entries = entry_count("indices", own_indices);
  require(held.offsets.count > 0, "indptr is empty, expected at least the leading 0");
  require(held.order.count == 0 || held.order.count == entries, "order has ", held.order.count,
          " entries, expected ", entries);
  if (transpose) {
    const TransposeLayout layout{minor, entries};
    const Shape shape{layout.size(), 1, ScalarType::Int};
    held.transpose = call.output_array<int32_t>("transpose", *transpose, shape);
    held.transpose_rows = held.transpose + layout.indices();
    held.transpose_order = held.transpose + layout.order();
    require(reinterpret_cast<uintptr_t>(held.transpose) % 8 == 0, "transpose is not aligned");
  }
  return int64_t(reconcile_if_changed(call, held, strict));
}

PADDLE_OPS_ENTRIES(held_pattern) {
  entries.add<&reconcile_pattern>(
      "reconcile_pattern",
      "(Tensor(a!) indptr, Tensor(b!) indices, Tensor(c!) order, Tensor(d!) checksum, "
      "Tensor(e!) own_offsets, Tensor(f!) own_indices, Tensor(g!) own_order, Tensor(h!) state, "
      "Tensor(i!)? transpose, int minor, bool strict=True) -> int");
}

}  // namespace paddle_ops
