// Reads a single column for a pattern so dense that neighbouring entries lie close together in it.
//
// Picking 16 entries out of a few registers of the column takes fewer steps than loading each. Only
// AVX-512 can pick from enough columns at once.
#pragma once

#include "cpu/entry_lanes.h"
#include "cpu/tile.h"

namespace paddle_ops {

inline constexpr int kWindowRows = 32, kFewestWindows = 2, kMostWindows = 4;

template <class T>
inline constexpr bool kReadsWindows = kRegisterBytes == 64 && std::is_same_v<Acc<T>, float>;

// A ColumnReader for an adjacent source of at least kWindows * kWindowRows rows.
template <class T, int kWindows>
struct WindowReader;

#ifdef __AVX512F__
template <class T, int kWindows>
struct WindowReader {
  static constexpr int N = 16;
  static_assert(N <= kLookahead);
  const T* source;
  const int32_t* rows;
  uint32_t row_limit;
  __m512i multiples[kWindows + 1];  // Of kWindowRows.

  KERNEL_INLINE explicit WindowReader(const Tile<T>& tile)
      : source(tile.source.template row<T>(0)), rows(tile.rows), row_limit(tile.row_limit) {
    UNROLL for (int i = 0; i <= kWindows; ++i) {
      __m512i multiple = _mm512_set1_epi32(i * kWindowRows);
      asm("" : "+v"(multiple));  // GCC would form a constant anew in every step.
      multiples[i] = multiple;
    }
  }

  // The windows lie inside the source, so an index that falls into one needs no other check.
  KERNEL_INLINE bool read(Vec<float, N>& lanes, int64_t e, int64_t count) const {
    const uint32_t first = lesser<uint32_t>(rows[e] & -N, row_limit - kWindows * kWindowRows);
    const auto places = __m512i(simd::read<Register<uint32_t, N>>(rows + e) - first);
    if (_mm512_mask_cmpge_epu32_mask(first_marks(count), places, multiples[kWindows])) [[unlikely]]
      return gather_checked(lanes, source, 1, rows + e, row_limit);
    lanes = {pick<kWindows>(source + first, places)};
    return true;
  }

 private:
  template <int kCount>
  KERNEL_INLINE __m512 pick(const T* from, __m512i places) const {
    if constexpr (kCount == 1) {
      return _mm512_permutex2var_ps(load<N>(from).part[0], places, load<N>(from + N).part[0]);
    } else {
      constexpr int kLow = std::bit_floor<unsigned>(kCount - 1);
      return _mm512_mask_blend_ps(_mm512_test_epi32_mask(places, multiples[kLow]),
                                  pick<kLow>(from, places),
                                  pick<kCount - kLow>(from + kLow * kWindowRows, places));
    }
  }
};
#endif

}  // namespace paddle_ops
