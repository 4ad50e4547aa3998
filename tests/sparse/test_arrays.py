"""NumPy and SciPy data keep their meaning on the way in."""

import numpy as np
import pytest
import scipy.sparse
import torch

from paddle_ops import SelectedRows, SparseMatrix

pytestmark = pytest.mark.wiring


def one_entry(value, dtype):
    return SparseMatrix.from_scipy(scipy.sparse.csr_array(np.array([[value]], dtype)))


def test_integers_stay_exact_or_are_refused():
    assert one_entry(2**24, np.int64).dtype == torch.float32
    for value, dtype in [(2**24 + 1, np.int32), (2**53, np.int64), (2**63, np.uint64)]:
        assert one_entry(value, dtype).values.item() == value
    for value, dtype in [(2**53 + 1, np.int64), (2**63 - 1, np.int64), (2**64 - 1, np.uint64)]:
        with pytest.raises(ValueError, match="exactly"):
            one_entry(value, dtype)


def test_a_repeated_true_is_still_true():
    flags = np.array([True, True, False, True])
    for matrix in (
        scipy.sparse.coo_array((flags, ([0, 0, 1, 1], [1, 1, 0, 0]))),
        scipy.sparse.csc_array((flags, [1, 1, 0, 0], [0, 2, 4])),
    ):
        assert np.array_equal(SparseMatrix.from_scipy(matrix).to_dense(), matrix.toarray())


@pytest.mark.parametrize("index", ["i2", "u2", "u4", "u8", ">i4"])
@pytest.mark.parametrize("form", ["csr", "csc"])
def test_scipy_arrays_of_any_type(index, form):
    dense = np.array([[0, 1.5, 0], [2, 0, 3]])
    matrix = scipy.sparse.coo_array(dense).asformat(form)
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    matrix.data = matrix.data.astype(">f8")
    assert np.array_equal(SparseMatrix.from_scipy(matrix).to_dense(), dense)


def test_constructors_take_views_and_the_arrays_of_a_file(tmp_path):
    dense = np.fliplr(np.diag([1.0, 2.0, 3.0]))
    scipy.sparse.save_npz(tmp_path / "m.npz", scipy.sparse.csr_array(dense))
    with np.load(tmp_path / "m.npz") as file:
        parts = [file[name] for name in ("indptr", "indices", "data", "shape")]
    up = np.arange(3)
    for m in (
        SparseMatrix.csr(*parts),
        SparseMatrix.coo(up, up[::-1], *parts[2:]),
        SparseMatrix.from_edge_index(np.stack([up, up[::-1]])[::-1], parts[2], num_nodes=parts[3]),
    ):
        assert np.array_equal(m.to_dense(), dense)


def test_what_is_no_index_or_no_real_number_is_refused():
    up = np.arange(2)
    for rows, values, error, match in [
        (up / 2, None, TypeError, "rows has dtype float64"),
        (up > 0, None, TypeError, "rows has dtype bool"),
        (np.array([0, 2**64 - 1], np.uint64), None, IndexError, "does not fit"),
        (up, up * 1j, TypeError, "expected real numbers"),
    ]:
        with pytest.raises(error, match=match):
            SparseMatrix.coo(rows, up, values, (2, 2))


def test_an_array_is_no_operand_on_either_side():
    m, array = SparseMatrix.from_dense(torch.eye(2)), np.eye(2)
    for product in (lambda: m @ array, lambda: array @ m):
        with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
            product()
    for sparse in (m, SelectedRows(torch.arange(2), torch.eye(2), 2)):
        assert (np.float32(2) * sparse).to_dense().tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("shape", [(2**31, 1), (2**20, 2**20)])
def test_from_dense_refuses_before_it_allocates(shape, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "nonzero", None)
    with pytest.raises(ValueError, match=r"limit.* 2147483647"):
        SparseMatrix.from_dense(torch.ones(1, 1).expand(shape))


def test_sources_and_targets_as_a_pair():
    sources, targets = torch.tensor([0, 1]), np.array([2, 2], "uint16")
    m = SparseMatrix.from_edge_index((sources, targets), num_nodes=3)
    assert m.to_dense()[2].tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match=r"edge_index\[1\] has shape \[1\], expected \[2\]"):
        SparseMatrix.from_edge_index((sources, targets[:1]), num_nodes=3)


def test_a_compiled_function_builds_a_graph_of_any_number_of_nodes():
    def propagate(x, edge_index):
        return SparseMatrix.from_edge_index(edge_index, num_nodes=x.shape[0]) @ x

    compiled = torch.compile(propagate, fullgraph=True, dynamic=True, backend="eager")
    for nodes in (5, 8):
        x, edge_index = torch.randn(nodes, 3), torch.randint(nodes, (2, 4 * nodes))
        assert torch.equal(compiled(x, edge_index), propagate(x, edge_index))
