"""Sparse x sparse, by the CPU's kernel and in the pieces that CUDA uses."""

import itertools

import pytest
import torch

from paddle_ops import SparseMatrix, matmul
from paddle_ops.sparse import product_routes
from tests.sequence.compare import assert_matches
from tests.sparse.graphs import FORMATS, graph_of, small_graph
from tests.sparse.test_algebra import dense_of, entries
from tests.support import exact


@pytest.fixture(params=["default", "small pieces"])
def route(request, monkeypatch):
    if request.param == "small pieces":
        monkeypatch.setattr(product_routes, "uses_pieces", lambda values: True)
        monkeypatch.setattr(product_routes, "PIECE_TERMS", 7)


@pytest.mark.parametrize("forms", list(itertools.product(FORMATS, repeat=2)), ids="-".join)
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_values_and_gradients(forms, heads, route, device):
    left, right = small_graph(forms[0], device), small_graph(forms[1], device, (7, 9))
    assert_matches(
        lambda a, b: (left.pattern.with_values(a) @ right.pattern.with_values(b)).to_dense(),
        lambda a, b: torch.einsum("ik...,kj->ij...", dense_of(left, a), dense_of(right, b)),
        exact(10, *heads, device=device),
        exact(10, device=device),
    )


def test_the_result_is_sorted_and_keeps_sums_that_cancel(route, device):
    m = small_graph("coo", device).pattern
    paths = matmul(m, m, trans_a=True)
    assert torch.equal(paths.to_dense(), m.to_dense().T @ m.to_dense())
    assert entries(paths) == [tuple(cell) for cell in paths.to_dense().nonzero().tolist()]
    zeros = m.with_values(torch.zeros(10, device=device))
    assert entries(zeros.T @ m) == entries(paths)


@pytest.mark.parametrize("width", [63, 64, 4097, 200_000, 2**31 - 1])
def test_any_number_of_columns(width, device):
    """These cross each level of the CPU's bitmaps. The last is renumbered to save memory."""
    left = graph_of(*torch.randint(6, (2, 20)), (6, 6), "coo", device)
    cols = torch.cat([torch.randint(width, (97,)), torch.tensor([0, width - 1, width - 1])])
    right = graph_of(torch.randint(6, (100,)), cols, (6, width), "coo", device)
    e, f = (left.cols[:, None] == right.rows).nonzero().T
    cells, counts = (left.rows[e] * width + right.cols[f]).unique(return_counts=True)
    product = left.pattern @ right.pattern
    assert entries(product) == [divmod(cell, width) for cell in cells.tolist()]
    assert product.values.tolist() == counts.tolist()
    shared = right.pattern @ right.pattern.T
    assert shared.values.sum() == (right.cols[:, None] == right.cols).sum()


def test_long_rows_on_several_threads(device):
    a, b = exact(300, 200, device=device).relu(), exact(200, 500, device=device).relu()
    assert_matches(
        lambda a, b: (SparseMatrix.from_dense(a) @ SparseMatrix.from_dense(b)).to_dense(),
        lambda a, b: a.relu() @ b.relu(),
        a * (a > 1.5),
        b * (b > 1.5),
    )


def test_too_large_a_result_is_refused_before_it_is_allocated():
    row = SparseMatrix.csr([0, 50_000], torch.arange(50_000), None, (1, 50_000))
    with pytest.raises(ValueError, match="more entries than the limit, 2147483647"):
        row.T @ row


@pytest.mark.parametrize("route", ["small pieces"], indirect=True)
def test_pieces_count_entries_and_not_terms_against_the_limit(route, monkeypatch, device):
    m = small_graph("csr", device).pattern
    count = (m.T @ m).nnz
    monkeypatch.setattr(product_routes, "MAX_SIZE", count)
    assert (m.T @ m).nnz == count
    monkeypatch.setattr(product_routes, "MAX_SIZE", count - 1)
    with pytest.raises(ValueError, match="more entries than the limit"):
        m.T @ m
