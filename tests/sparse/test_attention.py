"""Attention against plain torch, in every layout of heads that the kernels tell apart."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import paddle_ops as ops
from paddle_ops import SparseMatrix
from tests.sparse import attention_reference as ref
from tests.support import CHUNK, DTYPES, thinned

KINDS = ["dot", "gat", "gatv2"]
# (heads, key width, value width): whole and partial groups, padded heads, and several tiles.
SHAPES = [(4, 16, 16), (1, 7, 7), (8, 8, 8), (3, 5, 24), (6, 32, 2), (2, 136, 260), (5, 1, 64)]


class Problem:
    def __init__(
        self, kind, device, lengths=(3, 0, 9, 1, 20), shape=(2, 4, 3), dtype=torch.float64
    ):
        self.kind, self.device, self.columns = kind, device, 11
        self.rows = torch.repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
        self.cols = torch.randint(self.columns - 1, self.rows.shape)  # Nobody listens to the last.
        size = len(lengths), self.columns
        self.matrix = SparseMatrix.coo(self.rows.to(device), self.cols.to(device), None, size)
        self.heads, width, value_width = shape
        key = (self.heads,) if kind == "gat" else (self.heads, width)
        shapes = [(size[0], *key), (size[1], *key), (size[1], self.heads, value_width)]
        shapes += {"dot": [(sum(lengths), self.heads)], "gat": [], "gatv2": [key]}[kind]
        self.operands = [torch.randn(s).to(device, dtype) for s in shapes]
        if kind == "gatv2":
            self.operands[3] *= width**-0.5
        self.grad = torch.randn(size[0], self.heads, value_width).to(dtype)

    def ours(self, target, source, value, extra=None, **options):
        if self.kind == "dot":
            return ops.sparse_attention(target, source, value, self.matrix, bias=extra, **options)
        return ops.additive_attention(target, source, value, self.matrix, weight=extra, **options)

    def reference(self, *operands, **options):
        function = ref.dot if self.kind == "dot" else ref.additive
        return function(self.rows, self.cols, *operands, **options)

    def results(self, function, convert=lambda x: x, **options):
        leaves = [convert(x).detach().requires_grad_() for x in self.operands]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, self.grad.to(out), **options)]

    def expected(self, **options):
        return self.results(partial(self.reference, **options), lambda x: x.cpu().double())

    def seeded(self, *operands):
        torch.manual_seed(5)
        return self.ours(*operands, dropout_p=0.25)

    def kept(self):
        """The mask of `seeded`, read from a pattern that gives each entry a row of its own."""
        count = len(self.rows)
        ids = torch.arange(count, device=self.device)
        ones = torch.ones(count, self.heads, 1, device=self.device, dtype=torch.float64)
        alone = SparseMatrix.coo(ids, ids, None, (count, count))
        torch.manual_seed(5)
        return ops.sparse_attention(ones, ones, ones, alone, dropout_p=0.25)[..., 0].cpu()


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        slack = 1e-11 if got.dtype == torch.float64 else 1e-5
        atol = slack * max(1, wanted.abs().max().item())
        rtol = torch.finfo(got.dtype).eps / 2
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_layout_of_heads(kind, dtype, device):
    for shape in thinned(SHAPES, 1 if dtype == torch.float32 else 5):
        problem = Problem(kind, device, shape=shape, dtype=dtype)
        assert_close(problem.results(problem.ours), problem.expected())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_rows_and_columns_with_dropout(kind, dtype, device):
    problem = Problem(kind, device, (2, CHUNK + 1, 0, 11 * CHUNK + 7, CHUNK), dtype=dtype)
    assert_close(problem.results(problem.seeded), problem.expected(kept=problem.kept()))


def test_a_row_whose_parts_are_merged_in_groups(device):
    problem = Problem("dot", device, (1, 9000, 5), (1, 4, 4), torch.float32)
    assert_close(problem.results(problem.ours), problem.expected())


@pytest.mark.parametrize("kind", KINDS)
def test_many_nodes(kind, device):
    problem = Problem(kind, device, torch.randint(6, (70,)).tolist(), (5, 8, 8), torch.float32)
    options = {"scale": -0.7} if kind == "dot" else {"negative_slope": 1.5}
    assert_close(problem.results(partial(problem.ours, **options)), problem.expected(**options))


@pytest.mark.parametrize("kind", KINDS)
def test_scores_of_ten_thousand(kind, device):
    """Small integers keep the scores exact, so all error would be the softmax's."""
    problem = Problem(kind, device, dtype=torch.float32)
    problem.operands = [x.mul(2).round() for x in problem.operands]
    problem.operands[3 if kind == "dot" else 0] += 1e4
    results, expected = problem.results(problem.ours), problem.expected()
    count = 4 if kind == "gatv2" else None  # The weight's gradient cancels terms of 1e4.
    assert_close(results[:count], expected[:count])
    assert results[-1].isfinite().all()


def test_a_bias_of_minus_infinity_masks_entries_and_whole_rows(device):
    problem = Problem("dot", device, dtype=torch.float32)
    problem.operands[3][(problem.rows == 2) | (problem.cols < 3)] = -torch.inf
    results = problem.results(problem.ours)
    assert not results[0][2].any()
    assert_close(results, problem.expected())


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_a_node_without_entries_reaches_nothing(kind, device):
    problem = Problem(kind, device, dtype=torch.float32)
    expected = problem.expected()
    target, source, value = problem.operands[:3]
    target[1] = source[-1] = value[-1] = problem.grad[1] = torch.nan
    assert_close(problem.results(problem.ours), expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", ["gat", "gatv2"])
def test_entries_after_the_last_row_are_ignored(kind, create_graph, device):
    problem = Problem(kind, device)
    pattern = problem.matrix.pattern
    offsets = pattern.offsets.clamp(max=pattern.offsets[-2])
    problem.matrix = SparseMatrix(pattern._replace(offsets=offsets), None)
    results = problem.results(problem.ours, create_graph=create_graph)
    problem.grad[-1] = 0
    expected = problem.expected()
    expected[0] = expected[0].index_fill(0, torch.tensor(4), 0)
    assert_close(results, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_all_derivatives_see_the_same_dropout(kind, device):
    problem = Problem(kind, device)
    kept = problem.kept()
    assert_close(problem.results(problem.seeded, create_graph=True), problem.expected(kept=kept))
    operands = tuple(problem.operands)
    tangents = tuple(map(torch.randn_like, operands))
    expected = torch.autograd.functional.jvp(
        partial(problem.reference, kept=kept), operands, tangents
    )
    assert_close(torch.func.jvp(problem.seeded, operands, tangents), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dropout_in_several_groups_of_heads_of_a_sorted_pattern(dtype, device):
    problem = Problem("dot", device, shape=(7, 4, 3), dtype=dtype)
    problem.rows = problem.rows.sort().values
    offsets = problem.matrix.pattern.offsets
    problem.matrix = SparseMatrix.csr(offsets, problem.cols.to(device), None, problem.matrix.shape)
    assert_close(problem.results(problem.seeded), problem.expected(kept=problem.kept()))


def test_dropout_is_fair_and_independent(device):
    problem = Problem("gat", device, (4000,), (5, 1, 1))
    kept = problem.kept()
    assert kept.unique().tolist() == [0, 1 / 0.75]
    assert (kept.mean(0) - 1).abs().max() < 0.04
    neighbours = torch.cat([kept[1:], kept[:-1]], 1)
    assert (neighbours.T.corrcoef() - torch.eye(10)).abs().max() < 0.07


@pytest.mark.wiring
def test_dropout_follows_the_generator(device):
    problem = Problem("gat", device)
    drop = partial(problem.ours, dropout_p=0.25)
    first = problem.results(problem.seeded)
    assert not torch.equal(drop(*problem.operands), first[0])
    compiled = torch.compile(drop, backend="aot_eager", fullgraph=True)
    for function in (partial(checkpoint, drop, use_reentrant=False), compiled):
        torch.manual_seed(5)
        torch.testing.assert_close(problem.results(function), first, rtol=0, atol=0)
    assert not problem.ours(*problem.operands, dropout_p=1).any()


@pytest.mark.wiring
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_drops_other_entries():
    problem, graph = Problem("gat", "cuda"), torch.cuda.CUDAGraph()
    problem.seeded(*problem.operands)
    with torch.cuda.graph(graph):
        out = problem.ours(*problem.operands, dropout_p=0.25)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)


@pytest.mark.wiring
@pytest.mark.parametrize("kind", ["gat", "gatv2"])
def test_no_float_is_saved_per_entry(kind, device):
    problem, sizes = Problem(kind, device, (500, 300)), []

    def note(x):
        sizes.append(x.numel() if x.is_floating_point() else 0)
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        problem.results(problem.seeded)
    assert 0 < max(sizes) < 100


@pytest.mark.wiring
def test_bad_arguments_are_named():
    problem = Problem("dot", "cpu")
    (q, k, v, bias), m = problem.operands, problem.matrix
    for message, attempt in {
        "query has shape .* 5 rows": lambda: ops.sparse_attention(k, k, v, m),
        "key has shape": lambda: ops.sparse_attention(q, k[..., 1:], v, m),
        "value has shape": lambda: ops.sparse_attention(q, k, v[:, 1:], m),
        "bias has shape": lambda: ops.sparse_attention(q, k, v, m, bias=bias[:, 0]),
        "dropout_p is 1.5": lambda: ops.sparse_attention(q, k, v, m, dropout_p=1.5),
        "without a weight": lambda: ops.additive_attention(q, k, v, m),
        "weight has shape": lambda: ops.additive_attention(q, k, v, m, weight=q[:1]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
