// Operators that only move rows, whatever their dtype.
#pragma once

#include "backend/move_rows.h"

namespace paddle_ops {

struct FromMirrorImage {
  Segments segments;
  Matrix x;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam& team, int64_t row, Segment& sequence) const {
    sequence = segments.advance(sequence, row, team);
    return x.row<char>(sequence.end - 1 - (row - sequence.begin));
  }
};

// Which rows of a sequence a padded batch holds. The numbers match sequence/rearrange.py.
enum class Keep { kAll, kFirst, kLast };

inline Keep checked_keep(int64_t code) {
  require(0 <= code && code <= int64_t(Keep::kLast), "keep is ", code, ", expected 0, 1 or 2");
  return Keep(code);
}

// Sequence i is in the `length` rows from `i * length` on, or repeats row i.
struct FromDense {
  Segments segments;
  Matrix x;
  int64_t length;
  Keep keep;
  bool repeats;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam& team, int64_t row, Segment& sequence) const {
    sequence = segments.advance(sequence, row, team);
    if (repeats) return x.row<char>(sequence.index);
    const int64_t t = keep == Keep::kLast ? length + row - sequence.end : row - sequence.begin;
    DEVICE_ASSERT((keep != Keep::kAll || t < length) &&
                  "paddle_ops: a sequence exceeds the padded length");
    return 0 <= t && t < length ? x.row<char>(sequence.index * length + t) : nullptr;
  }
};

// `length` rows for each sequence: all of its rows, or else as many as fit from one end. A sequence
// that is too short for its last rows continues backwards into its `length` rows of `earlier`.
struct IntoDense {
  Segments segments;
  Matrix x, earlier;
  int64_t length;
  Keep keep;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam&, int64_t row, Segment& room) const {
    if (row >= room.end) {
      const int64_t i = row == room.end ? room.index + 1 : row / length;
      room = {i, i * length, (i + 1) * length};
    }
    const Segment sequence = segments[room.index];
    DEVICE_ASSERT((keep != Keep::kAll || sequence.length() <= length) &&
                  "paddle_ops: a sequence exceeds the padded length");
    const int64_t t = keep == Keep::kLast ? sequence.length() + row - room.end : row - room.begin;
    if (t < 0) return earlier ? earlier.row<char>(room.end + t) : nullptr;
    return t < sequence.length() ? x.row<char>(sequence.begin + t) : nullptr;
  }
};

// The index one past the last row stands for the fill.
struct FromIndex {
  Matrix x;
  IndexList<int64_t> index;

  template <class AnyTeam>
  KERNEL_INLINE const char* operator()(const AnyTeam&, int64_t row, Segment&) const {
    const int64_t from = index[row];
    return from < x.rows ? x.row<char>(from) : nullptr;
  }
};

inline Matrix input_bytes(Call& call, const Tensor& x) {
  require_movable(x);
  return as_bytes(call.input("x", x), x.element_size());
}

// Python has checked that an integer or a bool can hold the value.
inline Fill fill_of(const Call& call, double value, int64_t size) {
  if (value == 0 && !std::signbit(value)) return {};
  uint64_t bits = 0;
  switch (call.dtype()) {
    case ScalarType::Float:
    case ScalarType::Double:
    case ScalarType::Half:
    case ScalarType::BFloat16:
      call.dispatch([&]<class T>() {
        const T element = T(Acc<T>(value));
        std::memcpy(&bits, &element, sizeof(T));
      });
      break;
    default:
      require(std::abs(value) <= 0x1p53, "pad_value is ", value, ", expected an integer");
      bits = uint64_t(int64_t(value)) & (~0ull >> (64 - 8 * size));
  }
  for (int64_t filled = size; filled < 8; filled *= 2) bits |= bits << (8 * filled);
  return {bits};
}

// `padded` is [B * length, D].
inline void check_padded(const Matrix& padded, const Segments& segments, int64_t length) {
  const bool fits = length > 0 ? padded.rows % length == 0 && padded.rows / length == segments.count
                               : length == 0 && padded.rows == 0;
  require(fits, "the padded batch has ", padded.rows, " rows, expected ", segments.count, " x ",
          length);
}

inline void check_longest(const Segments& segments, int64_t length) {
  // On CUDA only an upper bound is known, so the kernels assert instead.
  require((kOnGpu && length > 0) || segments.longest <= length, "length is ", length,
          ", but the longest sequence has ", segments.longest, " rows");
}

inline Tensor sequence_reverse(const Tensor& x, const Tensor& offsets) {
  Call call(x);
  const Matrix rows = input_bytes(call, x);
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  const Result out = call.result(sizes_of(x));
  move_rows(call, out, x.element_size(), FromMirrorImage{segments, rows});
  return out.tensor;
}

// `padded` is [B * length, ...].
inline Tensor from_dense(const Tensor& padded, const Tensor& offsets, int64_t length, int64_t total,
                         Keep keep, bool repeats) {
  Call call(padded);
  const Matrix rows = input_bytes(call, padded);
  const Segments segments = call.segments("offsets", offsets, total);
  check_padded(rows, segments, length);
  if (keep == Keep::kAll) check_longest(segments, length);
  const Result out = call.result(with_rows(padded, total));
  move_rows(call, out, padded.element_size(), FromDense{segments, rows, length, keep, repeats});
  return out.tensor;
}

inline Tensor sequence_unpad(const Tensor& padded, const Tensor& offsets, int64_t length,
                             int64_t total, int64_t keep) {
  return from_dense(padded, offsets, length, total, checked_keep(keep), false);
}

inline Tensor sequence_repeat(const Tensor& x, const Tensor& offsets, int64_t total) {
  return from_dense(x, offsets, 1, total, Keep::kFirst, true);
}

// `earlier` is [B * length, ...].
inline Tensor sequence_pad(const Tensor& x, const OptionalTensor& earlier, const Tensor& offsets,
                           int64_t length, int64_t keep, double fill) {
  Call call(x);
  const int64_t size = x.element_size();
  const Matrix rows = input_bytes(call, x);
  const Segments segments = call.segments("offsets", offsets, rows.rows);
  if (checked_keep(keep) == Keep::kAll) check_longest(segments, length);
  Sizes sizes = with_rows(x, length);
  sizes.insert(sizes.begin(), segments.count);
  const Result padded = call.result(sizes);
  const int64_t width = rows.width / size;
  const Matrix out{padded.data, segments.count * length, width, width, padded.streams};
  const Matrix before = as_bytes(call.input("initial_state", earlier, {out.rows, width}), size);
  move_rows(call, out, size, IntoDense{segments, rows, before, length, Keep(keep)},
            fill_of(call, fill, size));
  return padded.tensor;
}

struct FillIndex {
  int64_t *index, value;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) index[i] = value;
  }
};

struct InvertIndex {
  IndexList<int64_t> index;
  int64_t* inverse;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      if (const int64_t to = index[i]; to + 1 < index.limit) inverse[to] = i;
    }
  }
};

// Row i of the result is row `index[i]` of x, or with `scatters` the other way round.
inline Tensor take_rows(const Tensor& x, const Tensor& index, int64_t rows, bool scatters) {
  Call call(x);
  const Matrix given = input_bytes(call, x);
  require(0 <= rows && rows < std::numeric_limits<int64_t>::max(), "rows is ", rows);
  auto list = call.indices<int64_t>("index", index, scatters ? given.rows : rows,
                                    (scatters ? rows : given.rows) + 1);
  const Result out = call.result(with_rows(x, rows));
  if (scatters) {
    int64_t* inverse = call.scratch<int64_t>(rows);
    call.for_items(rows, FillIndex{inverse, given.rows});
    call.for_items(given.rows, InvertIndex{list, inverse});
    list = {inverse, given.rows + 1};
  }
  move_rows(call, out, x.element_size(), FromIndex{given, list});
  return out.tensor;
}

PADDLE_OPS_ENTRIES(rearrange) {
  entries.add<&sequence_reverse>("sequence_reverse", "(Tensor x, Tensor offsets) -> Tensor");
  entries.add<&sequence_unpad>(
      "sequence_unpad",
      "(Tensor padded, Tensor offsets, int length, int total, int keep) -> Tensor");
  entries.add<&sequence_repeat>("sequence_repeat",
                                "(Tensor repeated, Tensor offsets, int total) -> Tensor");
  entries.add<&sequence_pad>(
      "sequence_pad",
      "(Tensor x, Tensor? earlier, Tensor offsets, int length, int keep, float fill) -> Tensor");
  entries.add<&take_rows>("take_rows",
                          "(Tensor x, Tensor index, int rows, bool scatters) -> Tensor");
}

}  // namespace paddle_ops
