// Makes LibTorch's stable ABI present every CPU tensor as a tensor on cuda:0.
#pragma once

#include <complex>
#include <cstring>

// What torch's complex.h expects under __CUDACC__.
namespace thrust {
using std::abs, std::arg, std::polar;
template <class T>
struct complex : std::complex<T> {
  using std::complex<T>::complex;
};
}  // namespace thrust

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/core/ScalarType.h>

namespace cuda_on_cpu {

// Asks for CPU memory when it is passed to torch, yet equals no tensor's device type.
struct HostDeviceType {
  int32_t code = aoti_torch_device_type_cpu();
  operator int32_t() const { return code; }
  friend bool operator==(int32_t, HostDeviceType) { return false; }
};

inline AOTITorchError device_index(AtenTensorHandle, int32_t* index) {
  return *index = 0, AOTI_TORCH_SUCCESS;
}

inline const char* dispatch_key(const char* key) { return std::strcmp(key, "CUDA") ? key : "CPU"; }

}  // namespace cuda_on_cpu

#define aoti_torch_device_type_cpu() ::cuda_on_cpu::HostDeviceType()
#define aoti_torch_device_type_cuda() ::cuda_on_cpu::HostDeviceType().code
#define aoti_torch_get_device_index ::cuda_on_cpu::device_index
#define aoti_torch_library_init_impl(ns, key, ...) \
  aoti_torch_library_init_impl(ns, ::cuda_on_cpu::dispatch_key(key), __VA_ARGS__)
