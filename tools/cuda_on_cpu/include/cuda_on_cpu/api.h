// The runtime API of one small sm_90 device. Every call completes before it returns, and errors
// throw.
#pragma once

#include <cstdlib>
#include <cstring>

#include "launch.h"

enum cudaError { cudaSuccess = 0, cudaErrorInvalidValue = 1, cudaErrorMemoryAllocation = 2 };
using cudaError_t = cudaError;

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum { cudaSharedmemCarveoutMaxL1 = 0, cudaSharedmemCarveoutMaxShared = 100 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrWarpSize,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrL2CacheSize,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxGridDimY,
  cudaDevAttrMaxGridDimZ,
};

struct cudaDeviceProp {
  char name[256] = "cuda_on_cpu";
  int multiProcessorCount = 2;  // Few, so that grid-stride loops go round on small inputs.
  int warpSize = 32, maxThreadsPerBlock = cuda_on_cpu::kMaxThreads,
      maxThreadsPerMultiProcessor = 2048;
  size_t sharedMemPerBlock = cuda_on_cpu::kDefaultShared,
         sharedMemPerBlockOptin = cuda_on_cpu::kMaxShared;
  size_t sharedMemPerMultiprocessor = 228 << 10;
  int l2CacheSize = 50 << 20, major = 9, minor = 0, maxGridSize[3] = {0x7fffffff, 65535, 65535};
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t e) {
  return e == cudaSuccess ? "no error" : "error";
}
inline const char* cudaGetErrorName(cudaError_t e) {
  return e == cudaSuccess ? "cudaSuccess" : "cudaError";
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : cudaErrorInvalidValue;
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) { return *p = {}, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp p;
  const int values[] = {p.multiProcessorCount,
                        p.warpSize,
                        p.maxThreadsPerBlock,
                        p.maxThreadsPerMultiProcessor,
                        int(p.sharedMemPerBlock),
                        int(p.sharedMemPerBlockOptin),
                        int(p.sharedMemPerMultiprocessor),
                        p.l2CacheSize,
                        p.major,
                        p.minor,
                        p.maxGridSize[0],
                        p.maxGridSize[1],
                        p.maxGridSize[2]};
  return *value = values[attribute], cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t = nullptr) {
  if (size) std::memset(to, byte, size);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                   cudaStream_t = nullptr) {
  if (size) std::memcpy(to, from, size);
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* to, int byte, size_t size) {
  return cudaMemsetAsync(to, byte, size);
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind);
}
template <class T>
cudaError_t cudaMemcpyToSymbol(T& symbol, const void* from, size_t size, size_t offset = 0) {
  return cudaMemcpy(reinterpret_cast<char*>(&symbol) + offset, from, size, cudaMemcpyDefault);
}
template <class T>
cudaError_t cudaMallocAsync(T** p, size_t size, cudaStream_t) {
  if (posix_memalign(reinterpret_cast<void**>(p), 256, size)) return cudaErrorMemoryAllocation;
  return cudaMemset(*p, cuda_on_cpu::kPoison, size);
}
template <class T>
cudaError_t cudaMalloc(T** p, size_t size) {
  return cudaMallocAsync(p, size, nullptr);
}
inline cudaError_t cudaFree(void* p) { return std::free(p), cudaSuccess; }
inline cudaError_t cudaFreeAsync(void* p, cudaStream_t) { return cudaFree(p); }

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
    cuda_on_cpu::allow_dynamic_shared(reinterpret_cast<const void*>(kernel), value);
  return cudaSuccess;
}
template <class Function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function, int threads,
                                                          size_t shared) {
  return *blocks = threads > cuda_on_cpu::kMaxThreads || shared > cuda_on_cpu::kMaxShared ? 0 : 2,
         cudaSuccess;
}
