"""Row-sparse gradients: merging, optimizer steps, and whole steps of an embedding bag."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks import stock_rows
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

    merges = {way: partial(merge, ids, values) for way, merge in stock_rows.MERGES.items()}

    def coalesce() -> Tensor:
        return torch.sparse_coo_tensor(ids[None], values, (height, WIDTH)).coalesce()

    yield Job(
        "merge",
        name,
        lambda: paddle_ops.SelectedRows(ids, values, height).merge(),
        {"coalesce": coalesce, **merges},
        traffic=read + touched,
        readers=dict.fromkeys(merges, lambda merged: merged[1]),
    )
    start = _table(setup, height)

    def by_hand(merge: Route) -> Route:
        update = stock_rows.lazy_adam(start.clone())
        return lambda: update(*merge())

    yield Job(
        "adam step",
        name,
        _stepper(paddle_ops.optim.Adam, start.clone(), ids, values),
        {"SparseAdam": _stepper(SPARSE_ADAM, start.clone(), ids, values)}
        | {f"by hand ({way})": by_hand(merge) for way, merge in merges.items()},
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

    def by_hand(merge: stock_rows.Merge) -> Route:
        table = start.clone()
        update = stock_rows.lazy_adagrad(table)

        def step() -> tuple[Tensor, Tensor]:
            out = F.embedding_bag(bags, table, mode=mode)
            shares = grad / BAG_SIZE if mode == "mean" else grad
            return out, update(*merge(bags.flatten(), shares))

        return step

    return Job(
        "EmbeddingBag step",
        mode,
        stepper(paddle_ops.nn.EmbeddingBag, paddle_ops.optim.Adagrad),
        {"torch.nn": stepper(torch.nn.EmbeddingBag, torch.optim.Adagrad)}
        | {f"by hand ({way})": by_hand(merge) for way, merge in stock_rows.MERGES.items()},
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
