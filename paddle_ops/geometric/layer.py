"""What all accelerated layers share: when to run the stock code, and how to be copied and saved."""

import copy
import inspect
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.modules import module as torch_module
from torch_geometric.nn import MessagePassing, aggr

from paddle_ops._core.checks import FLOATS, INTEGERS, MAX_SIZE
from paddle_ops.sparse.edge_lists import Graph, GraphStore, Shape

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
# The methods that the fused kernels stand in for, and the hooks around them.
_METHODS = ("forward", "propagate", "message", "aggregate", "update", "edge_updater", "edge_update")
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
_STATE = "_paddle_ops"


def pair(x: Any) -> tuple[Any, Any]:
    """The features of the sources, and those of the targets or None."""
    return (x[0], x[1]) if isinstance(x, tuple | list) and len(x) == 2 else (x, x)


def is_dense(x: Any, dims: int, dtypes: tuple[torch.dtype, ...], like: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.layout == torch.strided
        and (x.dim(), x.device) == (dims, like.device)
        and x.dtype in dtypes
    )


class _State:
    def __init__(self, store: GraphStore) -> None:
        self.store = store
        self.graphs: tuple[Graph, ...] = ()  # The last two, so that two graphs can take turns.
        self.obstacle: str | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_State":
        return _State(copy.deepcopy(self.store, memo))


class Accelerated(MessagePassing):
    """Precedes a stock layer among the bases of a class that replaces only its `forward`."""

    STOCK: Any
    OPTIONS: str  # The arguments of the stock constructor that `forward` takes into account.
    REDUCTIONS: tuple[str, ...] = ("sum", "mean", "max", "min")
    NODE_DIMS: tuple[int, ...] = (-2, 0)

    def __init_subclass__(cls) -> None:
        cls.STOCK = next(base for base in cls.__mro__ if not issubclass(base, Accelerated))

    @classmethod
    def replaced_method(cls) -> str | None:
        """Names a method that a program has patched into the stock class."""
        for name in _METHODS:
            module = getattr(getattr(cls.STOCK, name), "__globals__", {}).get("__name__", "")
            if not module.startswith("torch_geometric"):
                return f"{cls.__name__}.{name} was replaced"
        return None

    @classmethod
    def obstacle_in_class(cls) -> str | None:
        """Also notices a version of torch_geometric whose layer has gained or lost an option."""
        if replaced := cls.replaced_method():
            return replaced
        options, theirs, ours = (
            set(inspect.signature(f).parameters)
            for f in (cls.STOCK.__init__, cls.STOCK.forward, cls.forward)
        )
        if other := (options ^ {"self", "kwargs", *cls.OPTIONS.split()}) | (theirs ^ ours):
            return f"this version of {cls.__name__} differs in {', '.join(sorted(other))}"
        return None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` must run the stock constructor, which inspects its own class."""
        accelerated, self.__class__ = type(self), self.STOCK
        type(self).__init__(self, *args, **kwargs)
        self.__class__ = accelerated
        self.share(GraphStore())

    def share(self, store: GraphStore) -> None:
        self.__dict__[_STATE] = _State(store)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the stock layer, and so opens without this package."""
        fields: Any = self.__getstate__()
        state = {name: x for name, x in fields.items() if name != _STATE}
        return object.__new__, (self.STOCK,), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        vars(self)[_STATE].graphs = ()  # A layer that leaves a GPU frees its memory there.
        return super()._apply(*args, **kwargs)

    def __prepare_scriptable__(self) -> Any:
        return copy.copy(self)

    @property
    def _reduce(self) -> Any:
        return _REDUCTIONS.get(type(self.aggr_module))

    @property
    def _targets(self) -> int:
        """The row of `edge_index` that holds them."""
        return 1 if self.flow == "source_to_target" else 0

    def obstacle(self) -> str | None:
        """Why the layer, as it is now, must run its own code."""
        fields, aggregation = self.__dict__, self.aggr_module
        if self._reduce not in self.REDUCTIONS:
            return f"aggr={self.aggr!r} is not covered"
        if self._explain or self._decomposed_layers != 1 or self.node_dim not in self.NODE_DIMS:
            return "explain, decomposed_layers and node_dim are not covered"
        for name in _METHODS:
            # After an explanation, torch_geometric leaves its own `propagate` on the instance.
            if name in fields and getattr(fields[name], "__func__", None) is not getattr(
                type(self), name
            ):
                return f"its {name} was replaced"
        if (
            any([fields[name] for name in _HOOKS])
            or aggregation._forward_hooks
            or aggregation._forward_pre_hooks
            or aggregation._backward_hooks
            or aggregation._backward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
        ):
            return "a hook watches its message passing"
        return None if torch.compiler.is_compiling() else self.replaced_method()

    def obstacle_in_last_call(self) -> str | None:
        return vars(self)[_STATE].obstacle

    def _obstacle_in(self, x: Any, edge_index: Any, weight: Any, size: Any) -> str | None:
        sources, targets = pair(x)
        for features in (sources,) if targets is None or targets is sources else (sources, targets):
            if not is_dense(features, 2, FLOATS, sources) or not (
                features.is_cpu or features.is_cuda
            ):
                return "x is not a dense [nodes, features] of floats on the CPU or CUDA"
        if (
            not is_dense(edge_index, 2, INTEGERS, sources)
            or edge_index.shape[0] != 2
            or isinstance(edge_index, torch_geometric.EdgeIndex)
        ):
            return "edge_index is not a plain [2, edges] of integers beside x"
        if weight is not None and not (
            is_dense(weight, 1, FLOATS, sources) and weight.shape[0] == edge_index.shape[1]
        ):
            return "edge_weight is not one float for each edge"
        for given, features in zip(size or (), (sources, targets)):
            if given is not None and features is not None and given != features.shape[0]:
                return "size does not match x"
        height, width = self._shape(x, size)
        # torch_geometric's two implementations of `propagate` read such a pair differently.
        if self._targets == 0 and (height != width or not self._has_template()):
            return "flow='target_to_source' is not covered for a bipartite graph"
        if statically_known_true(edge_index.shape[1] + height + width > MAX_SIZE):
            return "the graph is past the size limit"
        if torch_geometric.is_in_onnx_export() or torch.jit.is_tracing():
            return "ONNX and torch.jit cannot hold the kernels"
        return None

    def _has_template(self) -> bool:
        return type(self).propagate is not MessagePassing.propagate

    def _declines(
        self, x: Any, edge_index: Any, weight: Any = None, size: Any = None, other: Any = None
    ) -> bool:
        """Whether this call must run the stock code. `other` is a reason of the layer's own."""
        found = self.obstacle()
        in_call = None if found else other or self._obstacle_in(x, edge_index, weight, size)
        if not torch.compiler.is_compiling():
            vars(self)[_STATE].obstacle = in_call
        return bool(found or in_call)

    @staticmethod
    def _shape(x: Any, size: Any = None) -> Shape:
        sources, targets = pair(x)
        if targets is None and size is not None and size[1] is not None:
            return size[1], sources.shape[0]
        return (sources if targets is None else targets).shape[0], sources.shape[0]

    def _graph(self, edge_index: Tensor) -> Graph:
        if torch.compiler.is_compiling():
            return Graph(edge_index, is_kept=False)
        state = vars(self)[_STATE]
        graph = state.store.find(edge_index)
        if graph.is_kept and state.graphs[:1] != (graph,):
            state.graphs = (graph, *state.graphs[:1])
        return graph
