"""What is derived from a pattern is kept only for one that this package owns."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from paddle_ops import SparseMatrix, embedding_bag, sparse_softmax
from tests.counting import CUDA_KERNELS, entries_of, launches_of, needs_cuda_kernels
from tests.sparse.graphs import FORMATS, hub_graph, small_graph
from tests.support import assert_near, exact


@pytest.mark.wiring
def test_per_sample_gradients_of_a_bag_under_inductor(device):
    """Inductor refills the same index tensors for one sample after another."""

    def loss(bag, weight, ids):
        return bag(ids, weight, padding_idx=0).sin().sum()

    weight = torch.randn(50, 8, device=device)
    ids = torch.randint(50, (6, 4, 5), device=device)
    per_sample = vmap(grad(lambda w, i: loss(embedding_bag, w, i)), (None, 0))
    expected = [grad(lambda w, i=i: loss(F.embedding_bag, w, i))(weight) for i in ids]
    assert_near(torch.compile(per_sample, fullgraph=True)(weight, ids), torch.stack(expected))


@pytest.mark.wiring
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_matrix_that_comes_at_every_step_is_transposed_once(is_compiled, device):
    def loss(matrix, x):
        return (matrix @ x).sin().sum()

    step = torch.compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss
    matrix, x = small_graph("csr", device).pattern, exact(7, 4, device=device).requires_grad_()
    counts = entries_of(lambda: [step(matrix, x).backward() for _ in range(3)])
    assert counts["transpose_pattern"] == 1 and counts["spmm_gradients"] == 3
    assert_near(x.grad, 3 * torch.autograd.grad(loss(matrix.to_dense(), x), x)[0])


def test_tensors_that_others_write_are_read_afresh(device):
    stored = small_graph("csr", device).pattern.pattern
    indices = stored.indices.clone()
    matrix, x = SparseMatrix(stored._replace(indices=indices), None), exact(5, 4, device=device)
    for shift in (0, 1):
        indices.data.copy_((stored.indices + shift) % 7)
        assert_near(matrix.T @ x, matrix.to_dense().T @ x)


@needs_cuda_kernels
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("make", "is_short"), [(small_graph, True), (hub_graph, False)])
def test_short_rows_take_one_launch(make, is_short, form):
    graph = make(form, CUDA_KERNELS)
    matrix = graph.pattern.with_values(exact(graph.nnz, device=CUDA_KERNELS))
    x = exact(matrix.shape[1], 8, device=CUDA_KERNELS)
    for call in (lambda: matrix @ x, lambda: sparse_softmax(matrix)):
        call()  # Builds any transpose, whose longest row the host learns without waiting.
        torch.get_device_module(CUDA_KERNELS).synchronize()
        assert (launches_of(call) == 1) == is_short


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_short_rows_take_no_scratch():
    matrix, x = small_graph("csr", "cuda").pattern, exact(7, 8, device="cuda")
    matrix = matrix.with_values(exact(matrix.nnz, device="cuda"))
    for call in (lambda: matrix @ x, lambda: sparse_softmax(matrix)):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        call()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
