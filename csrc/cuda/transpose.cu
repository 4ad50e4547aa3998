// Transposed copies on CUDA.
#include "backend/call.h"

namespace paddle_ops {
namespace {

// A square passes through shared memory, so that both its reads and its writes are coalesced.
template <class Bits>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<float>)
    transpose_kernel(const Matrix out, const Matrix x) {
  __shared__ Bits square[kWarp][kWarp + 1];  // The spare column avoids bank conflicts.
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t across = ceil_div(x.width, kWarp);
  const int64_t row = blockIdx.x / across * kWarp, column = blockIdx.x % across * kWarp;
  UNROLL for (int step = 0; step < kWarp; step += kBlock / kWarp) {
    if (const int i = step + warp; row + i < x.rows && column + lane < x.width)
      square[i][lane] = x.row<Bits>(row + i)[column + lane];
  }
  __syncthreads();
  UNROLL for (int step = 0; step < kWarp; step += kBlock / kWarp) {
    if (const int i = step + warp; column + i < x.width && row + lane < x.rows)
      out.row<Bits>(column + i)[row + lane] = square[lane][i];
  }
}

}  // namespace

void transpose(Call& call, const Matrix& out, const Matrix& x) {
  const int64_t squares = ceil_div(x.rows, kWarp) * ceil_div(x.width, kWarp);
  call.dispatch(
      [&]<class T>() { call.launch(transpose_kernel<BitsOf<T>>, squares * kBlock, out, x); });
}

}  // namespace paddle_ops
