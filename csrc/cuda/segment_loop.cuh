// The segment loop on CUDA: for each segment, gather rows, reduce them in registers, run an
// epilogue. The later chunks of long segments go first, into scratch; no float is ever added
// atomically.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/dots.cuh"

namespace paddle_ops {

inline constexpr int kRowsInFlight = 4;

template <class T, Reduction kReduction, bool kMasked>
struct Reducer {
  using A = Acc<T>;
  static constexpr bool kIsMax = kReduction == Reduction::kMax;
  template <int N>
  using State = std::conditional_t<kIsMax, Best<A, N>, Vec<A, N>>;

  Gather gather;
  Matrix partial_values, partial_entries;

  // This lane's columns of one chunk; complete in the lanes whose entry_lane() is 0.
  template <int N>
  KERNEL_INLINE State<N> reduce(const Team<T, N>& team, const Segment& chunk, int64_t c) const {
    const int head = gather.heads > 1 ? c / gather.head_width() : 0;
    const int length = chunk.length(), step = team.entry_lanes();
    const T* weights = static_cast<const T*>(gather.weights);
    State<N> state{};
    if constexpr (kIsMax) state = {splat<N>(-kInfinity<A>), splat<N>(IntLike<A>(chunk.begin))};

    for (int first = team.entry_lane(); first < length; first += kRowsInFlight * step) {
      // Indices first, then rows, then arithmetic, so that the loads of each kind overlap.
      // Past the end the last entry is read again, which keeps them free of branches.
      int32_t rows[kRowsInFlight], positions[kRowsInFlight];
      bool in_range = true;
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        const int32_t e = chunk.begin + lesser(first + i * step, length - 1);
        rows[i] = gather.rows ? gather.rows.data[e] : e;
        positions[i] = gather.order ? gather.order.data[e] : e;
        in_range &= uint32_t(rows[i]) < lesser(gather.source.rows, kMaxIndex + 1) &&
                    uint32_t(positions[i]) < gather.segments.entries;
      }
      DEVICE_ASSERT(in_range && "paddle_ops: an index is out of range");
      Words<T, N> words[kRowsInFlight];
      A scales[kRowsInFlight];
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        words[i] = Words<T, N>::read(gather.source.row<T>(rows[i]) + c);
        scales[i] = weights ? A(weights[positions[i] * gather.heads + head]) : A(1);
      }
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        if (first + i * step >= length) break;
        const Vec<A, N> term =
            words[i].template unpack<A>() * (kIsMax && gather.negated ? -scales[i] : scales[i]);
        if constexpr (kIsMax) {
          state.challenge({term, splat<N>(IntLike<A>(chunk.begin + first + i * step))});
        } else if constexpr (kMasked) {
          const int32_t* winners =
              gather.winners.row<int32_t>(gather.winners_by_segment ? chunk.index : rows[i]);
          state = state + where_equal(load_as<IntLike<A>, N>(winners + c), positions[i], term);
        } else {
          state = state + term;
        }
      }
    }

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
    const int64_t slot = chunk.begin / kChunk;
    team.columns(gather.source.width, [&](auto, int64_t c) {
      const State<N> state = reduce(team, chunk, c);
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
  KERNEL_INLINE void add_slot(State<N>& state, int64_t slot, int64_t c) const {
    const Vec<A, N> value = load<N>(partial_values.row<A>(slot) + c);
    if constexpr (kIsMax) {
      state.challenge({value, load_as<IntLike<A>, N>(partial_entries.row<int32_t>(slot) + c)});
    } else {
      state = state + value;
    }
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
    team.columns(reducer.gather.source.width, [&](auto, int64_t c) {
      auto state = reducer.reduce(team, segment.first_chunk(), c);
      if (team.entry_lane() != 0) return;
      segment.for_later_slots([&](int64_t slot) { reducer.template add_slot<N>(state, slot, c); });
      f(c, state);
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
  const AnyReducer reducer{
      gather,
      {call.scratch<Acc<T>>(slots, width), slots, width, width},
      {call.scratch<int32_t>(AnyReducer::kIsMax ? slots : 0, width), slots, width, width}};
  for_chunks<T, Chunks::kLater>(call, gather.segments, width, gather.head_width(), reducer);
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
