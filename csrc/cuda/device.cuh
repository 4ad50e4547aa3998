// What operators ask of CUDA: the right device and stream, scratch memory, launches and validation.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "core/arguments.h"
#include "core/segments.h"
#include "cuda/team.cuh"

namespace paddle_ops {

KERNEL_INLINE void assert_offset(const Segments& segments, int64_t i) {
  DEVICE_ASSERT(
      segments.is_valid_at(i) &&
      "paddle_ops: offsets must start at 0, never decrease and end at the number of rows");
}

// Kernels assert what their own accesses need. This also catches bad offsets that none of them
// reads.
template <class F>
KERNEL_INLINE void assert_offsets_of(const F& f) {
  if constexpr (std::is_same_v<F, Segments>) {
    for (int64_t i = thread_index(); i <= f.count; i += thread_count()) assert_offset(f, i);
  } else if constexpr (requires { f.segments; }) {
    assert_offsets_of(f.segments);
  } else if constexpr (requires { f.terms; }) {
    assert_offsets_of(f.terms);
  }
}

template <class T, int N, class F>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<T>)
    rows_kernel(const F f, TeamShape shape, int64_t items, int64_t strip) {
  assert_offsets_of(f);
  const Team<T, N> team{shape};
  if (const int64_t begin = team.index() * strip; begin < items) {
    f(team, begin, lesser(items, begin + strip));
  }
}

template <class F>
__global__ void __launch_bounds__(kBlock) items_kernel(const F f, int64_t count) {
  assert_offsets_of(f);
  if (const int64_t i = thread_index(); i < count) f(i, i + 1);
}

// Lowers `first` to the first position at which `list` is not valid.
template <class List>
struct FindInvalid {
  List list;
  unsigned long long* first;

  KERNEL_INLINE void operator()(int64_t i, int64_t) const {
    if (!list.is_valid_at(i)) atomicMin(first, static_cast<unsigned long long>(i));
  }
};

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would report as its own.
  fail<std::runtime_error>("paddle_ops: CUDA error: ", cudaGetErrorString(status));
}

class Device : public Arguments {
 public:
  explicit Device(const Tensor& lead) : Arguments(lead), guard_(index_of(lead)) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(lead.get_device_index(), &stream));
    stream_ = static_cast<cudaStream_t>(stream);
  }

  cudaStream_t stream() const { return stream_; }

  template <class... Parameters, class... Values>
  void launch(void (*kernel)(Parameters...), int64_t threads, const Values&... values) const {
    if (threads == 0) return;
    const int64_t blocks = ceil_div(threads, kBlock);
    require(blocks <= kMaxIndex, "this takes ", blocks, " CUDA blocks, but the limit is ",
            kMaxIndex);
    kernel<<<unsigned(blocks), kBlock, 0, stream_>>>(values...);
    check_cuda(cudaGetLastError());
  }

  // Calls f<N>() with the widest access that `width` and all matrices allow.
  template <class T, class F>
  void with_packs(int64_t width, F f) const {
    if (packs(kPack<T>) && width % kPack<T> == 0) return f.template operator()<kPack<T>>();
    f.template operator()<1>();
  }

  // Calls f(team, begin, end) on strips that cover the items.
  template <class T, class F>
  void for_rows(const Work& work, const F& f) const {
    if (work.width == 0) return;
    with_packs<T>(work.width, [&]<int N>() {
      const TeamShape shape = TeamShape::covering(work.width / N);
      // Small teams take short strips, so that a warp's accesses stay adjacent.
      const int64_t strip = lesser<int64_t>(work.strip, shape.lanes());
      launch(rows_kernel<T, N, F>, ceil_div(work.items, strip) * shape.lanes(), f, shape,
             work.items, strip);
    });
  }

  // Calls f(i, i + 1) for each i in [0, count).
  template <class F>
  void for_items(int64_t count, const F& f) const {
    launch(items_kernel<F>, count, f, count);
  }

  // These two wait for the device, and raise what the CPU would.
  void validate(std::string_view name, const Segments& segments) {
    const int64_t bad = first_invalid(segments, segments.count + 1);
    if (bad < 0) return;
    const int64_t previous = bad ? fetch(segments.offsets + bad - 1) : 0;
    fail_offset(name, bad, fetch(segments.offsets + bad), previous, segments.entries);
  }

  template <class Index>
  void validate(std::string_view name, const IndexList<Index>& list, int64_t count) {
    const int64_t bad = first_invalid(list, count);
    if (bad >= 0) fail_index(name, bad, fetch(list.data + bad), list.limit);
  }

  // A number that a kernel of this call wrote. Waits for the device.
  template <class T>
  T fetch(const T* address) const {
    T value;
    check_cuda(cudaMemcpyAsync(&value, address, sizeof(T), cudaMemcpyDeviceToHost, stream_));
    check_cuda(cudaStreamSynchronize(stream_));
    return value;
  }

 protected:
  static Matrix prepare_result(const Matrix& matrix, size_t) { return matrix; }

 private:
  static int32_t index_of(const Tensor& lead) {
    require(lead.is_cuda(), "some arguments are on a CUDA device and others are not");
    return lead.get_device_index();
  }

  // -1 if there is none.
  template <class List>
  int64_t first_invalid(const List& list, int64_t count) {
    auto* first = scratch<unsigned long long>(1);
    check_cuda(cudaMemsetAsync(first, 0xff, sizeof(*first), stream_));
    for_items(count, FindInvalid<List>{list, first});
    return fetch(first);
  }

  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

}  // namespace paddle_ops
