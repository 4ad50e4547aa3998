"""Whole matrices against SciPy in float64.

PADDLE_OPS_DATA names a folder of `scipy.sparse.save_npz` files. Without it, they are generated.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

from paddle_ops import SparseMatrix, sampled_matmul
from tests.sequence.compare import with_gradients
from tests.support import EMULATED

WIDTH = 19


def _generated(skew):
    rng, shape = np.random.default_rng(skew), (300, 200) if EMULATED else (3000, 2000)
    rows, cols = ((rng.random(10 * shape[0]) ** skew * size).astype(int) for size in shape)
    return scipy.sparse.csr_array((rng.normal(size=len(rows)), (rows, cols)), shape)


def _sources():
    if not (folder := os.environ.get("PADDLE_OPS_DATA")):
        return [pytest.param(1, id="uniform"), pytest.param(6, id="skewed")]
    found = []
    for path in sorted(Path(folder).glob("*.npz")):
        with np.load(path) as file:
            if "indptr" in file:
                found.append(pytest.param(path, id=path.stem))
    assert found, f"PADDLE_OPS_DATA is {folder}, which holds no sparse matrix"
    return found


def assert_product(actual, f, *operands):
    """The error may be a tiny share of the terms' magnitudes, which differ widely between rows."""
    error = np.abs(actual.detach().cpu().numpy() - f(*operands))
    assert (error <= 1e-13 * f(*map(abs, operands))).all()


@pytest.mark.parametrize("source", _sources())
@pytest.mark.parametrize("form", ["csr", "csc"])
def test_products_and_gradients(source, form, device):
    matrix = scipy.sparse.load_npz(source) if isinstance(source, Path) else _generated(source)
    matrix = scipy.sparse.csr_array(matrix, dtype=np.float64).asformat(form)
    m, entries = SparseMatrix.from_scipy(matrix).to(device), matrix.tocoo()
    assert (m.to_scipy() != matrix).nnz == 0
    grad, x = (torch.randn(size, WIDTH, dtype=torch.float64) for size in m.shape)
    out, by_values, by_x = with_gradients(
        lambda values, x: m.with_values(values) @ x, [m.values, x.to(device)], grad.to(device)
    )
    sampled = sampled_matmul(grad.to(device), x.to(device), m, trans_b=True).values

    def dots(a, b):
        return np.einsum("ij,ij->i", a[entries.row], b[entries.col])

    assert_product(out, lambda a, b: a @ b, matrix, x.numpy())
    for transposed in (by_x, (grad.T.to(device) @ m).T):
        assert_product(transposed, lambda a, b: a.T @ b, matrix, grad.numpy())
    assert_product(torch.stack([by_values, sampled]), dots, grad.numpy(), x.numpy())
