// Macros and scalar types that let one source compile for the CPU and for CUDA.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cassert>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#ifdef NDEBUG
#error "The CUDA kernels report bad indices with assert(); compile them without NDEBUG."
#endif
#define KERNEL_INLINE __device__ __forceinline__
#define SHARED_INLINE __host__ __device__ __forceinline__
#define LAMBDA_INLINE
#define UNROLL _Pragma("unroll")
// The CPU raises on bad indices. CUDA asserts as it uses them, to avoid a host sync.
// Without the trap, the compiler would keep registers for what follows a failed assertion.
#define DEVICE_ASSERT(condition) ((condition) ? void() : (assert(condition), __trap()))
#else
#define KERNEL_INLINE inline __attribute__((always_inline))
#define SHARED_INLINE inline __attribute__((always_inline))
// GCC leaves a large lambda out of line even under `flatten`, and passes its vectors in memory.
#define LAMBDA_INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define DEVICE_ASSERT(condition) ((void)0)
#endif

namespace paddle_ops {

#ifdef __CUDACC__
inline constexpr bool kOnGpu = true;
#else
inline constexpr bool kOnGpu = false;
#endif

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// The type in which arithmetic on T runs.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The integer as wide as A, so that vectors of both have the same lanes.
template <class A>
using IntLike = std::conditional_t<sizeof(A) == 8, int64_t, int32_t>;

// An integer as wide as T, for moving values without looking at them.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, IntLike<T>>;

template <class A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();

// Passes a lane count to a generic lambda.
template <int N>
struct Lanes {};

template <class T>
SHARED_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SHARED_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

SHARED_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The first i in [low, high) for which `reached(i)` holds, or `high`.
template <class Predicate>
KERNEL_INLINE int64_t first_where(int64_t low, int64_t high, Predicate reached) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (reached(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace paddle_ops
