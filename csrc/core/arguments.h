// Turns an operator's tensors into views, refusing whatever could make a kernel leave its memory.
// Friendlier checks run in Python; these also guard direct calls through torch.ops.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <vector>

#include "core/errors.h"
#include "core/views.h"

namespace paddle_ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline constexpr int64_t kAny = -1;

// A tensor counts as [rows, width], with all dimensions after the first folded into the width.
struct Shape {
  int64_t rows = kAny, width = kAny;
  std::optional<ScalarType> dtype = std::nullopt;  // By default, the leading tensor's.
};

class Arguments {
 public:
  explicit Arguments(const Tensor& lead)
      : lead_(lead), dtype_(lead.scalar_type()), device_(lead.get_device_index()) {}

  ScalarType accumulator_dtype() const {
    return dtype_ == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  // Calls f<T>() for the leading tensor's dtype.
  template <class F>
  void dispatch(F f) const {
    switch (dtype_) {
      case ScalarType::Float: return f.template operator()<float>();
      case ScalarType::Double: return f.template operator()<double>();
      case ScalarType::Half: return f.template operator()<Half>();
      case ScalarType::BFloat16: return f.template operator()<BFloat16>();
      default: fail("expected float32, float64, float16 or bfloat16, got ", dtype_);
    }
  }

  // Calls f<Index>() for the leading tensor's dtype.
  template <class F>
  void dispatch_index(F f) const {
    switch (dtype_) {
      case ScalarType::Int: return f.template operator()<int32_t>();
      case ScalarType::Long: return f.template operator()<int64_t>();
      default: fail("expected int32 or int64, got ", dtype_);
    }
  }

  Matrix input(const char* name, const Tensor& tensor, Shape shape = {}) {
    return note_alignment(view(name, tensor, shape));
  }

  Matrix output(const char* name, const Tensor& tensor, Shape shape = {}) {
    return note_alignment(claim(name, tensor, shape, Use::kOutput));
  }

  // A dense array that is read one element at a time, so its alignment does not matter.
  template <class T>
  const T* array(const char* name, const Tensor& tensor, Shape shape) {
    return static_cast<const T*>(dense(name, view(name, tensor, shape)).data);
  }

  template <class T>
  T* output_array(const char* name, const Tensor& tensor, Shape shape) {
    return static_cast<T*>(dense(name, claim(name, tensor, shape, Use::kOutput)).data);
  }

  // Integers that steer memory accesses; their values are not checked here.
  template <class Index>
  const Index* index_array(const char* name, const Tensor& tensor, int64_t count = kAny) {
    const Shape shape = index_shape<Index>(count);
    return static_cast<const Index*>(dense(name, claim(name, tensor, shape, Use::kIndices)).data);
  }

  template <class Index>
  Index* index_output(const char* name, const Tensor& tensor, int64_t count) {
    const Shape shape = index_shape<Index>(count);
    return static_cast<Index*>(dense(name, claim(name, tensor, shape, Use::kIndexOutput)).data);
  }

  Matrix input(const char* name, const OptionalTensor& tensor, Shape shape) {
    return tensor ? input(name, *tensor, shape) : Matrix{};
  }

  Matrix output(const char* name, const OptionalTensor& tensor, Shape shape) {
    return tensor ? output(name, *tensor, shape) : Matrix{};
  }

  // Whether every row of every matrix so far starts on a 16-byte boundary and holds whole packs.
  bool packs(int64_t lanes) const { return addresses_ % 16 == 0 && strides_ % lanes == 0; }

  // Uninitialised memory until the call ends. On CUDA, torch reuses it only in stream order.
  template <class T>
  T* scratch(int64_t rows, int64_t width = 1) {
    if (rows == 0 || width == 0) return nullptr;
    // torch refuses sizes whose product overflows.
    scratch_.push_back(
        torch::stable::new_empty(lead_, {rows, width, int64_t(sizeof(T))}, ScalarType::Byte));
    return static_cast<T*>(scratch_.back().data_ptr());
  }

 private:
  enum class Use { kIndices, kOutput, kIndexOutput };

  struct Claim {
    const char* name;
    uintptr_t begin, end;
    Use use;
  };

  template <class Index>
  static Shape index_shape(int64_t count) {
    return {count, 1, sizeof(Index) == 8 ? ScalarType::Long : ScalarType::Int};
  }

  Matrix view(const char* name, const Tensor& tensor, Shape shape) const {
    require((kOnGpu ? tensor.is_cuda() : tensor.is_cpu()) && tensor.get_device_index() == device_,
            name, " is on another device than the other arguments");
    const ScalarType dtype = tensor.scalar_type(), expected = shape.dtype.value_or(dtype_);
    require(dtype == expected, name, " has dtype ", dtype, ", expected ", expected);
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    require(!sizes.empty(), name, " must have at least one dimension");
    Matrix matrix{tensor.data_ptr(), sizes[0], 1, strides[0]};
    bool adjacent = true;
    for (size_t d = sizes.size() - 1; d > 0; --d) {
      adjacent &= sizes[d] == 1 || strides[d] == matrix.width;
      matrix.width *= sizes[d];
    }
    const bool empty = matrix.rows == 0 || matrix.width == 0;
    require(empty || adjacent, name, " must have contiguous rows");
    require(empty || matrix.data, name, " has no storage");
    require(shape.rows == kAny || matrix.rows == shape.rows, name, " has ", matrix.rows,
            " rows, expected ", shape.rows);
    require(shape.width == kAny || matrix.width == shape.width, name, " has width ", matrix.width,
            ", expected ", shape.width);
    if (empty) matrix.data = nullptr;
    if (empty || matrix.rows == 1) matrix.stride = matrix.width;
    return matrix;
  }

  static Matrix dense(const char* name, const Matrix& matrix) {
    require(matrix.stride == matrix.width, name, " must be contiguous");
    return matrix;
  }

  // An output that overlapped an index array could change indices after they were checked.
  // That includes the indices that a kernel writes and then reads back.
  Matrix claim(const char* name, const Tensor& tensor, Shape shape, Use use) {
    const Matrix matrix = view(name, tensor, shape);
    if (!matrix) return matrix;
    const auto begin = reinterpret_cast<uintptr_t>(matrix.data);
    const auto bytes = ((matrix.rows - 1) * matrix.stride + matrix.width) * tensor.element_size();
    for (size_t i = 0; i < claim_count_; ++i) {
      const Claim& other = claims_[i];
      const bool may_overlap = use == other.use && use != Use::kIndexOutput;
      require(may_overlap || begin >= other.end || other.begin >= begin + bytes, name, " overlaps ",
              other.name);
    }
    claims_.at(claim_count_++) = {name, begin, begin + bytes, use};
    return matrix;
  }

  Matrix note_alignment(const Matrix& matrix) {
    addresses_ |= reinterpret_cast<uintptr_t>(matrix.data);
    strides_ |= matrix.stride | matrix.width;
    return matrix;
  }

  const Tensor& lead_;
  ScalarType dtype_;
  int32_t device_;
  uintptr_t addresses_ = 0;
  int64_t strides_ = 0;
  std::array<Claim, 8> claims_;
  size_t claim_count_ = 0;
  std::vector<Tensor> scratch_;
};

}  // namespace paddle_ops
