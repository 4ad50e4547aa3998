"""Attention over a graph, forward and backward, beside the gathers and scatters that
torch_geometric's layers run. The peers get the rows of the entries for free."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks import matrices
from benchmarks.job import Job, Setup, compiled, each_with_backward, with_backward
from benchmarks.stock_products import entry_rows

HEADS, WIDTH, SLOPE = 4, 16, 0.2
GROUP, KINDS = "graph attention fwd+bwd", ("GAT", "GATv2", "dot product")


def _job(setup: Setup, kind: str, csr: Tensor) -> Job:
    pattern = paddle_ops.SparseMatrix.from_torch(csr).with_values(None)
    rows, cols, nodes = entry_rows(csr).long(), csr.col_indices().long(), len(csr)
    scored = (nodes, HEADS) if kind == "GAT" else (nodes, HEADS, WIDTH)
    target, source = (setup.randn(*scored, grad=True) for _ in range(2))
    value, grad = setup.randn(nodes, HEADS, WIDTH, grad=True), setup.randn(nodes, HEADS, WIDTH)
    weight = setup.randn(HEADS, WIDTH, grad=True) if kind == "GATv2" else None
    scores: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "GAT": lambda a, b: F.leaky_relu(a + b, SLOPE),
        "GATv2": lambda a, b: (F.leaky_relu(a + b, SLOPE) * weight).sum(2),
        "dot product": lambda a, b: (a * b).sum(2) * WIDTH**-0.5,
    }

    def ours() -> Tensor:
        if kind == "dot product":
            return paddle_ops.sparse_attention(target, source, value, pattern)
        return paddle_ops.additive_attention(target, source, value, pattern, weight=weight)

    def scatter() -> Tensor:
        score = scores[kind](target.index_select(0, rows), source.index_select(0, cols))
        index = rows[:, None].expand_as(score)
        peaks = score.new_full((nodes, HEADS), -torch.inf)
        peaks = peaks.scatter_reduce(0, index, score.detach(), "amax")
        powers = (score - peaks.index_select(0, rows)).exp()
        totals = torch.zeros_like(peaks).index_add(0, rows, powers)
        shares = powers / totals.index_select(0, rows)
        messages = shares[..., None] * value.index_select(0, cols)
        return torch.zeros_like(value).index_add(0, rows, messages)

    inputs = [target, source, value, *([] if weight is None else [weight])]
    peers = each_with_backward({"scatter": scatter, "compiled": compiled(scatter)}, inputs, grad)
    return Job(GROUP, kind, with_backward(ours, inputs, grad), peers, measures_memory=True)


def jobs(setup: Setup) -> Iterator[Job]:
    if kinds := [kind for kind in KINDS if setup.wants(f"{GROUP} {kind}")]:
        graph = matrices.whole_graph(setup)
        yield from (_job(setup, kind, graph) for kind in kinds)
