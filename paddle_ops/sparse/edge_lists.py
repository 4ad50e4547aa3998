"""The patterns of an `edge_index`, which the layers of one model share while its contents last."""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_capturing, is_plain
from paddle_ops._core.torch_private import assert_async, current_raw_stream, version_of
from paddle_ops.segments.checked import checked_indices
from paddle_ops.segments.convert import compressed
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import UNKNOWN, own, own_with_transpose
from paddle_ops.sparse.algebra import normalized

Value = TypeVar("Value")
Shape = tuple[int, int]  # Targets, then sources.

_sort_edges, _degree_weights = entry("sort_edges"), entry("degree_weights")


def _fit_for_training(make: Callable[[], Value]) -> Value:
    """What is kept may serve a later call that trains."""
    if not torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(False):
        return make()


class Graph:
    """Edges and what is derived from them. No size depends on the data, so nothing waits."""

    def __init__(self, edges: Tensor, is_kept: bool) -> None:
        self.edges, self.is_kept = edges, is_kept
        # Tracers and CUDA get the same patterns from the general operators.
        self._is_direct = is_kept and not reading_waits(edges)
        self._derived: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, derive: Callable[[], Value]) -> Value:
        if not self.is_kept:
            return derive()
        if key not in self._derived:
            self._derived[key] = _fit_for_training(derive)
        return self._derived[key]

    def _sorted(self, shape: Shape, targets: int, loops: bool) -> Segments:
        rows = checked_indices(self.edges[targets], shape[0], f"edge_index[{targets}]", False)
        sources = 1 - targets
        columns = checked_indices(self.edges[sources], shape[1], f"edge_index[{sources}]", False)
        if loops:
            nodes = torch.arange(torch.sym_min(*shape), dtype=rows.dtype, device=rows.device)
            rows = torch.cat([rows.masked_fill(rows == columns, shape[0]), nodes])
            columns = torch.cat([columns, nodes])
        return compressed(rows, columns, shape)

    def _sorted_directly(
        self, shape: Shape, targets: int, loops: bool, ordered: bool, trains: bool
    ) -> Segments:
        options = loops, ordered, trains
        offsets, indices, order, transpose = _sort_edges(self.edges, targets, *shape, *options)
        pattern = Segments(offsets, indices, order if ordered else None, shape[1])
        return own_with_transpose(pattern, transpose) if trains else own(pattern, UNKNOWN)

    def pattern(self, shape: Shape, targets: int, *, loops: bool, ordered: bool) -> Segments:
        """The edges by their target, which stands in row `targets` of the edges.

        With `loops`, an entry for each node's self-loop follows the edges. The self-loops among the
        edges become slack: they keep their place in the values, but belong to no row.
        Only an `ordered` pattern can take values in the order of the edges.
        """
        trains = torch.is_grad_enabled()  # Read here, since leaving inference mode turns it on.

        def derive() -> Segments:
            if self._is_direct:
                return self._sorted_directly(shape, targets, loops, ordered, trains)
            offsets, indices, order, minor, _ = self._sorted(shape, targets, loops)
            pattern = Segments(offsets, indices, order if ordered else None, minor)
            return own(pattern, UNKNOWN) if self.is_kept else pattern

        return self._once((shape, targets, loops, ordered), derive)

    def normalized(
        self, x: Tensor, weight: Tensor | None, targets: int, loops: bool, fill: float
    ) -> tuple[Segments, Tensor]:
        """What torch_geometric's `gcn_norm` gives, which uses `fill` only among weights."""
        nodes = x.shape[0]
        pattern = self.pattern((nodes, nodes), targets, loops=loops, ordered=weight is not None)
        if weight is None:
            key = "weights", nodes, targets, loops, x.dtype
            return pattern, self._once(key, lambda: self._by_degrees(x, pattern))
        if loops:
            # A node's last self-loop gives the weight, and the others get no gradient.
            is_loop, last = self._once(("loops", nodes), lambda: self._last_loops(nodes))
            candidates = torch.cat([weight, weight.new_full((nodes,), fill)])
            weight = torch.cat([weight.masked_fill(is_loop, 0), candidates.index_select(0, last)])
        return pattern, normalized(pattern, weight)

    def _by_degrees(self, like: Tensor, pattern: Segments) -> Tensor:
        if self._is_direct and is_plain(like):
            return _degree_weights(like, pattern.offsets, pattern.indices)
        return normalized(pattern, like.new_ones(pattern.nnz))

    def _last_loops(self, nodes: int) -> tuple[Tensor, Tensor]:
        """Which edges are loops, and each node's last one, or else its place after the edges."""
        ends, count = self.edges[0].long(), self.edges.shape[1]
        is_loop = self.edges[0] == self.edges[1]
        places = torch.arange(count + nodes, device=ends.device)
        last = ends.new_full((nodes,), -1)
        last = last.scatter_reduce(0, ends, torch.where(is_loop, places[:count], -1), "amax")
        return is_loop, torch.where(last < 0, places[count:], last)


def reading_waits(x: Tensor) -> bool:
    return not x.is_cpu


def _compared_in_this_pass() -> dict[Hashable, Any]:
    """A dict that lasts as long as the outermost call of a module.

    Hooks could mark that call too, but they would end up in the model's pickles.
    """
    outermost, call = None, torch.nn.Module.__call__.__code__
    frame: Any = sys._getframe()
    while frame is not None:
        outermost, frame = frame if frame.f_code is call else outermost, frame.f_back
    return {} if outermost is None else outermost.f_locals.setdefault("paddle_ops graphs", {})


def _form(edges: Tensor) -> Hashable:
    stream = current_raw_stream(edges.device) if edges.is_cuda else None
    return edges.shape, edges.dtype, edges.device, stream


class GraphStore:
    """Finds a graph by its contents. It lives only while some layer keeps it."""

    def __init__(self) -> None:
        self._graphs: list[tuple[Hashable, weakref.ref[Graph]]] = []

    def __deepcopy__(self, memo: Any) -> "GraphStore":
        return GraphStore()

    def find(self, edges: Tensor) -> Graph:
        if not is_plain(edges) or is_capturing(edges):
            return Graph(edges, is_kept=False)
        if not reading_waits(edges):
            return self._by_contents(edges)
        # Later layers of a pass also compare, but on the GPU, so that the host need not wait again.
        compared, key = _compared_in_this_pass(), (id(edges), version_of(edges), _form(edges))
        seen, graph = (ref() for ref in compared[key]) if key in compared else (None, None)
        if seen is not edges or graph is None:
            graph = self._by_contents(edges)
            compared[key] = weakref.ref(edges), weakref.ref(graph)
        else:
            assert_async(
                (graph.edges == edges).all(),
                "paddle_ops: edge_index changed between two layers of one forward pass by a write "
                "that torch does not count; give the later layer a new tensor",
            )
        return graph

    def _by_contents(self, edges: Tensor) -> Graph:
        form = _form(edges)
        alive = [(kept, graph) for kept, ref in self._graphs if (graph := ref()) is not None]
        candidates = [graph for kept, graph in alive if kept == form]
        matches: Any = (torch.equal(graph.edges, edges) for graph in candidates)
        if candidates and reading_waits(edges):
            matches = torch.stack([(graph.edges == edges).all() for graph in candidates]).tolist()
        for graph, is_equal in zip(candidates, matches):
            if is_equal:
                return graph
        copy = _fit_for_training(lambda: edges.clone(memory_format=torch.contiguous_format))
        graph = Graph(copy, is_kept=True)
        # A new list, since another thread may be reading the old one.
        self._graphs = [(kept, weakref.ref(x)) for kept, x in [(form, graph), *alive]]
        return graph
