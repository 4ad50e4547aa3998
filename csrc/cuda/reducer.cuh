// The arithmetic of the segment loop: a team gathers rows, or partial results, and reduces them.
#pragma once

#include "cuda/batch.cuh"

namespace paddle_ops {

template <class T, Reduction kReduction, bool kMasked>
struct Reducer {
  using A = Acc<T>;
  static constexpr bool kIsMax = kReduction == Reduction::kMax;
  template <int N>
  using State = std::conditional_t<kIsMax, Best<A, N>, Vec<A, N>>;

  BatchReader<T> reader;
  Matrix partial_values, partial_entries;  // A row per slot.

  // This lane's columns of a segment or a part; complete in the lanes whose entry_lane() is 0.
  template <class Batches, int N>
  KERNEL_INLINE State<N> reduce(const Team<T, N>& team, const Segment& segment, int64_t c) const {
    State<N> state = empty<N>(segment.begin);
    Batches batch(reader, team, segment, c);
    batch.for_each([&] {
      Words<T, N> words[Batches::kSize];
      [[maybe_unused]] Words<int32_t, N> winners[Batches::kSize];
      UNROLL for (int i = 0; i < Batches::kSize; ++i) {
        words[i] = Words<T, N>::read(batch.source(i, c));
        if constexpr (kMasked) {
          winners[i] = reader.template read_winners<N>(segment.index, batch.row(i), c);
        }
      }
      UNROLL for (int i = 0; i < Batches::kSize; ++i) {
        const A weight = batch.weight(i);
        Vec<A, N> term =
            words[i].template unpack<A>() * (kIsMax && reader.gather.negated ? -weight : weight);
        if constexpr (kIsMax) {
          add(state, {term, splat<N>(IntLike<A>(batch.entry(i)))});
        } else {
          if constexpr (kMasked) term = where_won(winners[i], batch.position(i), term);
          add(state, term, batch.is_live(i));
        }
      }
    });
    return across_entries(team, state);
  }

  // The same for every `stride`-th of the segment's slots in [begin, end).
  template <int N>
  KERNEL_INLINE State<N> fold(const Team<T, N>& team, const Segment& segment, uint32_t begin,
                              uint32_t end, uint32_t stride, int64_t c) const {
    constexpr int kInFlight = lesser<int>(128 / sizeof(State<N>), 8);
    const uint32_t step = team.entry_lanes() * stride;
    State<N> state = empty<N>(segment.begin);
    for (uint32_t first = begin + team.entry_lane() * stride; first < end;
         first += kInFlight * step) {
      State<N> parts[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        parts[i] = restore<N>(first + i * step < end ? first + i * step : first, c);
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

  template <int N, class F>
  KERNEL_INLINE void save(const Team<T, N>& team, uint32_t slot, F state_at) const {
    team.results(partial_values.width, state_at, [&](int64_t c, const State<N>& state) {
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

}  // namespace paddle_ops
