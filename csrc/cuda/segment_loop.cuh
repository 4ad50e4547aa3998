// The segment loop on CUDA: for each segment, gather rows, reduce them in registers, run an
// epilogue. The later chunks of long segments go first, into scratch; no float is ever added
// atomically.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/chunks.cuh"
#include "cuda/dots.cuh"

namespace paddle_ops {

// The slots of a segment's later chunks, which are adjacent.
struct LaterSlots {
  uint32_t begin, end;

  KERNEL_INLINE explicit LaterSlots(const Segment& segment)
      : begin(uint32_t(segment.begin) / kChunk + 1),
        end(begin - 1 + ceil_div(uint32_t(segment.length()), kChunk)) {}
};

// A segment's slots are combined in groups of this many, so that teams can share a very long one.
inline constexpr uint32_t kSlotGroup = 128;

template <class T, Reduction kReduction, bool kMasked>
struct Reducer {
  using A = Acc<T>;
  static constexpr bool kIsMax = kReduction == Reduction::kMax;
  template <int N>
  using State = std::conditional_t<kIsMax, Best<A, N>, Vec<A, N>>;

  BatchReader<T> reader;
  Matrix partial_values, partial_entries;
  bool groups_are_folded;  // Whether FoldGroups leaves each group's result in its first slot.

  // This lane's columns of a segment's first chunk; complete in the lanes whose entry_lane() is 0.
  template <int N>
  KERNEL_INLINE State<N> reduce(const Team<T, N>& team, const Segment& segment, int64_t c) const {
    const Gather& gather = reader.gather;
    const uint32_t begin = segment.begin, end = lesser<uint32_t>(segment.end, begin + kChunk);
    const uint32_t step = team.entry_lanes();
    const int64_t head = gather.heads > 1 ? c / reader.head_width : 0;
    State<N> state = empty<N>(begin);
    for (uint32_t first = begin + team.entry_lane(); first < end; first += kRowsInFlight * step) {
      const Batch batch = reader.batch(first, step, end);
      reader.assert_in_range(batch);
      Words<T, N> words[kRowsInFlight];
      [[maybe_unused]] Words<int32_t, N> winners[kRowsInFlight];
      T scales[kRowsInFlight];
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        const uint32_t row = batch.rows[i], position = batch.positions[i];
        words[i] = Words<T, N>::read(reader.source.at(row, c));
        if constexpr (kMasked) winners[i] = reader.template read_winners<N>(segment.index, row, c);
        scales[i] = gather.weights ? *reader.weights.at(position, head) : T(1);
      }
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        const A scale = kIsMax && gather.negated ? -A(scales[i]) : A(scales[i]);
        Vec<A, N> term = words[i].template unpack<A>() * scale;
        if constexpr (kIsMax) {
          add(state, {term, splat<N>(IntLike<A>(batch.entries[i]))});
        } else {
          if constexpr (kMasked) term = where_won(winners[i], batch.positions[i], term);
          add(state, term, batch.live[i]);
        }
      }
    }
    return across_entries(team, state);
  }

  // The same for the slots [begin, end).
  template <int N>
  KERNEL_INLINE State<N> fold(const Team<T, N>& team, uint32_t begin, uint32_t end,
                              int64_t c) const {
    // More would take registers, and so a resident block, from the common case of short segments.
    constexpr int kInFlight = greater(2, lesser<int>(96 / sizeof(State<N>), 8));
    const uint32_t step = team.entry_lanes();
    State<N> state = empty<N>(0);
    for (uint32_t first = begin + team.entry_lane(); first < end; first += kInFlight * step) {
      State<N> parts[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        parts[i] = restore<N>(lesser(first + i * step, end - 1), c);
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) add(state, parts[i], first + i * step < end);
    }
    return across_entries(team, state);
  }

  template <int N>
  static KERNEL_INLINE State<N> empty([[maybe_unused]] uint32_t entry) {
    if constexpr (kIsMax) {
      return {splat<N>(-kInfinity<A>), splat<N>(IntLike<A>(entry))};
    } else {
      return {};
    }
  }

  // A maximum needs no `live`, since a repeated entry only ties with itself.
  template <class AnyState>
  static KERNEL_INLINE void add(AnyState& state, const AnyState& later,
                                [[maybe_unused]] bool live = true) {
    if constexpr (kIsMax) {
      state.challenge(later);
    } else {
      state = select(live, state + later, state);
    }
  }

  template <int N>
  static KERNEL_INLINE State<N> across_entries(const Team<T, N>& team, State<N> state) {
    if constexpr (kIsMax) {
      team.meet_across_entries([&](auto exchange) {
        state = in_entry_order(state, {exchange(state.value), exchange(state.entry)});
      });
      return state;
    } else {
      return team.across_entries(state, Plus{});
    }
  }

  // Lanes take entries in turn, so either of two may hold the earlier one.
  template <int N>
  static KERNEL_INLINE Best<A, N> in_entry_order(const Best<A, N>& a, const Best<A, N>& b) {
    Best<A, N> earlier, later;
    UNROLL for (int i = 0; i < N; ++i) {
      const bool keep = a.entry.part[i] <= b.entry.part[i];
      earlier.value.part[i] = keep ? a.value.part[i] : b.value.part[i];
      earlier.entry.part[i] = keep ? a.entry.part[i] : b.entry.part[i];
      later.value.part[i] = keep ? b.value.part[i] : a.value.part[i];
      later.entry.part[i] = keep ? b.entry.part[i] : a.entry.part[i];
    }
    earlier.challenge(later);
    return earlier;
  }

  // Reduces a later chunk into its slot.
  template <int N>
  KERNEL_INLINE void operator()(const Team<T, N>& team, const Segment& chunk) const {
    save(team, chunk.begin / kChunk, [&](int64_t c) { return reduce(team, chunk, c); });
  }

  template <int N, class F>
  KERNEL_INLINE void save(const Team<T, N>& team, uint32_t slot, F state_at) const {
    team.columns(partial_values.width, [&](auto, int64_t c) {
      const State<N> state = state_at(c);
      if (team.entry_lane() != 0) return;
      if constexpr (kIsMax) {
        store(partial_values.row<A>(slot) + c, state.value);
        store(partial_entries.row<int32_t>(slot) + c, state.entry);
      } else {
        store(partial_values.row<A>(slot) + c, state);
      }
    });
  }

  template <int N>
  KERNEL_INLINE State<N> restore(uint32_t slot, int64_t c) const {
    const Vec<A, N> value = load<N>(partial_values.row<A>(slot) + c);
    if constexpr (kIsMax) {
      return {value, load_as<IntLike<A>, N>(partial_entries.row<int32_t>(slot) + c)};
    } else {
      return value;
    }
  }
};

// Combines each group of slots into its first.
template <class AnyReducer>
struct FoldGroups {
  AnyReducer reducer;

  template <class T, int N>
  KERNEL_INLINE void operator()(const Team<T, N>& team, const Segment& chunk) const {
    const LaterSlots slots(reducer.reader.gather.segments[chunk.index]);
    const uint32_t slot = chunk.begin / kChunk, end = lesser(slot + kSlotGroup, slots.end);
    if ((slot - slots.begin) % kSlotGroup != 0) return;
    reducer.save(team, slot, [&](int64_t c) { return reducer.fold(team, slot, end, c); });
  }
};

// One segment's result, as an epilogue sees it. It is computed on demand and never stored.
template <class T, int N, class AnyReducer>
struct Reduced : Team<T, N> {
  const AnyReducer& reducer;
  Segment segment;

  // Calls f(column, value), where the value is a Vec of sums or a Best.
  template <class F>
  KERNEL_INLINE void for_each(F f) const {
    const Team<T, N>& team = *this;
    team.columns(reducer.partial_values.width, [&](auto, int64_t c) {
      auto state = reducer.reduce(team, segment, c);
      const LaterSlots slots(segment);
      for (uint32_t slot = slots.begin; slot < slots.end; slot += kSlotGroup) {
        const uint32_t end = lesser(slot + (reducer.groups_are_folded ? 1 : kSlotGroup), slots.end);
        AnyReducer::add(state, reducer.fold(team, slot, end, c));
      }
      if (team.entry_lane() == 0) f(c, state);
    });
  }
};

template <class AnyReducer, class Epilogue>
struct FinishSegment {
  AnyReducer reducer;
  Epilogue epilogue;

  template <class T, int N>
  KERNEL_INLINE void operator()(const Team<T, N>& team, const Segment& segment) const {
    epilogue(segment, Reduced<T, N, AnyReducer>{team, reducer, segment});
  }
};

template <class T, Reduction kReduction, bool kMasked, class Epilogue>
void launch_segment_loop(Call& call, const Gather& gather, const Epilogue& epilogue) {
  using AnyReducer = Reducer<T, kReduction, kMasked>;
  const int64_t slots = gather.segments.slots(), width = gather.source.width;
  // Folding changes no result. It costs a launch, so it needs a segment that is surely very long.
  const bool folds = gather.segments.entries / (2 * kSlotGroup * kChunk) >=
                     greater<int64_t>(gather.segments.count, 1);
  const AnyReducer reducer{
      {gather},
      {call.scratch<Acc<T>>(slots, width), slots, width, width},
      {call.scratch<int32_t>(AnyReducer::kIsMax ? slots : 0, width), slots, width, width},
      folds};
  for_chunks<T, Chunks::kLater>(call, gather.segments, width, gather.head_width(), reducer);
  if (folds) {
    for_chunks<T, Chunks::kLater>(call, gather.segments, width, gather.head_width(),
                                  FoldGroups<AnyReducer>{reducer});
  }
  for_chunks<T, Chunks::kFirst>(call, gather.segments, width, gather.head_width(),
                                FinishSegment<AnyReducer, Epilogue>{reducer, epilogue});
}

// Calls epilogue(segment, reduced) for every segment. Only the plain sums take a mask.
template <class T, Reduction kReduction, class Epilogue>
void reduce_segments(Call& call, const Gather& gather, const Epilogue& epilogue) {
  if constexpr (requires { epilogue.plain_target(); }) {
    if (gather.winners) return launch_segment_loop<T, kReduction, true>(call, gather, epilogue);
  }
  launch_segment_loop<T, kReduction, false>(call, gather, epilogue);
}

// An optimizer's epilogue needs no loop of its own here, since every sum is formed on demand.
template <class T, class Epilogue>
void update_segments(Call& call, const Gather& gather, const Epilogue& epilogue) {
  reduce_segments<T, Reduction::kSum>(call, gather, epilogue);
}

template <class T, Reduction kReduction, class Epilogue>
void reduce_segments(Call& call, const Gather& gather, const Epilogue& epilogue, const Dots& dots) {
  reduce_segments<T, kReduction>(call, gather, epilogue);
  dot_segments<T>(call, gather, dots);
}

}  // namespace paddle_ops
