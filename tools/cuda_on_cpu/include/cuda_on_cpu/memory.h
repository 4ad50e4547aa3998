// Loads, stores, atomics and asynchronous copies. One thread runs at a time, so all are plain
// accesses.
#pragma once

#include <cstddef>
#include <type_traits>

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) {}

#define CUDA_ON_CPU_LOAD(name) \
  template <class T>           \
  T name(const T* p) {         \
    return *p;                 \
  }
CUDA_ON_CPU_LOAD(__ldg)
CUDA_ON_CPU_LOAD(__ldca)
CUDA_ON_CPU_LOAD(__ldcg)
CUDA_ON_CPU_LOAD(__ldcs)
CUDA_ON_CPU_LOAD(__ldcv)
CUDA_ON_CPU_LOAD(__ldlu)
#undef CUDA_ON_CPU_LOAD

#define CUDA_ON_CPU_STORE(name)                    \
  template <class T>                               \
  void name(T* p, std::type_identity_t<T> value) { \
    *p = value;                                    \
  }
CUDA_ON_CPU_STORE(__stcg)
CUDA_ON_CPU_STORE(__stcs)
CUDA_ON_CPU_STORE(__stwb)
CUDA_ON_CPU_STORE(__stwt)
#undef CUDA_ON_CPU_STORE

#define CUDA_ON_CPU_ATOMIC(name, update)                \
  template <class T>                                    \
  T name(T* p, std::type_identity_t<T> value) {         \
    const T old = *p;                                   \
    *p = update;                                        \
    return old;                                         \
  }                                                     \
  template <class T>                                    \
  T name##_block(T* p, std::type_identity_t<T> value) { \
    return name(p, value);                              \
  }
CUDA_ON_CPU_ATOMIC(atomicAdd, old + value)
CUDA_ON_CPU_ATOMIC(atomicSub, old - value)
CUDA_ON_CPU_ATOMIC(atomicExch, value)
CUDA_ON_CPU_ATOMIC(atomicMin, value < old ? value : old)
CUDA_ON_CPU_ATOMIC(atomicMax, value > old ? value : old)
CUDA_ON_CPU_ATOMIC(atomicAnd, old& value)
CUDA_ON_CPU_ATOMIC(atomicOr, old | value)
CUDA_ON_CPU_ATOMIC(atomicXor, old ^ value)
CUDA_ON_CPU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
CUDA_ON_CPU_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef CUDA_ON_CPU_ATOMIC

template <class T>
T atomicCAS(T* p, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  const T old = *p;
  if (old == expected) *p = value;
  return old;
}

// The destination holds poison until the thread waits for the copy's batch.
void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zero_fill = 0);
void __pipeline_commit();
void __pipeline_wait_prior(size_t batches);
