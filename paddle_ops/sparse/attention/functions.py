"""The public functions. Row `i` of a pattern lists the nodes that node `i` listens to."""

from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.autocast import to_low_precision, to_widest
from paddle_ops._core.checks import as_float, check_device, check_floats, check_like, choose
from paddle_ops._core.torch_private import is_any_autocast_enabled
from paddle_ops.segments.layout import Segments, poolings
from paddle_ops.sparse.attention.fused import Attention
from paddle_ops.sparse.attention.messages import Aggregate
from paddle_ops.sparse.matrix import SparseMatrix, require_sparse

_REDUCTIONS = poolings("sum", "mean", "max", "min")


def _to_common_dtype(*operands: Any) -> list[Any]:
    """Under autocast, the widest of theirs."""
    found = list(operands)
    if is_any_autocast_enabled():
        tensors = [i for i, x in enumerate(found) if isinstance(x, Tensor)]
        for i in tensors[1:] * 2:  # The first round widens the first operand, the second the rest.
            found[tensors[0]], found[i] = to_widest(found[tensors[0]], found[i])
    return found


def _check_nodes(name: str, x: Tensor, count: int, side: str, layout: Segments) -> None:
    check_device(name, x, layout.offsets.device)
    if x.shape[0] != count:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected a row for each of the pattern's "
            f"{count} {side}"
        )


def _check_heads(
    names: tuple[str, str], target: Tensor, source: Tensor, value: Tensor, layout: Segments
) -> None:
    rows, columns = layout.shape
    _check_nodes(names[0], target, rows, "rows", layout)
    check_like(names[1], source, target, (columns, *target.shape[1:]))
    check_floats("value", value, (3,))
    check_like("value", value, target, (columns, target.shape[1], value.shape[2]))


def _dropout(dropout_p: float, like: Tensor) -> dict[str, Any]:
    p = as_float("dropout_p", dropout_p)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p is {p}, expected a value in [0, 1]")
    seed = torch.randint(2**63 - 1, (1,), device=like.device) if p > 0 else None
    return {"seed": seed, "dropout_p": p}


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: SparseMatrix | Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention in which row `i` sees only the columns of its entries.

    An entry scores `query[row] . key[column] * scale + bias`. A row without entries, or with only
    scores of `-inf`, gives zeros.

    Args:
        query, key, value: `[M, H, C]`, `[N, H, C]` and `[N, H, V]`.
        pattern: `[M, N]`. Its own values are ignored.
        scale: by default `1 / sqrt(C)`.
        bias: `[nnz, H]`, in the order of the pattern's values.
        dropout_p: the chance that an entry's weight is dropped. Pass 0 when evaluating.

    Returns:
        `[M, H, V]`.

    >>> edges = SparseMatrix.coo([0, 0], [0, 1], None, (2, 2))
    >>> x, value = torch.ones(2, 1, 4), torch.tensor([[[1.0]], [[3.0]]])
    >>> sparse_attention(x, x, value, edges).flatten()
    tensor([2., 0.])
    """
    layout = require_sparse("pattern", pattern).pattern
    query, key, value, bias = to_low_precision(query, key, value, bias)
    check_floats("query", query, (3,))
    _check_heads(("query", "key"), query, key, value, layout)
    if bias is not None:
        check_like("bias", bias, query, (layout.nnz, query.shape[1]))
    factor = max(query.shape[2], 1) ** -0.5 if scale is None else as_float("scale", scale)
    options = _dropout(dropout_p, value)
    call = Attention(query, key, value, None, bias, False, factor, **options, pattern=layout)
    return call.apply()[0]


def additive_attention(
    target: Tensor,
    source: Tensor,
    value: Tensor,
    pattern: SparseMatrix | Tensor,
    *,
    weight: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
) -> Tensor:
    """The attention of GAT, or with `weight` that of GATv2, along the entries of `pattern`.

    An entry scores `leaky_relu(target[row] + source[column])`, or the dot product of that with
    `weight`. A row without entries gives zeros.

    Args:
        target, source: `[M, H]` and `[N, H]`, or with `weight` `[M, H, C]` and `[N, H, C]`.
        value: `[N, H, V]`.
        pattern: `[M, N]`. Its own values are ignored.
        weight: `[H, C]`.
        dropout_p: the chance that an entry's weight is dropped. Pass 0 when evaluating.

    Returns:
        `[M, H, V]`.

    >>> edges = SparseMatrix.coo([0, 0], [0, 1], None, (1, 2))
    >>> source, value = torch.tensor([[0.0], [1e4]]), torch.tensor([[[1.0]], [[3.0]]])
    >>> additive_attention(torch.zeros(1, 1), source, value, edges)
    tensor([[[3.]]])
    """
    layout = require_sparse("pattern", pattern).pattern
    target, source, value, weight = _to_common_dtype(target, source, value, weight)
    check_floats("target", target, (2, 3))
    if (target.dim() == 3) != (weight is not None):
        raise ValueError(
            f"target has shape {list(target.shape)}, expected [nodes, heads] without a weight "
            "and [nodes, heads, width] with one"
        )
    _check_heads(("target", "source"), target, source, value, layout)
    if weight is not None:
        check_like("weight", weight, target, target.shape[1:])
    slope, options = as_float("negative_slope", negative_slope), _dropout(dropout_p, value)
    call = Attention(target, source, value, weight, None, True, slope, **options, pattern=layout)
    return call.apply()[0]


def aggregate(
    pattern: SparseMatrix | Tensor,
    x: Tensor,
    edge: Tensor,
    *,
    combine: str = "add",
    activation: str | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Pools, for each row, the messages `activation(x[column] + edge[entry])` of its entries.

    The messages are never stored. A row without entries gives zeros.

    Args:
        pattern: `[M, N]`. Its own values are ignored.
        x, edge: `[N, D]` and `[nnz, D]`, or `[N, H, C]` and `[nnz, H, C]`. Edges are in the order
            of the pattern's values.
        combine: "add", or "mul" for `x[column] * edge[entry]`.
        activation: None or "relu".
        reduce: "sum", "mean", "max" or "min". Of equal messages, the first gets the gradient.

    Returns:
        `[M, D]` or `[M, H, C]`.

    >>> edges = SparseMatrix.coo([0, 0], [0, 1], None, (1, 2))
    >>> x, edge = torch.tensor([[1.0], [2.0]]), torch.tensor([[-5.0], [1.0]])
    >>> aggregate(edges, x, edge, activation="relu")
    tensor([[3.]])
    """
    layout = require_sparse("pattern", pattern).pattern
    x, edge = _to_common_dtype(x, edge)
    check_floats("x", x, (2, 3))
    _check_nodes("x", x, layout.shape[1], "columns", layout)
    check_like("edge", edge, x, (layout.nnz, *x.shape[1:]))
    multiplies = choose("combine", combine, {"add": False, "mul": True})
    if activation not in (None, "relu"):
        raise ValueError(f"activation is {activation!r}, expected None or 'relu'")
    pooling = choose("reduce", reduce, _REDUCTIONS)
    return Aggregate(x, edge, multiplies, activation is not None, pooling, layout).apply()[0]
