// Transposed copies on the CPU.
#include "backend/call.h"

namespace paddle_ops {
namespace {

// Interleaving the first half of the rows with the second, log2(N) times, transposes them.
template <class Bits, int N>
KERNEL_INLINE void transpose_square(const Matrix& out, const Matrix& x, int64_t row,
                                    int64_t column) {
  using R = Register<Bits, N>;
  R rows[N];
  UNROLL for (int i = 0; i < N; ++i) rows[i] = simd::read<R>(x.row<Bits>(row + i) + column);
  UNROLL for (int round = 1; round < N; round *= 2) {
    R mixed[N];
    UNROLL for (int i = 0; i < N / 2; ++i) {
      const auto [low, high] = simd::interleave<N>(rows[i], rows[i + N / 2]);
      mixed[2 * i] = low, mixed[2 * i + 1] = high;
    }
    UNROLL for (int i = 0; i < N; ++i) rows[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < N; ++i) simd::write(out.row<Bits>(column + i) + row, rows[i]);
}

template <class Bits, int N = lesser(16, kRegisterLanes<Bits>)>
void transpose_tiles(const Matrix out, const Matrix x) {
  if constexpr (N > 1) {
    if (x.rows < N || x.width < N) return transpose_tiles<Bits, N / 2 < 4 ? 1 : N / 2>(out, x);
  }
  // Squares at the edges overlap their neighbours, within one task so that no two threads do.
  constexpr int64_t kSide = 64;
  const int64_t down = greater<int64_t>(1, x.rows / kSide),
                across = greater<int64_t>(1, x.width / kSide);
  parallel_ranges(down * across, kSide * kSide, [=](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t i = tile % down, j = tile / down;
      const int64_t row_end = i + 1 == down ? x.rows : (i + 1) * kSide;
      const int64_t column_end = j + 1 == across ? x.width : (j + 1) * kSide;
      for (int64_t column = j * kSide; column < column_end; column += N) {
        for (int64_t row = i * kSide; row < row_end; row += N) {
          if constexpr (N == 1) {
            simd::write(out.row<Bits>(column) + row, simd::read<Bits>(x.row<Bits>(row) + column));
          } else {
            transpose_square<Bits, N>(out, x, lesser(row, row_end - N),
                                      lesser(column, column_end - N));
          }
        }
      }
    }
  });
}

}  // namespace

void transpose(Call& call, const Matrix& out, const Matrix& x) {
  call.dispatch([&]<class T>() { transpose_tiles<BitsOf<T>>(out, x); });
}

}  // namespace paddle_ops
