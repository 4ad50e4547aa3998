// SIMD registers through GCC/Clang vector extensions, and their loads and stores in any dtype.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/views.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace paddle_ops {

#if defined(__AVX512F__)
inline constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kRegisterBytes = 32;
#else
inline constexpr int kRegisterBytes = 16;
#endif

template <class A>
inline constexpr int kRegisterLanes = kRegisterBytes / sizeof(A);

template <class A, int N>
struct RegisterOf {
  typedef A type __attribute__((vector_size(N * sizeof(A))));
};
template <class A>
struct RegisterOf<A, 1> {
  using type = A;
};
template <class A, int N>
using Register = typename RegisterOf<A, N>::type;

}  // namespace paddle_ops

#include "core/vector.h"

namespace paddle_ops {
namespace simd {

template <class R>
KERNEL_INLINE R read(const void* from) {
  R value;
  std::memcpy(&value, from, sizeof(R));
  return value;
}

template <class R, class T>
KERNEL_INLINE void write(T* to, R value) {
  std::memcpy(static_cast<void*>(to), &value, sizeof(R));
}

template <class To, int N, class From>
KERNEL_INLINE Register<To, N> convert(From value) {
  if constexpr (N == 1) {
    return To(value);
  } else {
    return __builtin_convertvector(value, Register<To, N>);
  }
}

template <class To, class From>
KERNEL_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// a0 b0 a1 b1 ..., in two registers.
template <int N, class R>
KERNEL_INLINE std::pair<R, R> interleave(R a, R b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return std::pair<R, R>{__builtin_shufflevector(a, b, (I / 2 + I % 2 * N)...),
                           __builtin_shufflevector(a, b, (N / 2 + I / 2 + I % 2 * N)...)};
  }(std::make_integer_sequence<int, N>());
}

// GCC 12 splits or scalarises the 16-bit conversions below unless they are spelled as intrinsics.
template <int N>
KERNEL_INLINE Register<float, N> widen(const BFloat16* from) {
  using R = Register<float, N>;
#ifdef __AVX512F__
  if constexpr (N == 16)
    return R(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(from)), 16));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return R(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16));
#endif
#ifdef __SSE2__
  if constexpr (N == 4) return R(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from)));
#endif
  return bits_as<R>(convert<uint32_t, N>(read<Register<uint16_t, N>>(from)) << 16);
}

template <int N>
KERNEL_INLINE Register<float, N> widen(const Half* from) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_cvtph_ps(read<__m256i>(from));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(read<__m128i>(from));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_loadu_si64(from));
  if constexpr (N == 1) return _cvtsh_ss(from->x);
#endif
  // Moving the bits into a float's fields and rescaling also handles subnormals.
  using R = Register<float, N>;
  using Bits = Register<uint32_t, N>;
  const Bits half = convert<uint32_t, N>(read<Register<uint16_t, N>>(from));
  const Bits magnitude = half & 0x7fff, shifted = magnitude << 13;
  const Bits subnormal = bits_as<Bits>(bits_as<R>(shifted + (113u << 23)) - 0x1p-14f);
  const Bits finite = magnitude < 0x400 ? subnormal : shifted + (112u << 23);
  return bits_as<R>((magnitude >= 0x7c00 ? shifted | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

// The nearest bfloat16 in the high half of each lane. The low half is left over.
template <int N>
KERNEL_INLINE Register<uint32_t, N> round_to_high_half(Register<float, N> value) {
  const auto bits = bits_as<Register<uint32_t, N>>(value);
  return value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
}

template <int N>
KERNEL_INLINE void narrow(BFloat16* to, Register<float, N> value) {
  const auto rounded = round_to_high_half<N>(value) >> 16;
#ifdef __AVX512F__
  if constexpr (N == 16) return write(to, _mm512_cvtepi32_epi16(__m512i(rounded)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    const auto both = __m256i(rounded);
    const __m128i low = _mm256_castsi256_si128(both), high = _mm256_extracti128_si256(both, 1);
    return write(to, _mm_packus_epi32(low, high));
  }
#endif
  write(to, convert<uint16_t, N>(rounded));
}

template <int N>
KERNEL_INLINE void narrow(Half* to, Register<float, N> value) {
#ifdef __AVX512F__
  if constexpr (N == 16) return write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (N == 4) return _mm_storeu_si64(to, _mm_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
  float lanes[N];
  write(lanes, value);
  for (int i = 0; i < N; ++i) to[i] = Half(lanes[i]);
}

#ifdef __AVX2__
template <int kBytes>
KERNEL_INLINE void stream(void* to, const void* from) {
  if constexpr (kBytes == 16) {
    _mm_stream_si128(static_cast<__m128i*>(to), read<__m128i>(from));
  } else if constexpr (kBytes == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(to), read<__m256i>(from));
  } else {
    static_assert(kBytes == 64);
    _mm512_stream_si512(static_cast<__m512i*>(to), read<__m512i>(from));
  }
}
#endif

}  // namespace simd

template <class A, int N, class T>
KERNEL_INLINE Vec<A, N> load_as(const T* from) {
  constexpr int kLanes = Vec<A, N>::kPartLanes;
  Vec<A, N> result;
  UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
    if constexpr (sizeof(T) == 2) {
      result.part[i] = simd::widen<kLanes>(from + i * kLanes);
    } else {
      result.part[i] = simd::convert<A, kLanes>(simd::read<Register<T, kLanes>>(from + i * kLanes));
    }
  }
  return result;
}

template <int N, class T>
KERNEL_INLINE Vec<Acc<T>, N> load(const T* from) {
  return load_as<Acc<T>, N>(from);
}

template <class T, class A, int N>
KERNEL_INLINE void store(T* to, const Vec<A, N>& value) {
  constexpr int kLanes = Vec<A, N>::kPartLanes;
  UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
    if constexpr (sizeof(T) == 2) {
      simd::narrow<kLanes>(to + i * kLanes, value.part[i]);
    } else {
      simd::write(to + i * kLanes, simd::convert<T, kLanes>(value.part[i]));
    }
  }
}

// An ordinary store first reads its cache line, and evicts an operand for it. For a result that
// outgrows the cache anyway, streaming stores avoid both. Schedule::run ends them with a fence.
template <class T, class A, int N>
KERNEL_INLINE void store_result([[maybe_unused]] const Matrix& result, T* to,
                                const Vec<A, N>& value) {
#ifdef __AVX2__
  if constexpr (N * sizeof(T) >= 32) {
    if (result.streams) {
      // Register by register: a load that spans two recent stores would wait for both.
      constexpr int kLanes = Vec<A, N>::kPartLanes;
      UNROLL for (int i = 0; i < Vec<A, N>::kParts; ++i) {
        T lanes[kLanes];
        store(lanes, Vec<A, kLanes>{value.part[i]});
        simd::stream<sizeof(lanes)>(to + i * kLanes, lanes);
      }
      return;
    }
  }
#endif
  store(to, value);
}

// Hides where a value came from, so that the compiler keeps it in a register. It would otherwise
// repeat an address's index in every access, or a load in every use, and loads are the limit.
template <class Address>
KERNEL_INLINE Address in_register(Address address) {
  asm("" : "+r"(address));
  return address;
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> in_register(Vec<A, N> value) {
#ifdef __SSE2__
  UNROLL for (auto& part : value.part) asm("" : "+v"(part));
#endif
  return value;
}

inline void finish_stores() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Stores the lanes of one register whose bits are set in `marks`, which must be its first ones.
// Without AVX-512, at least one.
template <class T, class A, int N>
KERNEL_INLINE void store_marked(T* to, const Vec<A, N>& value, uint64_t marks) {
  T lanes[N];
  store(lanes, value);
#if defined(__AVX512BW__)
  constexpr int kBytes = N * sizeof(T);
  if constexpr (sizeof(T) == 2) {
    if constexpr (kBytes == 32)
      return _mm256_mask_storeu_epi16(to, marks, simd::read<__m256i>(lanes));
    if constexpr (kBytes == 16) return _mm_mask_storeu_epi16(to, marks, simd::read<__m128i>(lanes));
    if constexpr (kBytes == 8) return _mm_mask_storeu_epi16(to, marks & 15, _mm_loadu_si64(lanes));
  } else if constexpr (sizeof(T) == 4) {
    if constexpr (kBytes == 64)
      return _mm512_mask_storeu_epi32(to, marks, simd::read<__m512i>(lanes));
    if constexpr (kBytes == 32)
      return _mm256_mask_storeu_epi32(to, marks, simd::read<__m256i>(lanes));
    if constexpr (kBytes == 16) return _mm_mask_storeu_epi32(to, marks, simd::read<__m128i>(lanes));
  } else {
    if constexpr (kBytes == 64)
      return _mm512_mask_storeu_epi64(to, marks, simd::read<__m512i>(lanes));
    if constexpr (kBytes == 32)
      return _mm256_mask_storeu_epi64(to, marks, simd::read<__m256i>(lanes));
  }
#endif
  // Lanes past the count rewrite the last one, which takes no branch.
  const int64_t count = std::countr_one(marks);
  if (count >= N) return store(to, value);
  UNROLL for (int64_t i = 0; i < N - 1; ++i) to[lesser(i, count - 1)] = lanes[lesser(i, count - 1)];
}

// Marks the first `count` of up to 64 lanes.
KERNEL_INLINE uint64_t first_marks(int64_t count) { return count < 64 ? ~(~0ull << count) : ~0ull; }

template <class T, class A, int N>
KERNEL_INLINE void store_first(T* to, const Vec<A, N>& value, int64_t count) {
  store_marked(to, value, first_marks(count));
}

template <class To, class From, int N>
KERNEL_INLINE Vec<To, N> bits_as(const Vec<From, N>& value) {
  Vec<To, N> result;
  UNROLL for (int i = 0; i < Vec<To, N>::kParts; ++i) {
    result.part[i] = simd::bits_as<typename Vec<To, N>::Part>(value.part[i]);
  }
  return result;
}

// Two halves of a register.
template <class A, int N>
KERNEL_INLINE Vec<A, 2 * N> join(const Vec<A, N>& low, const Vec<A, N>& high) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Vec<A, 2 * N>{__builtin_shufflevector(low.part[0], high.part[0], I...)};
  }(std::make_integer_sequence<int, 2 * N>());
}

// 0, 1, 2, ...
template <class A, int N>
KERNEL_INLINE Vec<A, N> lane_numbers() {
  A lanes[N];
  UNROLL for (int i = 0; i < N; ++i) lanes[i] = A(i);
  return load_as<A, N>(lanes);
}

// `fill` in all but the first `count` lanes.
template <class A, int N>
KERNEL_INLINE Vec<A, N> keep_first(const Vec<A, N>& value, int64_t count, A fill) {
  const auto keep = [&](auto x, auto other, auto lane) {
    return lane < IntLike<A>(count) ? x : other;
  };
  return map(keep, value, splat<N>(fill), lane_numbers<IntLike<A>, N>());
}

// Combines the two halves of a vector until `kKept` lanes are left.
template <int kKept = 1, class A, int N, class Combine>
KERNEL_INLINE Vec<A, kKept> fold(const Vec<A, N>& value, Combine combine) {
  if constexpr (N == kKept) {
    return value;
  } else {
    Vec<A, N / 2> low, high;
    if constexpr (Vec<A, N>::kParts > 1) {
      UNROLL for (int i = 0; i < Vec<A, N / 2>::kParts; ++i) {
        low.part[i] = value.part[i];
        high.part[i] = value.part[i + Vec<A, N / 2>::kParts];
      }
    } else if constexpr (N == 2) {
      low.part[0] = value.part[0][0];
      high.part[0] = value.part[0][1];
    } else {
      [&]<int... I>(std::integer_sequence<int, I...>) {
        low.part[0] = __builtin_shufflevector(value.part[0], value.part[0], I...);
        high.part[0] = __builtin_shufflevector(value.part[0], value.part[0], (I + N / 2)...);
      }(std::make_integer_sequence<int, N / 2>());
    }
    return fold<kKept>(combine(low, high), combine);
  }
}

template <class A, int N>
KERNEL_INLINE A sum_lanes(const Vec<A, N>& value) {
  return fold(value, Plus{}).part[0];
}

// The largest of the values when they are read as unsigned, so a negative one if there is any.
template <class Index>
KERNEL_INLINE Index largest_unsigned(const Index* values, int64_t count) {
  using Unsigned = std::make_unsigned_t<Index>;
  constexpr int N = kRegisterLanes<Unsigned>;
  const auto* at = reinterpret_cast<const Unsigned*>(values);
  if (count < N) return *std::max_element(at, at + count);
  Vec<Unsigned, N> largest = load_as<Unsigned, N>(at + count - N);
  for (int64_t i = 0; i + N < count; i += N)
    largest = Larger{}(largest, load_as<Unsigned, N>(at + i));
  return fold(largest, Larger{}).part[0];
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> square_root(const Vec<A, N>& value) {
  A lanes[N];
  store(lanes, value);
  for (int i = 0; i < N; ++i) lanes[i] = std::sqrt(lanes[i]);  // One instruction: no errno is set.
  return load<N>(lanes);
}

// a * b + c, rounded alike wherever it stands. Clang fuses the operators only in some places.
template <class A, int N>
KERNEL_INLINE Vec<A, N> multiply_add(const Vec<A, N>& a, const Vec<A, N>& b, const Vec<A, N>& c) {
  const auto in_one_expression = [](auto x, auto y, auto z) {
#ifdef __clang__
#pragma clang fp contract(on)
#endif
    return x * y + z;
  };
  return map(in_one_expression, a, b, c);
}

// e^x for x <= 0 or NaN, within two units in the last place. Subnormal results become 0.
template <class A, int N>
KERNEL_INLINE Vec<A, N> exp_nonpositive(const Vec<A, N>& x) {
  constexpr bool kDouble = sizeof(A) == 8;
  constexpr int kMantissa = kDouble ? 52 : 23, kBias = kDouble ? 1023 : 127;
  constexpr int kDegree = kDouble ? 13 : 7;
  constexpr A kLowest = kDouble ? -708 : -87;
  // Adding this rounds to an integer n and leaves the biased exponent of 2^n in the low bits.
  constexpr A kRounder = (kDouble ? 0x1.8p52 : 0x1.8p23) + kBias;
  constexpr A kLog2High = 0.693145751953125, kLog2Low = 1.42860682030941723212e-6;
  using Bits = std::make_unsigned_t<IntLike<A>>;

  const Vec<A, N> shifted = x * A(1.4426950408889634) + kRounder, n = shifted - kRounder;
  const Vec<A, N> r = x - n * kLog2High - n * kLog2Low;
  // e^r = 1 + r + r^2 (even + r odd). Two short chains of products take less time than a long one.
  const Vec<A, N> square = r * r;
  double coefficient = 1;
  UNROLL for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Vec<A, N> odd = splat<N>(A(coefficient)), even = splat<N>(A(coefficient *= kDegree));
  UNROLL for (int k = kDegree - 1; k > 2; k -= 2) {
    odd = odd * square + A(coefficient *= k);
    even = even * square + A(coefficient *= k - 1);
  }
  const Vec<A, N> excess = (odd * r + even) * square + r;
  const auto power =
      bits_as<A>(map([](auto bits) { return bits << kMantissa; }, bits_as<Bits>(shifted)));
  const auto flush = [](auto y, auto input) { return input < kLowest ? decltype(y){} : y; };
  return map(flush, excess * power + power, x);
}

}  // namespace paddle_ops
