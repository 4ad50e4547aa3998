// Turns an entry's tensors into views, refusing whatever could make a kernel leave its memory.
// Friendlier checks run in Python; these also guard direct calls through torch.ops.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <list>
#include <optional>
#include <span>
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

using Sizes = std::vector<int64_t>;

// The sizes of `tensor`, with `rows` in place of the first.
inline Sizes with_rows(const Tensor& tensor, int64_t rows) {
  const auto given = tensor.sizes();
  require(!given.empty(), "an operand must have at least one dimension");
  Sizes sizes(given.begin(), given.end());
  sizes[0] = rows;
  return sizes;
}

inline Sizes sizes_of(const Tensor& tensor) {
  return with_rows(tensor, tensor.sizes().empty() ? 0 : tensor.size(0));
}

// A tensor that an entry fills and returns.
struct Result : Matrix {
  Tensor tensor;

  template <class T>
  T* array() const {
    return static_cast<T*>(data);
  }
};

class Arguments {
 public:
  explicit Arguments(const Tensor& lead)
      : dtype_(lead.scalar_type()), device_(lead.get_device_index()) {}

  ScalarType dtype() const { return dtype_; }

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

  // An argument that the call changes in place. Its rows must be contiguous.
  Matrix output(const char* name, const Tensor& tensor, Shape shape = {}) {
    return note_alignment(claim(name, tensor, shape, Use::kOutput));
  }

  Matrix output(const char* name, const OptionalTensor& tensor, Shape shape) {
    return tensor ? output(name, *tensor, shape) : Matrix{};
  }

  template <class T>
  T* output_array(const char* name, const Tensor& tensor, Shape shape) {
    return static_cast<T*>(dense(name, claim(name, tensor, shape, Use::kOutput)).data);
  }

  // A dense array that is read one element at a time, so its alignment does not matter.
  template <class T>
  const T* array(const char* name, const Tensor& tensor, Shape shape) {
    return static_cast<const T*>(view(name, contiguous(tensor), shape).data);
  }

  template <class T>
  const T* array(const char* name, const OptionalTensor& tensor, Shape shape) {
    return tensor ? array<T>(name, *tensor, shape) : nullptr;
  }

  // Integers that steer memory accesses; their values are not checked here.
  template <class Index>
  const Index* index_array(const char* name, const Tensor& tensor, int64_t count = kAny) {
    const Shape shape{count, 1, index_dtype<Index>()};
    return static_cast<const Index*>(claim(name, contiguous(tensor), shape, Use::kIndices).data);
  }

  template <class Index>
  static ScalarType index_dtype() {
    return sizeof(Index) == 8 ? ScalarType::Long : ScalarType::Int;
  }

  // Whether every row of every matrix so far starts on a 16-byte boundary and holds whole packs.
  bool packs(int64_t lanes) const { return addresses_ % 16 == 0 && strides_ % lanes == 0; }

  // Uninitialised memory until the call ends. On CUDA, torch reuses it only in stream order.
  template <class T>
  T* scratch(int64_t rows, int64_t width = 1) {
    if (rows == 0 || width == 0) return nullptr;
    held_.push_back(allocate({rows, width, int64_t(sizeof(T))}, ScalarType::Byte, 1).tensor);
    return static_cast<T*>(held_.back().data_ptr());
  }

 protected:
  // Uninitialised and contiguous. This way costs a microsecond less than the dispatcher's.
  Result allocate(const Sizes& sizes, ScalarType dtype, int64_t element_size) const {
    std::array<int64_t, 64> strides;  // As many dimensions as torch's own operators take.
    require(sizes.size() <= strides.size(), "a tensor has more than 64 dimensions");
    int64_t span = 1, bytes = 0;
    for (size_t d = sizes.size(); d-- > 0;) {
      strides[d] = span;
      require(sizes[d] >= 0, "a size is ", sizes[d], ", expected at least 0");
      require(!__builtin_mul_overflow(span, greater<int64_t>(sizes[d], 1), &span) &&
                  !__builtin_mul_overflow(span, element_size, &bytes),
              "the size of a result or of its scratch memory exceeds the limit, 2^63 - 1 bytes");
    }
    namespace detail = torch::stable::detail;
    const int32_t device_type =
        kOnGpu ? aoti_torch_device_type_cuda() : int32_t(aoti_torch_device_type_cpu());
    AtenTensorHandle handle = nullptr;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                 detail::to<int32_t>(detail::from(dtype)), device_type, device_,
                                 &handle) != AOTI_TORCH_SUCCESS)
      fail_allocation(bytes);
    Result result{{nullptr, sizes[0], 1}, Tensor(handle)};
    for (size_t d = 1; d < sizes.size(); ++d) result.width *= sizes[d];
    result.stride = result.width;
    if (result.rows > 0 && result.width > 0) result.data = result.tensor.data_ptr();
    return result;
  }

  static bool has_adjacent_columns(const Tensor& tensor) {
    if (tensor.is_contiguous()) return true;
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    int64_t width = 1;
    for (size_t d = sizes.size(); d-- > 1; width *= sizes[d]) {
      if (sizes[d] != 1 && strides[d] != width) return tensor.numel() == 0;
    }
    return true;
  }

  // `tensor`, or a copy that lives until the call ends.
  const Tensor& contiguous(const Tensor& tensor) {
    return tensor.is_contiguous() ? tensor : held_.emplace_back(torch::stable::contiguous(tensor));
  }

  // The caller has seen to it that columns are adjacent.
  Matrix view(const char* name, const Tensor& tensor, Shape shape) const {
    require((kOnGpu ? tensor.is_cuda() : tensor.is_cpu()) && tensor.get_device_index() == device_,
            name, " is on another device than the other arguments");
    const ScalarType dtype = tensor.scalar_type(), expected = shape.dtype.value_or(dtype_);
    require(dtype == expected, name, " has dtype ", dtype, ", expected ", expected);
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    require(!sizes.empty(), name, " must have at least one dimension");
    Matrix matrix{tensor.data_ptr(), sizes[0], 1, strides[0]};
    for (size_t d = 1; d < sizes.size(); ++d) matrix.width *= sizes[d];
    const bool empty = matrix.rows == 0 || matrix.width == 0;
    require(empty || matrix.data, name, " has no storage");
    require(shape.rows == kAny || matrix.rows == shape.rows, name, " has ", matrix.rows,
            " rows, expected ", shape.rows);
    require(shape.width == kAny || matrix.width == shape.width, name, " has width ", matrix.width,
            ", expected ", shape.width);
    if (empty) matrix.data = nullptr;
    if (empty || matrix.rows == 1) matrix.stride = matrix.width;
    return matrix;
  }

  Matrix note_alignment(const Matrix& matrix) {
    addresses_ |= reinterpret_cast<uintptr_t>(matrix.data);
    strides_ |= matrix.stride | matrix.width;
    return matrix;
  }

 private:
  enum class Use { kIndices, kOutput };

  struct Claim {
    const char* name;
    uintptr_t begin, end;
    Use use;
  };

  static Matrix dense(const char* name, const Matrix& matrix) {
    require(matrix.stride == matrix.width, name, " must be contiguous");
    return matrix;
  }

  // An output that overlapped an index array could change indices after they were checked.
  Matrix claim(const char* name, const Tensor& tensor, Shape shape, Use use) {
    require(has_adjacent_columns(tensor), name, " must have contiguous rows");
    const Matrix matrix = view(name, tensor, shape);
    if (!matrix) return matrix;
    const auto begin = reinterpret_cast<uintptr_t>(matrix.data);
    const auto bytes = ((matrix.rows - 1) * matrix.stride + matrix.width) * tensor.element_size();
    for (const Claim& other : std::span(claims_.data(), claim_count_)) {
      require(use == other.use || begin >= other.end || other.begin >= begin + bytes, name,
              " overlaps ", other.name);
    }
    claims_.at(claim_count_++) = {name, begin, begin + bytes, use};
    return matrix;
  }

  ScalarType dtype_;
  int32_t device_;
  uintptr_t addresses_ = 0;
  int64_t strides_ = 0;
  std::array<Claim, 32> claims_;
  size_t claim_count_ = 0;
  std::list<Tensor> held_;
};

}  // namespace paddle_ops
