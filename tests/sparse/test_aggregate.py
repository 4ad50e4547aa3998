"""Messages with edge features against plain torch."""

from functools import partial
from itertools import product

import pytest
import torch

import paddle_ops as ops
from paddle_ops import SparseMatrix
from tests.sparse import attention_reference as ref
from tests.support import CHUNK, DTYPES, assert_near, exact

OPTIONS = [
    {"combine": combine, "activation": activation}
    for combine, activation in product(("add", "mul"), (None, "relu"))
]


def graph(lengths, device, columns=6):
    rows = torch.repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
    cols = torch.randint(columns - 1, rows.shape)
    matrix = SparseMatrix.coo(rows.to(device), cols.to(device), None, (len(lengths), columns))
    return matrix, partial(ref.aggregate, rows, cols, len(lengths))


def results(function, operands, grad, create_graph=False, **options):
    leaves = [x.detach().requires_grad_() for x in operands]
    out = function(*leaves, **options)
    return [out, *torch.autograd.grad(out, leaves, grad.to(out), create_graph=create_graph)]


def check(matrix, reference, shape, dtype, create_graph=False, **options):
    device = matrix.pattern.offsets.device
    operands = [exact(n, *shape, dtype=dtype, device=device) for n in (matrix.shape[1], matrix.nnz)]
    grad = exact(matrix.shape[0], *shape)
    ours = results(partial(ops.aggregate, matrix), operands, grad, create_graph, **options)
    expected = results(reference, [x.cpu().double() for x in operands], grad, **options)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option(reduce, dtype, device):
    """Multiples of 1/8 give many ties and many messages of exactly 0."""
    for options, shape in zip(OPTIONS, [(3,), (2, 52), (8,), (77,)]):
        for create_graph in (False, True):
            check(
                *graph((3, 0, 9, 1), device), shape, dtype, create_graph, reduce=reduce, **options
            )


@pytest.mark.parametrize("reduce", ["sum", "min"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_rows_and_columns(reduce, dtype, device):
    matrix, reference = graph((2, 3 * CHUNK + 5, CHUNK), device, columns=3)
    for width in (3, 8):
        check(matrix, reference, (width,), dtype, reduce=reduce, activation="relu")


def test_a_mean_over_a_transpose(device):
    matrix, _ = graph((3, 0, 9, 1), device)
    cols, rows = (x.cpu() for x in matrix.coordinates())
    check(matrix.T, partial(ref.aggregate, rows, cols, 6), (4,), torch.float32, reduce="mean")


@pytest.mark.wiring
def test_bad_arguments_are_named():
    matrix, _ = graph((3, 1), "cpu")
    x, edge = torch.ones(6, 2), torch.ones(4, 2)
    for name in ("combine", "activation", "reduce"):
        with pytest.raises(ValueError, match=f"{name} is 'other', expected"):
            ops.aggregate(matrix, x, edge, **{name: "other"})
    with pytest.raises(ValueError, match=r"x has shape .* 6 columns"):
        ops.aggregate(matrix, edge, edge)
    with pytest.raises(ValueError, match="edge has shape"):
        ops.aggregate(matrix, x, x)
