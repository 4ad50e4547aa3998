// Steps on several entries at once, one to a lane, for the kernels of width 1.
#pragma once

#include <array>

#include "cpu/vector.h"

namespace paddle_ops {

template <class T>
inline constexpr int kEntryLanes = lesser(kRegisterLanes<Acc<T>>, 8);

template <int N>
KERNEL_INLINE bool all_below(const int32_t* indices, uint32_t limit) {
#if defined(__AVX512F__)
  if constexpr (N == 16)
    return !_mm512_cmpge_epu32_mask(simd::read<__m512i>(indices), _mm512_set1_epi32(limit));
  if constexpr (N == 8)
    return !_mm256_cmpge_epu32_mask(simd::read<__m256i>(indices), _mm256_set1_epi32(limit));
#endif
  const auto is_beyond = simd::read<Register<uint32_t, N>>(indices) >= limit;
#if defined(__AVX2__)
  if constexpr (N == 8) return !_mm256_movemask_ps(__m256(is_beyond));
  if constexpr (N == 4) return !_mm_movemask_ps(__m128(is_beyond));
#endif
  const auto words = simd::bits_as<std::array<uint64_t, N / 2>>(is_beyond);
  uint64_t any = 0;
  UNROLL for (int i = 0; i < N / 2; ++i) any |= words[i];
  return !any;
}

// N indices in registers. Loads are the limit, so each takes two.
template <int N>
struct IndexPairs {
  static_assert(std::endian::native == std::endian::little);
  uint64_t pairs[N / 2];

  KERNEL_INLINE explicit IndexPairs(const int32_t* indices) {
    UNROLL for (int i = 0; i < N / 2; ++i) {
      // The compiler would split the load again.
      pairs[i] = in_register(simd::read<uint64_t>(indices + 2 * i));
    }
  }

  KERNEL_INLINE int64_t operator[](int i) const { return uint32_t(pairs[i / 2] >> i % 2 * 32); }

  // base[index i * stride] in lane i. This beats the gather instructions of AVX2 and AVX-512.
  template <class T>
  KERNEL_INLINE Vec<Acc<T>, N> gather(const T* base, int64_t stride) const {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Vec<Acc<T>, N>{Register<Acc<T>, N>{load<1>(base + (*this)[I] * stride).part[0]...}};
    }(std::make_integer_sequence<int, N>());
  }
};

// The same for indices that are not checked yet. Returns false unless all are below `limit`.
template <int N, class T>
KERNEL_INLINE bool gather_checked(Vec<Acc<T>, N>& lanes, const T* base, int64_t stride,
                                  const int32_t* indices, uint32_t limit) {
  if (!all_below<N>(indices, limit)) [[unlikely]]
    return false;
  lanes = IndexPairs<N>(indices).gather(base, stride);
  return true;
}

// Fills factors[begin, end) N at a time. What lands past a segment, the next one overwrites.
template <int N, class T>
KERNEL_INLINE void spread_factor(Acc<T>* factors, int64_t begin, int64_t end, const T* from) {
  const auto factor = splat<N>(load<1>(from).part[0]);
  store(factors + begin, factor);
  if (end - begin <= N) return;
  for (int64_t aligned = (begin & -N) + N; aligned < end; aligned += N)
    store(factors + aligned, factor);
}

}  // namespace paddle_ops
