// Runs a functor on tiles: an item, which stands for some rows, by the columns of one thread.
#pragma once

#include "backend/call.h"

namespace paddle_ops {

// Loads that a functor should start before it uses the first. The compiler cannot move one ahead of
// a store that may alias it, and the memory's full rate takes tens of KB in flight per SM.
template <int kWanted>
inline constexpr int kInFlight = kWanted;

// N elements that are about to be used. Until then they take no more registers than memory.
template <class T, int N>
struct Fetched {
  Words<T, N> words;

  static KERNEL_INLINE Fetched at(const T* from) { return {Words<T, N>::read(from)}; }
  KERNEL_INLINE Vec<Acc<T>, N> value() const { return words.template unpack<Acc<T>>(); }
};

// With a full-precision division, half-precision rows would be limited by arithmetic.
template <class A, int N>
KERNEL_INLINE Vec<A, N> sigmoid(const Vec<A, N>& x) {
  if constexpr (std::is_same_v<A, float>) {
    return map([](float v) { return __fdividef(1.0f, 1.0f + __expf(-v)); }, x);
  } else {
    return map([](double v) { return 1 / (1 + std::exp(-v)); }, x);
  }
}

// Sixteen bytes of accumulators. More would leave a filter and its window no room in registers.
template <class T>
inline constexpr int kTileLanes = kPack<Acc<T>>;

// Blocks that must fit on a multiprocessor. A functor that needs more registers asks for fewer.
template <class F>
inline constexpr int kTileBlocks = 4;
template <class F>
  requires(F::kBlocks > 0)
inline constexpr int kTileBlocks<F> = F::kBlocks;

template <class T, int N, class F>
__global__ void __launch_bounds__(kBlock, kTileBlocks<F>)
    tiles_kernel(const F f, int64_t items, int64_t packs) {
  assert_offsets_of(f);
  const int64_t item = thread_index() / packs;
  if (item < items) f(Lanes<N>{}, item, (thread_index() - item * packs) * N);
}

// Calls f(Lanes<N>, item, column) on tiles that cover the items and their columns.
template <class T, int = 1, class F>
void for_tiles(Call& call, const Work& work, const F& f) {
  const auto run = [&]<int N>(Lanes<N>) {
    call.launch(tiles_kernel<T, N, F>, work.items * (work.width / N), f, work.items,
                work.width / N);
  };
  constexpr int N = kTileLanes<T>;
  if (call.packs(N) && work.width % N == 0) return run(Lanes<N>{});
  run(Lanes<1>{});
}

}  // namespace paddle_ops
