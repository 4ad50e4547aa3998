// All that a layer derives from a new edge list, in few calls. On a batch of small graphs, the
// general operators that give the same results cost more in Python than in their kernels.
#include <cmath>

#include "cpu/stages.h"
#include "ops/pattern.h"

namespace paddle_ops {
namespace {

struct Edges {
  int32_t *rows, *columns;
  int64_t count, height, width;
};

// With `loops`, each node's self-loop follows the edges, and those among the edges become slack.
template <class Index>
Edges checked_edges(Call& call, const Tensor& edge_index, int64_t targets, int64_t height,
                    int64_t width, bool loops) {
  const int64_t given = edge_index.size(1), added = loops ? lesser(height, width) : 0;
  require_index_size("the number of edges", given + added);
  const Index* both = call.array<Index>("edge_index", edge_index, {2});
  const auto checked = [&](int64_t side, int64_t limit) {
    const char* name = side ? "edge_index[1]" : "edge_index[0]";
    return call.indices(name, both + side * given, given, limit).data;
  };
  const Index *to = checked(targets, height), *from = checked(1 - targets, width);
  int32_t *rows = call.scratch<int32_t>(2, given + added), *columns = rows + given + added;
  parallel_ranges(given, 2, [=](int64_t begin, int64_t end) {
    const int32_t slack = height;
    const bool drops = loops;
    for (int64_t e = begin; e < end; ++e) {
      const int32_t row = to[e], column = from[e];
      rows[e] = drops && row == column ? slack : row, columns[e] = column;
    }
  });
  for (int64_t node = 0; node < added; ++node) rows[given + node] = columns[given + node] = node;
  return {rows, columns, given + added, height, width};
}

// As `write_transpose`, which has to recover the rows from the offsets. The value at place p
// belongs to edge `edge_at[p]`.
void write_transposed_edges(Call& call, const Edges& edges, Indices edge_at, int32_t* to) {
  const TransposeLayout layout{edges.width, edges.count};
  int32_t *major = call.scratch<int32_t>(2, edges.count), *minor = major + edges.count;
  parallel_ranges(edges.count, 4, [=](int64_t begin, int64_t end) {
    in_stages(
        begin, end,
        [=](int64_t p) { return std::pair(edges.rows[edge_at[p]], edges.columns[edge_at[p]]); },
        [=](int64_t p, std::pair<int32_t, int32_t> edge) {
          const bool is_slack = edge.first == edges.height;
          major[p] = is_slack ? 0 : edge.first, minor[p] = is_slack ? edges.width : edge.second;
        });
  });
  compress_keys(call, {minor, edges.width + 1}, major, edges.count, reinterpret_cast<int64_t*>(to),
                to + layout.indices(), to + layout.order());
}

// The offsets, indices and order of the edges by their target, which stands in row `targets`, and
// if it `transposes` a TransposeLayout. That is for values in the order of the edges if `ordered`,
// and otherwise in that of the indices.
std::tuple<Tensor, Tensor, Tensor, Tensor> sort_edges(const Tensor& edge_index, int64_t targets,
                                                      int64_t height, int64_t width, bool loops,
                                                      bool ordered, bool transposes) {
  Call call(edge_index);
  require(edge_index.dim() == 2, "edge_index must have two dimensions");
  require(targets == 0 || targets == 1, "targets is ", targets, ", expected 0 or 1");
  require_index_size("the number of targets", height);
  require_index_size("the number of sources", width);
  Edges edges;
  call.dispatch_index([&]<class Index>() {
    edges = checked_edges<Index>(call, edge_index, targets, height, width, loops);
  });
  const int64_t transpose_size = transposes ? TransposeLayout{width, edges.count}.size() : 0;
  const Result offsets = call.result_array({height + 1}, ScalarType::Long),
               indices = call.result_array({edges.count}, ScalarType::Int),
               order = call.result_array({edges.count}, ScalarType::Int),
               transpose = call.result_array({transpose_size}, ScalarType::Int);
  compress_keys(call, {edges.rows, height + 1}, edges.columns, edges.count,
                offsets.array<int64_t>(), indices.array<int32_t>(), order.array<int32_t>());
  if (transposes) {
    const Indices edge_at{ordered ? nullptr : order.array<int32_t>(), edges.count};
    write_transposed_edges(call, edges, edge_at, transpose.array<int32_t>());
  }
  return {offsets.tensor, indices.tensor, order.tensor, transpose.tensor};
}

// For each entry (i, j), in the dtype of `like`, one over the roots of the lengths of rows i and j.
// An empty row and slack give 0.
Tensor degree_weights(const Tensor& like, const Tensor& offsets, const Tensor& indices) {
  Call call(like);
  const int64_t count = entry_count("indices", indices);
  const Segments rows = call.segments("offsets", offsets, count, Slack::kAllowed);
  const Indices columns = call.indices("indices", indices, count, rows.count);
  const Result result = call.result_array({count});
  call.dispatch([&]<class T>() {
    using A = Acc<T>;
    A* scales = call.scratch<A>(rows.count);
    T* weights = result.array<T>();
    const int64_t* bounds = rows.offsets;
    for (int64_t i = 0; i < rows.count; ++i) {
      const A length = int32_t(bounds[i + 1] - bounds[i]);
      scales[i] = length > 0 ? 1 / std::sqrt(length) : 0;
    }
    call.for_items(count, [=](int64_t begin, int64_t end) {
      rows.for_parts(Alone{}, begin, end, [&](const Segment& row, int64_t first, int64_t last) {
        const A own = row.index < rows.count ? scales[row.index] : 0;
        for (int64_t e = first; e < last; ++e) weights[e] = T(own * scales[columns[e]]);
      });
    });
  });
  return result.tensor;
}

}  // namespace

PADDLE_OPS_ENTRIES(graph) {
  entries.add<&sort_edges>("sort_edges",
                           "(Tensor edge_index, int targets, int height, int width, bool loops, "
                           "bool ordered, bool transposes) -> (Tensor, Tensor, Tensor, Tensor)");
  entries.add<&degree_weights>("degree_weights",
                               "(Tensor like, Tensor offsets, Tensor indices) -> Tensor");
}

}  // namespace paddle_ops
