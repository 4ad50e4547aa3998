// The stable ABI's device guards, streams and error checks, for a device that is always current.
#include <torch/csrc/stable/c/shim.h>

#include "cuda_on_cpu/api.h"

extern "C" {

AOTITorchError aoti_torch_create_device_guard(int32_t, DeviceGuardHandle* guard) {
  return *guard = nullptr, 0;
}
AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle) { return 0; }
AOTITorchError aoti_torch_device_guard_set_index(DeviceGuardHandle, int32_t) { return 0; }
AOTITorchError aoti_torch_create_cuda_guard(int32_t, CUDAGuardHandle* guard) {
  return *guard = nullptr, 0;
}
AOTITorchError aoti_torch_delete_cuda_guard(CUDAGuardHandle) { return 0; }
AOTITorchError aoti_torch_cuda_guard_set_index(CUDAGuardHandle, int32_t) { return 0; }
AOTITorchError aoti_torch_get_current_device_index(int32_t* index) { return *index = 0, 0; }

AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  return *stream = nullptr, 0;
}
AOTITorchError aoti_torch_get_current_stream(int32_t, StreamHandle* stream) {
  return *stream = nullptr, 0;
}
AOTITorchError aoti_torch_stream_id(StreamHandle, int64_t* id) { return *id = 0, 0; }
AOTITorchError aoti_torch_delete_stream(StreamHandle) { return 0; }
AOTITorchError torch_cuda_stream_synchronize(void*, int32_t) { return 0; }

AOTITorchError aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t size, void** p) {
  return cudaMalloc(p, size);
}
AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void* p) { return cudaFree(p); }

AOTITorchError torch_c10_cuda_check_msg(int32_t error, const char*, const char*, uint32_t, bool,
                                        char** message) {
  return *message = error ? strdup("CUDA error") : nullptr, 0;
}
void torch_c10_cuda_free_error_msg(char* message) { free(message); }

}  // extern "C"
