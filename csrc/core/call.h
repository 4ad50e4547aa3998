// One call of an operator: the current back end's Device, plus checked index arguments.
#pragma once

#ifdef __CUDACC__
#include "cuda/device.cuh"
#else
#include "cpu/device.h"
#endif

namespace paddle_ops {

// When bad indices are reported. kAtOnce raises before any work, which on CUDA takes a host sync.
// kInKernel asserts on CUDA instead. kOnUse also lets the CPU check as it goes, for a result that
// nobody sees if the call raises.
enum class Report { kInKernel, kAtOnce, kOnUse };

enum class Slack { kRefused, kAllowed };

// CUDA kernels assert their offsets, but a call without entries may launch no other.
struct OnlyCheck {
  Segments segments;

  KERNEL_INLINE void operator()(int64_t, int64_t) const {}
};

class Call : public Device {
 public:
  using Device::Device;

  // These three take an output that the call will fill, and let the device prepare its memory.
  Matrix result(const char* name, const Tensor& tensor, Shape shape = {}) {
    return prepare_result(output(name, tensor, shape), tensor.element_size());
  }

  template <class T>
  T* result_array(const char* name, const Tensor& tensor) {
    return prepared(output_array<T>(name, tensor, {}), tensor.numel());
  }

  template <class Index>
  Index* index_output(const char* name, const Tensor& tensor, int64_t count) {
    return prepared(Device::index_output<Index>(name, tensor, count), count);
  }

  Segments segments(const char* name, const Tensor& offsets, int64_t entries,
                    Slack slack = Slack::kRefused, Report report = Report::kInKernel) {
    const int64_t* data = index_array<int64_t>(name, offsets);
    require(data != nullptr, name, " is empty, expected at least the leading 0");
    Segments segments{data, offsets.size(0) - 1, entries, slack == Slack::kAllowed, entries};
    require(segments.count > 0 || entries == 0 || segments.allows_slack, name,
            " has one entry, expected it to start at 0 and end at ", entries);
    if (!kOnGpu || report == Report::kAtOnce) {
      validate(name, segments);
    } else if (entries == 0) {
      for_items(1, OnlyCheck{segments});
    }
    return segments;
  }

  template <class Index = int32_t>
  IndexList<Index> indices(const char* name, const Tensor& tensor, int64_t count, int64_t limit,
                           Report report = Report::kInKernel) {
    const IndexList<Index> list{index_array<Index>(name, tensor, count),
                                greater<int64_t>(limit, 0)};
    if (kOnGpu ? report == Report::kAtOnce : report != Report::kOnUse) validate(name, list, count);
    return list;
  }

  // Where each of `count` entries stands in the caller's order.
  Indices order(const OptionalTensor& tensor, int64_t count, Report report = Report::kInKernel) {
    return tensor ? indices("order", *tensor, count, count, report) : Indices{};
  }

 private:
  template <class T>
  static T* prepared(T* data, int64_t count) {
    prepare_result({data, 1, count, count}, sizeof(T));
    return data;
  }
};

inline int64_t count_of(const char* name, const Tensor& tensor) {
  require(tensor.dim() == 1, name, " must have one dimension");
  return tensor.size(0);
}

// The length of a list whose positions are stored as int32.
inline int64_t entry_count(const char* name, const Tensor& tensor) {
  const int64_t count = count_of(name, tensor);
  require(count <= kMaxIndex, name, " has ", count, " entries, but the limit is ", kMaxIndex);
  return count;
}

}  // namespace paddle_ops
