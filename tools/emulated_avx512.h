// Makes an AVX2 build take the AVX-512 library's paths, so that machines without AVX-512 can test
// their logic. `make emulated-avx512` puts this before every source.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

template <class Lane, int kBytes>
struct Lanes {
  typedef Lane type __attribute__((vector_size(kBytes)));
};

template <class Lane, class Register>
auto lanes_of(Register value) {
  return typename Lanes<Lane, sizeof(Register)>::type(value);
}

using Words = Lanes<uint32_t, 64>::type;
using Shorts = Lanes<uint16_t, 32>::type;

// A bit for each lane of a comparison.
template <class Comparison>
uint16_t mask_of(Comparison holds) {
  uint16_t mask = 0;
  for (unsigned i = 0; i < sizeof(holds) / 4; ++i) mask |= (holds[i] != 0) << i;
  return mask;
}

template <class Register>
uint16_t at_least(Register a, Register b) {
  return mask_of(lanes_of<uint32_t>(a) >= lanes_of<uint32_t>(b));
}

template <class Lane, class Register>
void store_masked(void* to, uint64_t mask, Register value) {
  for (unsigned i = 0; i < sizeof(value) / sizeof(Lane); ++i) {
    const Lane lane = lanes_of<Lane>(value)[i];
    if (mask >> i & 1) std::memcpy(static_cast<char*>(to) + i * sizeof(Lane), &lane, sizeof(Lane));
  }
}

inline void stream(void* to, __m512i value) {
  if (reinterpret_cast<uintptr_t>(to) % 64) std::abort();  // As the instruction faults.
  std::memcpy(to, &value, 64);
}

inline __m512 widen_halves(__m256i halves) {
  __m512 wide{};
  for (int i = 0; i < 16; ++i) wide[i] = _cvtsh_ss(Shorts(halves)[i]);
  return wide;
}

template <int kRounding>
__m256i narrow_to_halves(__m512 wide) {
  Shorts halves{};
  for (int i = 0; i < 16; ++i) halves[i] = _cvtss_sh(wide[i], kRounding);
  return __m256i(halves);
}

}  // namespace emulated

#define __AVX512F__ 1
#define __AVX512BW__ 1
// The kernels' asm statements only pin values to registers, and AVX2 has none of 64 bytes.
#define asm(...)

#define _mm512_set1_epi32(x) __m512i(emulated::Words{} + uint32_t(x))
#define _mm512_slli_epi32(x, bits) __m512i(emulated::Words(x) << (bits))
#define _mm512_cvtepu16_epi32(x) \
  __m512i(__builtin_convertvector(emulated::Shorts(x), emulated::Words))
#define _mm512_cvtepi32_epi16(x) \
  __m256i(__builtin_convertvector(emulated::Words(x), emulated::Shorts))
#define _mm512_cvtph_ps emulated::widen_halves
#define _mm512_cvtps_ph(x, rounding) emulated::narrow_to_halves<rounding>(x)
#define _mm256_cmpge_epu32_mask emulated::at_least
#define _mm512_cmpge_epu32_mask emulated::at_least
#define _mm512_stream_si512 emulated::stream
#define _mm_mask_storeu_epi16 emulated::store_masked<uint16_t>
#define _mm256_mask_storeu_epi16 emulated::store_masked<uint16_t>
#define _mm_mask_storeu_epi32 emulated::store_masked<uint32_t>
#define _mm256_mask_storeu_epi32 emulated::store_masked<uint32_t>
#define _mm512_mask_storeu_epi32 emulated::store_masked<uint32_t>
#define _mm256_mask_storeu_epi64 emulated::store_masked<uint64_t>
#define _mm512_mask_storeu_epi64 emulated::store_masked<uint64_t>
