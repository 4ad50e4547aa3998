"""Sparse gradients in float16, whose sums can overflow, and which torch's CPU cannot merge."""

import copy
import pickle

import pytest
import torch

from paddle_ops import nn, optim

pytestmark = pytest.mark.wiring
LAYERS = {
    "bag": lambda *sizes, **options: nn.EmbeddingBag(*sizes, mode="sum", sparse=True, **options),
    "collection": lambda height, width, **options: nn.EmbeddingBagCollection(
        [height], width, **options
    ),
}


@pytest.mark.parametrize("route", ["step", "clipped", "in backward"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_frequent_id_stays_finite(kind, route, device):
    layer = LAYERS[kind](3, 4, dtype=torch.float16, device=device)
    (table,) = layer.parameters()
    optimizer, before = optim.Adam([table], lr=0.5), table.detach().clone()
    if route == "in backward":
        optim.update_in_backward(layer, optimizer)
    out = layer(torch.tensor([1] * 70_000 + [2], device=device)[:, None])
    out.backward(torch.ones_like(out))
    if route == "clipped":
        optim.clip_grad_norm_(table, 1e6)
    optimizer.step()
    mean = optimizer.state[table]["exp_avg"][:, 0]
    torch.testing.assert_close(mean.cpu(), torch.tensor([0, 7000, 0.1]), rtol=1e-3, atol=0)
    torch.testing.assert_close(table[1:], before[1:] - 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("kind", LAYERS)
def test_several_lookups_and_passes_add_up(kind, width, dtype, device):
    layer = LAYERS[kind](3, width, dtype=dtype, device=device)
    (table,) = layer.parameters()
    for _ in range(2):
        batches = [torch.tensor(ids, device=device)[:, None] for ids in ([2], [0, 2, 2], [2])]
        sum(layer(ids).sum() for ids in batches).backward()
    assert type(table.grad) is torch.Tensor and table.grad.dtype == dtype
    assert table.grad.float().to_dense().tolist() == [[2] * width, [0] * width, [8] * width]


def test_a_float16_gradient_beside_a_dense_one_and_from_autograd_grad(device):
    bag = LAYERS["bag"](3, 1, dtype=torch.float16, device=device)
    ids = torch.tensor([[2] * 40_000], device=device)
    (grad,) = torch.autograd.grad(bag(ids) + bag(ids), bag.weight)
    for same in (grad, copy.deepcopy(grad), pickle.loads(pickle.dumps(grad))):
        assert same.float().to_dense().tolist() == [[0], [0], [80_000]]
    (bag(ids[:, :3]) + bag.weight.sum() + bag(ids[:, :2])).backward()
    assert bag.weight.grad.tolist() == [[1], [1], [6]]
