"""Row-sparse gradients: merging, optimizer steps, and whole steps of an embedding bag."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Route, Setup

WIDTH = 64
BAGS, BAG_SIZE = 4096, 32
# SparseAdam adds epsilon before correcting the bias. This one makes its first step equal Adam's.
SPARSE_ADAM = partial(torch.optim.SparseAdam, eps=1e-8 * math.sqrt(1 - 0.999))
MakeOptimizer = Callable[..., torch.optim.Optimizer]


def _table(setup: Setup, height: int) -> Tensor:
    """Entries no larger than a step, so that a wrong step shows in a check."""
    return setup.randn(height, WIDTH).mul_(1e-3)


def _stepper(make: MakeOptimizer, start: Tensor, ids: Tensor, values: Tensor) -> Route:
    table = torch.nn.Parameter(start)
    optimizer = make([table])

    def step() -> Tensor:
        table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape)
        optimizer.step()
        return table

    return step


def _gradient_jobs(setup: Setup, name: str, ids: Tensor, height: int) -> Iterator[Job]:
    values = setup.randn(len(ids), WIDTH)
    read, touched = ids.nbytes + values.nbytes, len(ids.unique()) * values[0].nbytes

    def by_hand() -> Tensor:
        distinct, inverse = ids.unique(return_inverse=True)
        return values.new_zeros(len(distinct), WIDTH).index_add_(0, inverse, values)

    def coalesce() -> Tensor:
        return torch.sparse_coo_tensor(ids[None], values, (height, WIDTH)).coalesce()

    yield Job(
        "merge",
        name,
        lambda: paddle_ops.SelectedRows(ids, values, height).merge(),
        {"coalesce": coalesce, "unique+index_add": by_hand},
        traffic=read + touched,
    )
    start = _table(setup, height)
    yield Job(
        "adam step",
        name,
        _stepper(paddle_ops.optim.Adam, start.clone(), ids, values),
        {"SparseAdam": _stepper(SPARSE_ADAM, start, ids, values)},
        traffic=read + 6 * touched,
    )


def _bag_job(setup: Setup, ids: Tensor, height: int, mode: str) -> Job:
    bags, grad = ids[: BAGS * BAG_SIZE].view(BAGS, BAG_SIZE), setup.randn(BAGS, WIDTH)
    start = _table(setup, height)

    def stepper(layer: type[torch.nn.EmbeddingBag], make: MakeOptimizer) -> Route:
        bag = layer.from_pretrained(start.clone(), freeze=False, mode=mode, sparse=True)
        optimizer = make(bag.parameters())

        def step() -> tuple[Tensor, Tensor]:
            optimizer.zero_grad()
            out = bag(bags)
            out.backward(grad)
            optimizer.step()
            return out, bag.weight

        return step

    return Job(
        "EmbeddingBag step",
        mode,
        stepper(paddle_ops.nn.EmbeddingBag, paddle_ops.optim.Adagrad),
        {"stock": stepper(torch.nn.EmbeddingBag, torch.optim.Adagrad)},
        measures_memory=True,
    )


def _tenfold_job(setup: Setup, ids: Tensor, height: int, layer: type[torch.nn.EmbeddingBag]) -> Job:
    """As many distinct rows in both tables, spread over the whole of each."""
    values = setup.randn(len(ids), WIDTH)

    def stepper(scale: int) -> Route:
        table = layer(scale * height, WIDTH, device=setup.device).weight.detach()
        return _stepper(paddle_ops.optim.Adam, table, scale * ids, values)

    small, large = stepper(1), stepper(10)
    owner = layer.__module__.partition(".")[0]
    return Job(
        "tenfold table",
        f"lazy Adam step, {10 * height:,} rows of {owner}",
        large,
        baselines={"a tenth": small},
        readers={"a tenth": None},
    )


def jobs(setup: Setup) -> Iterator[Job]:
    count, height = setup.size(1 << 17, 1 << 20), setup.size(1 << 19, 1 << 22)
    rng = np.random.default_rng(0)
    zipf = torch.tensor(rng.zipf(1.1, count) * 2654435761 % height, device=setup.device)
    uniform = torch.tensor(rng.integers(0, height, count), device=setup.device)
    yield from _gradient_jobs(setup, "zipf", zipf, height)
    yield from _gradient_jobs(setup, "uniform", uniform, height)
    for mode in ("sum", "mean"):
        yield _bag_job(setup, zipf, height, mode)
    for layer in (paddle_ops.nn.EmbeddingBag, torch.nn.EmbeddingBag):
        yield _tenfold_job(setup, zipf // 2, height // 2, layer)
