// Vectors on CUDA: a thread's own registers, filled by loads of up to 16 bytes.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "core/views.h"

namespace paddle_ops {

template <class A>
inline constexpr int kRegisterLanes = 1;

template <class A, int>
using Register = A;

// The elements in one 16-byte access.
template <class T>
inline constexpr int kPack = 16 / sizeof(T);

}  // namespace paddle_ops

#include "core/vector.h"

namespace paddle_ops {

// N elements as the widest built-in words that hold them, which nvcc moves in one instruction each.
template <class T, int N>
struct Words {
  static constexpr int kBytes = N * sizeof(T);
  using Word = std::conditional_t<kBytes >= 16, uint4, std::conditional_t<kBytes == 8, uint2, T>>;
  static constexpr int kCount = kBytes / sizeof(Word);
  Word word[kCount];

  static KERNEL_INLINE Words read(const T* from) {
    Words words;
    UNROLL for (int i = 0; i < kCount; ++i) words.word[i] = reinterpret_cast<const Word*>(from)[i];
    return words;
  }

  KERNEL_INLINE void write(T* to) const {
    UNROLL for (int i = 0; i < kCount; ++i) reinterpret_cast<Word*>(to)[i] = word[i];
  }

  template <class A>
  KERNEL_INLINE Vec<A, N> unpack() const {
    T elements[N];
    memcpy(static_cast<void*>(elements), word, kBytes);
    Vec<A, N> result;
    UNROLL for (int i = 0; i < N; ++i) result.part[i] = static_cast<A>(elements[i]);
    return result;
  }
};

template <class A, int N, class T>
KERNEL_INLINE Vec<A, N> load_as(const T* from) {
  return Words<T, N>::read(from).template unpack<A>();
}

template <int N, class T>
KERNEL_INLINE Vec<Acc<T>, N> load(const T* from) {
  return load_as<Acc<T>, N>(from);
}

template <class T, class A, int N>
KERNEL_INLINE void store(T* to, const Vec<A, N>& value) {
  T elements[N];
  UNROLL for (int i = 0; i < N; ++i) elements[i] = static_cast<T>(value.part[i]);
  Words<T, N> words;
  memcpy(static_cast<void*>(words.word), elements, sizeof(elements));
  words.write(to);
}

template <class T, class A, int N>
KERNEL_INLINE void store_result(const Matrix&, T* to, const Vec<A, N>& value) {
  store(to, value);
}

template <class To, class From, int N>
KERNEL_INLINE Vec<To, N> bits_as(const Vec<From, N>& value) {
  Vec<To, N> result;
  memcpy(result.part, value.part, sizeof(result.part));
  return result;
}

// Unlike a branch, this leaves the loads behind both values where they are.
template <class A, int N>
KERNEL_INLINE Vec<A, N> select(bool condition, const Vec<A, N>& yes, const Vec<A, N>& no) {
  return map([&](A x, A y) { return condition ? x : y; }, yes, no);
}

// Other warps hide a load's wait here, so functors that prefetch for the CPU do nothing.
enum class Prefetch { kToL2, kToL1 };

template <int, Prefetch = Prefetch::kToL1, class T>
KERNEL_INLINE void prefetch(const T*, int64_t) {}

// 0, 1, 2, ...
template <class A, int N>
KERNEL_INLINE Vec<A, N> lane_numbers() {
  Vec<A, N> result;
  UNROLL for (int i = 0; i < N; ++i) result.part[i] = A(i);
  return result;
}

template <class A, int N>
KERNEL_INLINE A sum_lanes(const Vec<A, N>& value) {
  A sum = value.part[0];
  UNROLL for (int i = 1; i < N; ++i) sum += value.part[i];
  return sum;
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> multiply_add(const Vec<A, N>& a, const Vec<A, N>& b, const Vec<A, N>& c) {
  return a * b + c;
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> square_root(const Vec<A, N>& value) {
  return map([](A x) { return std::sqrt(x); }, value);
}

template <class A, int N>
KERNEL_INLINE Vec<A, N> exp_nonpositive(const Vec<A, N>& value) {
  return map([](A x) { return std::exp(x); }, value);
}

}  // namespace paddle_ops
