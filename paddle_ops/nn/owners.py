"""Prepares those of torch's modules that would mishandle a sparse matrix inside them.

`AveragedModel` and `DistributedDataParallel` take parameters and buffers to be independent, but
values mean nothing without their pattern. Models without our matrices are left alone.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, TransformerEncoderLayer
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from paddle_ops._core.modes import is_plain
from paddle_ops._core.torch_private import children_by_name
from paddle_ops.nn.matrix_module import BUFFER_KEYS, MatrixModule
from paddle_ops.nn.sparse_linear import SparseLinear, dense_kind
from paddle_ops.sparse.held import PatternBuffers


def watch() -> None:
    register_module_module_registration_hook(_on_new_submodule)
    kind: Any = TransformerEncoderLayer
    kind.__setstate__ = _preparing_children(kind.__setstate__)


def _preparing_children(set_state: Callable[..., None]) -> Callable[..., None]:
    """Unpickling registers no submodule, and version 0.1.0 left the fused path on."""

    @wraps(set_state)
    def set_state_and_prepare(owner: Module, state: dict[str, Any]) -> None:
        set_state(owner, state)
        if any(isinstance(child, MatrixModule) for child in owner.children()):
            _leave_fused_path(owner)

    return set_state_and_prepare


def _leave_fused_path(layer: Any) -> None:
    layer.activation_relu_or_gelu = 0  # That path needs dense weights.


def _on_new_submodule(owner: Module, name: str, child: Module | None) -> None:
    if isinstance(child, SparseLinear):
        earlier = children_by_name(owner).get(name)
        if kind := dense_kind(earlier) or getattr(earlier, "replaces", None) or child.replaces:
            child.stand_for(kind)
    if isinstance(owner, TransformerEncoderLayer) and isinstance(child, MatrixModule):
        _leave_fused_path(owner)
    elif name == "module" and child is not None:
        if isinstance(owner, AveragedModel) and _matrices(child):
            vars(owner)["update_parameters"] = partial(update_average, owner)
        elif isinstance(owner, DistributedDataParallel):
            _share_patterns(owner, child)


def _matrices(model: Module) -> dict[str, MatrixModule]:
    return {name: m for name, m in model.named_modules() if isinstance(m, MatrixModule)}


def _differs(a: MatrixModule, b: MatrixModule) -> Tensor:
    pairs = list(zip(a.pattern_buffers()[:3], b.pattern_buffers()[:3]))
    if any(x.shape != y.shape for x, y in pairs):
        return a.indptr.new_ones((), dtype=torch.bool)
    return torch.stack([(x != y.to(x.device)).any() for x, y in pairs]).any()


# Pickles of an AveragedModel name this function.
def update_average(average: AveragedModel, model: Module, *args: Any, **kwargs: Any) -> None:
    """`update_parameters`, but it averages no indices, and no values of different patterns."""
    ours = _matrices(average.module)
    pairs = list(zip(ours.values(), _matrices(model).values()))
    for matrix, source in pairs:
        matrix.settle()
        source.settle()
    flags = [_differs(*pair).to(pairs[0][0].indptr.device) for pair in pairs]
    differing = torch.stack(flags).tolist() if flags else []  # One wait for the GPU in all.
    for (name, matrix), differs in zip(ours.items(), differing):
        if differs and matrix.values is not None and average.n_averaged > 0:
            raise RuntimeError(
                f"the pattern of {name or 'the sparse layer'} has changed since this AveragedModel "
                "began to average it, so their values stand at different positions; make a new "
                "AveragedModel"
            )
    for (matrix, source), differs in zip(pairs, differing):
        if differs:
            matrix.replace_pattern(source.pattern_buffers().unchecked())
    type(average).update_parameters(average, model, *args, **kwargs)
    if average.use_buffers:
        for matrix, source in pairs:
            for key in BUFFER_KEYS:
                getattr(matrix, key).copy_(getattr(source, key))


def _share_patterns(ddp: DistributedDataParallel, model: Module) -> None:
    """The wrapper is about to give all ranks the first one's values, but maybe not its buffers."""
    shared = {
        name: matrix
        for name, matrix in _matrices(model).items()
        if matrix.values is not None
        and is_plain(matrix.indptr)
        and f"{name}.values".removeprefix(".") not in ddp.parameters_to_ignore
    }
    if not shared:
        return
    for matrix in shared.values():
        matrix.settle()
    group, device = ddp.process_group, next(iter(shared.values())).indptr.device
    is_first = dist.get_rank(group) == 0
    forms = [
        {name: [(x.shape, x.dtype) for x in m.pattern_buffers()[:4]] for name, m in shared.items()}
    ]
    dist.broadcast_object_list(forms, group=group, device=device, group_src=0)
    for name, form in forms[0].items():
        if is_first:
            tensors = [x.to(device) for x in shared[name].pattern_buffers()[:4]]
        else:
            tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in form]
        for x in tensors:
            dist.broadcast(x, group=group, group_src=0)
        mine = None if is_first else shared.get(name)
        # The wrapper itself refuses values of another size.
        if mine and [mine.indptr.shape, mine.indices.shape] == [x.shape for x in tensors[:2]]:
            mine.replace_pattern(PatternBuffers._make([*tensors, mine.matrix_shape[1]]).unchecked())
