// One call of an entry: the current back end's Device, plus operands, results and checked indices.
#pragma once

#include "core/entries.h"
#include "core/transpose.h"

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

  // An operand of any strides. It is copied if its rows are not contiguous.
  Matrix input(const char* name, const Tensor& tensor, Shape shape = {}) {
    if (has_adjacent_columns(tensor)) return note_alignment(view(name, tensor, shape));
    const Matrix given = view(name, tensor, shape);
    const bool is_transposed =
        tensor.dim() == 2 && tensor.stride(0) == 1 && !shape.dtype && is_floating(dtype());
    if (!is_transposed) return note_alignment(view(name, contiguous(tensor), shape));
    const Matrix copy{scratch<char>(tensor.numel(), tensor.element_size()), given.rows, given.width,
                      given.width};
    transpose(*this, copy, {given.data, given.width, given.rows, tensor.stride(1)});
    return note_alignment(copy);
  }

  Matrix input(const char* name, const OptionalTensor& tensor, Shape shape) {
    return tensor ? input(name, *tensor, shape) : Matrix{};
  }

  // A vector of `width` elements, as a matrix of one row.
  Matrix input_row(const char* name, const OptionalTensor& tensor, int64_t width) {
    const void* data = array<void>(name, tensor, {width, 1});
    return data ? note_alignment({const_cast<void*>(data), 1, width, width}) : Matrix{};
  }

  // A new tensor, by default of the leading tensor's dtype. The call must write all of it.
  Result result(const Sizes& sizes, std::optional<ScalarType> of = std::nullopt) {
    Result fresh = result_array(sizes, of);
    note_alignment(fresh);
    return fresh;
  }

  // The same for one that is written an element at a time.
  Result result_array(const Sizes& sizes, std::optional<ScalarType> of = std::nullopt) {
    const int64_t size = size_of(of.value_or(dtype()));
    Result fresh = allocate(sizes, of.value_or(dtype()), size);
    return {prepare_result(fresh, size), std::move(fresh.tensor)};
  }

  Result result(const Target& target, const Sizes& sizes) {
    if (!target.out) return result(sizes);
    require(sizes_of(*target.out) == sizes, "out has another shape than the result");
    return {prepare_result(output("out", *target.out), target.out->element_size()), *target.out};
  }

  Result result_array(const Target& target, const Sizes& sizes) {
    if (!target.out) return result_array(sizes);
    require(sizes_of(*target.out) == sizes, "out has another shape than the result");
    return {{output_array<void>("out", *target.out, {})}, *target.out};
  }

  Segments segments(const char* name, const Tensor& offsets, int64_t entries,
                    Slack slack = Slack::kRefused, Report report = Report::kInKernel) {
    const int64_t* data = index_array<int64_t>(name, offsets);
    require(data != nullptr, name, " is empty, expected at least the leading 0");
    return segments(name, data, offsets.size(0) - 1, entries, slack, report);
  }

  Segments segments(const char* name, const int64_t* offsets, int64_t count, int64_t entries,
                    Slack slack = Slack::kRefused, Report report = Report::kInKernel) {
    Segments segments{offsets, count, entries, slack == Slack::kAllowed, entries};
    require(count > 0 || entries == 0 || segments.allows_slack, name,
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
    return indices(name, index_array<Index>(name, tensor, count), count, limit, report);
  }

  template <class Index>
  IndexList<Index> indices(const char* name, const Index* data, int64_t count, int64_t limit,
                           Report report = Report::kInKernel) {
    const IndexList<Index> list{count ? data : nullptr, greater<int64_t>(limit, 0)};
    if (kOnGpu ? report == Report::kAtOnce : report != Report::kOnUse) validate(name, list, count);
    return list;
  }

  // Where each of `count` entries stands in the caller's order.
  Indices order(const OptionalTensor& tensor, int64_t count, Report report = Report::kInKernel) {
    return tensor ? indices("order", *tensor, count, count, report) : Indices{};
  }

 private:
  static bool is_floating(ScalarType dtype) {
    return dtype == ScalarType::Float || dtype == ScalarType::Double || dtype == ScalarType::Half ||
           dtype == ScalarType::BFloat16;
  }

  static int64_t size_of(ScalarType dtype) {
    namespace detail = torch::stable::detail;
    return aoti_torch_dtype_element_size(detail::to<int32_t>(detail::from(dtype)));
  }
};

inline void require_index_size(const char* what, int64_t size) {
  require(0 <= size && size <= kMaxIndex, what, " is ", size, ", but the limit is ", kMaxIndex);
}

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
