// GAT's scores: each head of each node against a few vectors. As a batch of matrix products, these
// are too thin for the libraries, which also copy the heads apart.
#include "backend/call.h"

namespace paddle_ops {
namespace {

struct Heads {
  Matrix x, vectors;  // [nodes, H, C] and [K, H, C].
  int64_t count, width;

  Heads(Call& call, const Tensor& given_x, const Tensor& given_vectors) {
    require(given_x.dim() == 3, "x must have three dimensions");
    count = given_x.size(1), width = given_x.size(2);
    x = call.input("x", given_x);
    vectors = call.input("vectors", given_vectors, {kAny, x.width});
  }
};

// Calls f(column, Lanes<N>) on whole registers, and then on single columns.
template <class T, class F>
KERNEL_INLINE void for_columns(int64_t begin, int64_t end, F f) {
  constexpr int N = kRegisterLanes<Acc<T>>;
  for (; begin + N <= end; begin += N) f(begin, Lanes<N>{});
  for (; begin < end; ++begin) f(begin, Lanes<1>{});
}

template <class F>
void dispatch_wide(Call& call, F f) {
  call.dispatch([&]<class T>() {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      f.template operator()<T>();
    } else {
      fail("expected float32 or float64");
    }
  });
}

// [K, nodes, H].
Tensor head_dots(const Tensor& x, const Tensor& vectors) {
  Call call(x);
  const Heads heads(call, x, vectors);
  const int64_t nodes = heads.x.rows, count = heads.vectors.rows;
  const Result out = call.result_array({count, nodes, heads.count});
  dispatch_wide(call, [&]<class T>() {
    constexpr int N = kRegisterLanes<T>;
    T* dots = out.array<T>();
    parallel_ranges(nodes, heads.x.width * count, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t k = 0; k < count; ++k) {
          const T *a = heads.x.row<T>(i), *b = heads.vectors.row<T>(k);
          for (int64_t h = 0, c = 0; h < heads.count; ++h) {
            const int64_t stop = c + heads.width;
            Vec<T, N> lanes{};
            for (; c + N <= stop; c += N) lanes = lanes + load<N>(a + c) * load<N>(b + c);
            T dot = sum_lanes(lanes);
            for (; c < stop; ++c) dot += in_register(a + c)[0] * b[c];
            dots[(k * nodes + i) * heads.count + h] = dot;
          }
        }
      }
    });
  });
  return out.tensor;
}

// The gradient of x, and that of the vectors from each block of nodes. Blocks do not depend on the
// number of threads, so neither does their sum.
std::tuple<Tensor, Tensor> head_dots_gradients(const Tensor& grad, const Tensor& x,
                                               const Tensor& vectors) {
  constexpr int64_t kBlock = 64;
  Call call(x);
  const Heads heads(call, x, vectors);
  const int64_t nodes = heads.x.rows, count = heads.vectors.rows, blocks = ceil_div(nodes, kBlock);
  const Result by_x = call.result(sizes_of(x)),
               shares = call.result({blocks, count, heads.count, heads.width});
  dispatch_wide(call, [&]<class T>() {
    require(count > 0, "there are no vectors");
    const T* factors = call.array<T>("grad", grad, {count, nodes * heads.count});
    const auto take_block = [=, to = Matrix(by_x), sums = Matrix(shares)](int64_t block) {
      const int64_t first = block * kBlock, last = lesser(first + kBlock, nodes);
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t h = 0; h < heads.count; ++h) {
          const T* factor = factors + k * nodes * heads.count + h;
          for_columns<T>(h * heads.width, (h + 1) * heads.width, [&]<int N>(int64_t c, Lanes<N>) {
            const Vec<T, N> vector = load<N>(heads.vectors.row<T>(k) + c);
            const int64_t step = heads.count, from_stride = heads.x.stride, to_stride = to.stride;
            const T *from = heads.x.row<T>(first) + c, *weight = factor + first * step;
            T* own = to.row<T>(first) + c;
            Vec<T, N> sum{};
            for (int64_t i = first; i < last; ++i) {
              const T w = *weight;
              sum = sum + load<N>(from) * w;
              store(own, k ? load<N>(own) + vector * w : vector * w);
              from += from_stride, own += to_stride, weight += step;
            }
            store(sums.row<T>(block) + k * to.width + c, sum);
          });
        }
      }
    };
    parallel_ranges(blocks, kBlock * heads.x.width * count, [=](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) take_block(block);
    });
  });
  return {by_x.tensor, shares.tensor};
}

}  // namespace

PADDLE_OPS_ENTRIES(head_dots) {
  entries.add<&head_dots>("head_dots", "(Tensor x, Tensor vectors) -> Tensor");
  entries.add<&head_dots_gradients>("head_dots_gradients",
                                    "(Tensor grad, Tensor x, Tensor vectors) -> (Tensor, Tensor)");
}

}  // namespace paddle_ops
