import copy

import pytest
import torch

from paddle_ops import nn
from tests.sparse.graphs import FORMATS, hub_graph, small_graph
from tests.support import exact

pytestmark = pytest.mark.wiring

HEADS = [None, (), (2,)]


def matrix_of(form, heads):
    pattern = small_graph(form, "cpu").pattern
    return pattern.with_values(None if heads is None else exact(pattern.nnz, *heads))


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_it_moves_and_trains_with_its_model(form, heads, device):
    matrix = matrix_of(form, heads)
    model = torch.nn.ModuleList([nn.SparseParameter(matrix)]).to(device, torch.float64)
    held = model[0]()
    assert held.device.type == device
    assert torch.equal(held.to_dense().cpu().double(), matrix.to_dense().double())
    assert list(map(id, model.parameters())) == ([] if heads is None else [id(held.values)])
    if heads is not None:
        assert held.dtype == torch.float64 and torch.equal(held.values.cpu(), matrix.values)
        held.to_dense().sum().backward()
        assert model[0].values.grad.eq(1).all()


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_of_another_size_loads(heads, assign, device):
    held = nn.SparseParameter(matrix_of("coo", heads)).to(device)
    dense = exact(5, 7).relu().to_sparse()
    source = nn.SparseParameter(dense)()
    source = source.with_values(None if heads is None else exact(source.nnz, *heads)).to(device)
    held.load_state_dict(copy.deepcopy(nn.SparseParameter(source).state_dict()), assign=assign)
    assert torch.equal(held().to_dense(), source.to_dense())


def test_a_checkpoint_of_another_shape_or_other_heads_is_refused():
    held = nn.SparseParameter(matrix_of("csr", (2,)))
    with pytest.raises(ValueError, match=r"values has shape \[10, 3\], expected \[10, 2\]"):
        held.load_state_dict(nn.SparseParameter(matrix_of("csr", (3,))).state_dict())
    larger = hub_graph("csr", "cpu").pattern
    with pytest.raises(ValueError, match=r"expected \[5, 7\]"):
        held.load_state_dict(nn.SparseParameter(larger.with_values(exact(larger.nnz))).state_dict())


def test_frozen_values_are_stored_but_not_trained():
    held = nn.SparseParameter(matrix_of("csr", ()), requires_grad=False)
    assert "values" in held.state_dict() and not held().requires_grad


def test_a_dense_tensor_is_refused():
    with pytest.raises(TypeError, match="matrix must be a SparseMatrix"):
        nn.SparseParameter(torch.eye(2))
