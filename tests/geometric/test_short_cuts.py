"""What only eager calls on the CPU do gives the results of the general code."""

import pytest
import torch

from tests.geometric.cases import LAYERS, WIDTH, assert_same, edges_of, floats, gnn, twins

pytestmark = pytest.mark.wiring


@pytest.mark.parametrize("shape", [(9, 9), (6, 9), (9, 6), (3000, 3000)])
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("targets", [0, 1])
def test_one_entry_sorts_as_the_operators_do(shape, loops, ordered, targets):
    from paddle_ops.segments.plans import kept_transpose, transpose_of
    from paddle_ops.sparse.edge_lists import Graph

    sizes = shape[::-1] if targets else shape
    edges = torch.stack([torch.randint(size, (10 * shape[0],)) for size in sizes])
    direct, general = (
        Graph(edges, is_kept).pattern(shape, targets, loops=loops, ordered=ordered)
        for is_kept in (True, False)
    )
    torch.testing.assert_close(direct, general)
    assert torch.equal(kept_transpose(direct), transpose_of(general))


def test_higher_and_batched_derivatives_of_the_scores():
    x, edges, found = floats(9, WIDTH, device="cpu"), edges_of(9, 9, "cpu"), []
    for layer in twins(LAYERS["GATConv"](), "cpu"):
        out, inputs = layer(x, edges), [x, *layer.parameters()]
        grads = torch.stack([out.cos(), out.sin()]).detach()
        batched = torch.autograd.grad(out, inputs, grads, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(each.square().mean() for each in first), inputs)
        found.append((batched, second))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("width", [1, 8, 19, 40])
def test_heads_of_any_width(width):
    stock, ours = twins(gnn.GATConv(WIDTH, width, 3), "cpu")
    x, edges = floats(70, WIDTH, device="cpu"), edges_of(70, 70, "cpu")
    assert_same(stock, ours, x, edges)
    x = x.float()
    torch.testing.assert_close(ours.float()(x, edges), stock.float()(x, edges), rtol=0, atol=1e-4)
