from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch

from paddle_ops import SparseMatrix, matmul
from tests import reference
from tests.sequence.compare import assert_matches, every_other
from tests.sparse.graphs import FORMATS, hub_graph, small_graph
from tests.support import DTYPES, assert_rounded_once, exact, thinned


def dense_of(graph, values):
    height, width = graph.pattern.shape
    cells = reference.rows_to_dense(graph.rows * width + graph.cols, values, height * width)
    return cells.unflatten(0, (height, width))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_entries_keep_their_order_and_repeats_add_up(form, heads, device):
    graph = hub_graph(form, device)
    m = graph.pattern
    assert (m.shape, m.T.shape, m.nnz, m.values) == ((9, 11), (11, 9), graph.nnz, None)
    assert [x.tolist() for x in m.coordinates()] == [graph.rows.tolist(), graph.cols.tolist()]
    values = exact(graph.nnz, *heads, device=device)
    assert_matches(lambda v: m.with_values(v).to_dense(), partial(dense_of, graph), values)
    assert_rounded_once(m.T.to_dense(), dense_of(graph, torch.ones(graph.nnz)).T)


@pytest.mark.parametrize("form", FORMATS)
def test_to_torch_is_sorted_summed_and_detached(form, device):
    graph, values = small_graph(form, device), exact(10, device=device).requires_grad_()
    tensor = graph.pattern.with_values(values).to_torch()
    assert tensor.layout == (torch.sparse_csc if form == "csc" else torch.sparse_csr)
    assert tensor._nnz() == 9 and not tensor.requires_grad
    assert_rounded_once(tensor.to_dense(), dense_of(graph, values))
    rows, cols = SparseMatrix.from_torch(tensor).coordinates()
    assert ((cols * 5 + rows if form == "csc" else rows * 7 + cols).diff() > 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_transposed_operands_of_any_size(dtype, device):
    sizes = [(1, 9), (3, 5), (4, 7), (9, 8), (16, 17), (33, 70), (130, 65), (64, 200)]
    for rows, columns in thinned(sizes, 2):
        eye = SparseMatrix.from_dense(torch.eye(columns, dtype=dtype, device=device))
        x = torch.randn(rows, columns, dtype=dtype, device=device)
        assert torch.equal(matmul(eye, x, trans_b=True), x.T)


def test_indices_of_any_form_are_copied(device):
    for convert in (torch.clone, torch.Tensor.int, every_other):
        first, second = (convert(torch.tensor(x, device=device)) for x in ([0, 1, 3], [1, 0, 2]))
        csr, coo = (
            SparseMatrix.csr(first, second, None, (2, 3)),
            SparseMatrix.coo(first, second, None, (4, 3)),
        )
        first.zero_(), second.zero_()
        assert csr.to_dense().nonzero().tolist() == [[0, 1], [1, 0], [1, 2]]
        assert coo.to_dense().nonzero().tolist() == [[0, 1], [1, 0], [3, 2]]


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_an_index_out_of_range_is_named(bad, device):
    indptr, good, wrong = (torch.tensor(x, device=device) for x in ([0, 1, 2, 2], [0, 1], [0, bad]))
    for build, arguments, name in [
        (SparseMatrix.csr, (indptr, wrong), "indices"),
        (SparseMatrix.csc, (indptr, wrong), "indices"),
        (SparseMatrix.coo, (wrong, good), "rows"),
        (SparseMatrix.coo, (good, wrong), "cols"),
    ]:
        with pytest.raises(
            IndexError, match=rf"{name}\[1\] is {bad}, expected a value in \[0, 3\)"
        ):
            build(*arguments, None, (3, 3))


@pytest.mark.parametrize(
    ("indptr", "position"),
    [([0, 2, 1, 3], 2), ([1, 2, 2, 3], 0), ([0, 1, 2, 2], 3), ([0, 4, 4, 4], 1)],
)
def test_a_bad_indptr_is_named(indptr, position, device):
    indices = torch.zeros(3, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match=rf"indptr\[{position}\] is {indptr[position]}, expected"):
        SparseMatrix.csr(torch.tensor(indptr, device=device), indices, None, (3, 3))


@pytest.mark.wiring
class TestConversions:
    def test_from_dense_is_differentiable(self, device):
        dense = exact(4, 5, device=device).relu()
        assert SparseMatrix.from_dense(dense).nnz == dense.count_nonzero()
        assert_matches(lambda x: SparseMatrix.from_dense(x).to_dense(), torch.relu, dense)

    def test_an_uncoalesced_torch_tensor_keeps_its_order(self):
        values = torch.tensor([1.0, 2.0, 4.0])
        coo = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, (2, 2), check_invariants=True)
        m = SparseMatrix.from_torch(coo)
        assert m.values.tolist() == [1, 2, 4] and m.to_dense().tolist() == [[0, 2], [5, 0]]

    @pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
    def test_scipy_round_trip(self, form):
        dense = exact(4, 6).relu().double().numpy()
        for kind in (scipy.sparse.coo_array, scipy.sparse.coo_matrix):
            m = SparseMatrix.from_scipy(kind(dense).asformat(form))
            assert m.dtype == torch.float64
            assert np.array_equal(m.to_dense(), dense)
            assert np.array_equal(m.to_scipy().toarray(), dense)

    def test_reversed_scipy_arrays(self):
        up, down = np.arange(3), np.arange(3)[::-1]
        for matrix in (
            scipy.sparse.coo_array((down, (up, down))),
            scipy.sparse.csr_array((down, down, np.arange(4))),
        ):
            assert np.array_equal(SparseMatrix.from_scipy(matrix).to_dense(), matrix.toarray())

    def test_unsorted_integer_scipy_entries(self):
        m = SparseMatrix.from_scipy(scipy.sparse.csr_array(([1, 2, 4], [1, 0, 1], [0, 3]), (1, 2)))
        assert m.dtype == torch.float32 and m.values.tolist() == [1, 2, 4]
        assert m.to(torch.bfloat16).to_scipy().data.tolist() == [2, 5]

    def test_derived_matrices_share_the_pattern(self):
        values = exact(10)
        m = small_graph("coo", "cpu").pattern.with_values(values)
        assert m.values is values and m.T.values is values
        for derived in (m.T, m.with_values(None), m.to(torch.float64)):
            assert derived.pattern.indices is m.pattern.indices

    def test_to(self, device):
        m = small_graph("coo", "cpu").pattern.with_values(exact(10))
        moved = m.to(device, torch.float16)
        assert (moved.device.type, moved.dtype) == (device, torch.float16)
        assert_rounded_once(moved.to_dense(), m.to_dense())
        assert m.with_values(None).to("meta").device.type == "meta"

    def test_a_transpose_first_built_under_inference_mode_still_trains(self):
        graph, x = small_graph("csr", "cpu"), exact(5, 3)
        with torch.inference_mode():
            graph.pattern.T @ x
        assert_matches(
            lambda values, x: graph.pattern.with_values(values).T @ x,
            lambda values, x: dense_of(graph, values).T @ x,
            exact(10),
            x,
        )

    def test_short_lived_patterns_do_not_inherit_a_transpose(self):
        for _ in range(30):
            cols = torch.randperm(6)
            m = SparseMatrix.csr(torch.arange(7), cols, None, (6, 6))
            assert torch.equal(m.T @ torch.arange(6.0), cols.argsort().float())
            del m


@pytest.mark.wiring
def test_bad_arguments():
    csr, m = SparseMatrix.csr, small_graph("csr", "cpu").pattern
    for f, arguments, error, match in [
        (csr, ([0, 1], [0], None, (2, 2)), ValueError, r"indptr has shape \[2\], expected \[3\]"),
        (csr, ([0, 1], [0.5], None, (1, 2)), TypeError, "indices has dtype torch.float32"),
        (csr, ([0, 1], [0], None, (1, -2)), ValueError, r"shape\[1\] is -2"),
        (csr, ([0, 1], [0], None, (1, 2**31)), ValueError, "limit of each size is 2147483647"),
        (csr, ([0, 1], [0], None, (1, 2, 3)), ValueError, r"expected \(rows, columns\)"),
        (SparseMatrix.coo, ([0, 1], [0], None, (2, 2)), ValueError, r"cols has shape \[1\]"),
        (m.with_values, (exact(9),), ValueError, r"values has shape \[9\], expected \[10\]"),
        (m.with_values, (exact(10).long(),), TypeError, "values has dtype torch.int64"),
        (m.with_values, (exact(10).to("meta"),), ValueError, "values is on meta"),
        (m.with_values(exact(10, 2)).to_scipy, (), ValueError, "2 heads"),
        (SparseMatrix.from_dense, (exact(3),), ValueError, "expected 2 dimensions"),
        (SparseMatrix.from_torch, (exact(2, 2),), TypeError, "got torch.strided"),
        (SparseMatrix.from_torch, (exact(2, 2, 2).to_sparse(),), ValueError, "two sparse dim"),
        (SparseMatrix.from_scipy, (np.eye(2),), TypeError, "got ndarray"),
    ]:
        with pytest.raises(error, match=match):
            f(*arguments)
