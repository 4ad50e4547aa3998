"""Mistakes with sharded tables raise on every rank, and change nothing."""

import os
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paddle_ops import nn, optim
from paddle_ops.distributed import TableSync, shard_tables
from paddle_ops.distributed.sharded_collection import check_and_wait
from tests.distributed.recommenders import Job, Model, assert_same, batch_of, new_tables
from tests.distributed.world import World, join, new_process
from tests.optim.cases import assert_identical

pytestmark = pytest.mark.wiring

BAD_BATCHES = {
    r"input\[0, 2\], an id of feature 2, is 2": [[[0, 0, 2, 0, 0]]],
    r"input\[1\], an id of feature 4, is -1": [[0, -1], [0, 1, 1, 1, 1, 2]],
    "offsets": [[0, 0], [0, 2, 1, 1, 1, 2]],
    "a column for each": [[[0, 0]]],
}


def give_bad_batches(rank, device="cpu"):
    job = Job("ddp", "rowwise", fused=True, device=device).train([0])
    for message, bad in BAD_BATCHES.items():
        is_culprit = rank == job.size - 1
        batch = [torch.tensor(x, device=device) for x in bad] if is_culprit else batch_of(0)
        with pytest.raises((IndexError, ValueError) if is_culprit else RuntimeError, match=message):
            job.model(*batch).backward()
    return job.train([1]).results()


def test_a_bad_id_raises_on_all_ranks_and_updates_nothing(world):
    expected = Job("alone", "rowwise", fused=True).train(range(2)).results()
    assert_same(world.run(give_bad_batches), [expected] * world.size)


def test_a_bad_id_under_nccl_raises_without_a_device_assertion(nccl):
    expected = Job("alone", "rowwise", fused=True, device="cuda").train(range(2)).results()
    assert_same(give_bad_batches(0, "cuda"), expected)


def test_the_check_for_gpus_finds_what_the_kernel_would():
    tables = new_tables()
    for message, bad in list(BAD_BATCHES.items())[:3]:
        with pytest.raises((IndexError, ValueError), match=message):
            check_and_wait(tables, *[*map(torch.tensor, bad), None][:2])
    for step in range(4):
        check_and_wait(tables, *batch_of(step, 0, 2))


def train_until_one_dies(rank, when):
    tables = shard_tables(new_tables())
    tables(*batch_of(0)).sum().backward()
    if rank == 1 and when == "forward":
        os._exit(1)
    out = tables(*batch_of(1))
    if rank == 1:
        os._exit(1)
    out.sum().backward()


@pytest.mark.parametrize(("size", "when"), [(2, "backward"), (3, "forward"), (3, "backward")])
def test_a_dead_rank_raises_on_the_others(size, when, tmp_path):
    with ExitStack() as stack:
        world = World([stack.enter_context(new_process()) for _ in range(size)])
        world.run(join, tmp_path / "store", size)
        start = time.monotonic()
        errors = world.errors(train_until_one_dies, when)
        assert time.monotonic() - start < 40, "they waited for the time-out"
    assert errors.pop(1).startswith("BrokenProcessPool")
    assert all(error.startswith("RuntimeError") for error in errors), errors


def shard_wrongly(rank, mistake):
    is_odd, size = rank == 1, dist.get_world_size()
    heights = [5, 4] if is_odd and mistake == "heights" else [4, 5]
    device = "meta" if rank == 0 and mistake == "meta" else "cpu"
    tables = nn.EmbeddingBagCollection(heights, [2, 3], device=device)
    if mistake == "twice":
        shard_tables(tables)
    if mistake == "fused":
        optim.update_in_backward(tables, optimizer := optim.SGD(tables.parameters()))
        assert optimizer
    if mistake == "wrapped":
        tables.weight_2.requires_grad_(False)
        tables.wrapper = [DistributedDataParallel(tables)]
    before = [table.shape for table in tables.parameters()]
    try:
        shard_tables(tables, init_device_mesh("cpu", (1, size)) if mistake == "mesh" else None)
    finally:
        assert [table.shape for table in tables.parameters()] == before


def shard_over_too_few(rank, wrapper):
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("copy", "shard"))
    model = Model(shard_tables(new_tables(), mesh["shard"]))
    if wrapper == "ddp":
        DistributedDataParallel(model)
    if wrapper == "late":
        model(*batch_of(0))
    fully_shard(model, mesh=mesh, ignored_params=set(model.tables.parameters()))
    model(*batch_of(0)).backward()
    optim.SGD((model.tables if wrapper == "own optimizer" else model).parameters()).step()


def use_wrongly(rank, mistake):
    model = Model(new_tables())
    early = optim.Adagrad(model.parameters())
    tables, batch = shard_tables(model.tables), batch_of(0)
    if mistake == "no backward":
        out = tables(*batch)
        tables(*batch) if rank == 1 else out.sum().backward()
    elif mistake == "no_grad":
        with torch.set_grad_enabled(rank != 1):
            tables(*batch)
    elif mistake == "order":
        pair = tables, shard_tables(new_tables())
        pair[rank % 2](*batch)
    elif mistake in ("early", "stock"):
        model(*batch).backward()
        (early if mistake == "early" else torch.optim.SGD(model.parameters())).step()
    elif mistake == "twice":
        optim.update_in_backward(model, optimizer := optim.SGD(model.parameters()))
        (model(*batch) + model(*batch)).backward()
        optimizer.step()
    elif mistake == "fully_shard":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif mistake == "join":
        with (parallel := DistributedDataParallel(model)).join():
            parallel(*batch)
    elif mistake == "sync":
        TableSync(model, tables.parameters())
    elif mistake == "assign":
        tables.weight_4 = torch.nn.Parameter(torch.ones(152, 4))
    else:
        tables.table(0)


@pytest.mark.parametrize(
    ("function", "mistake", "words"),
    [
        (shard_wrongly, "heights", "rank 1 has tables [5, 4]"),
        (shard_wrongly, "meta", "it has none and rank 1 has"),
        (shard_wrongly, "twice", "sharded already"),
        (shard_wrongly, "fused", "before making the optimizer"),
        (shard_wrongly, "wrapped", "still in use"),
        (shard_wrongly, "mesh", "has 2 dimensions"),
        (shard_over_too_few, "ddp", "shard it over all of them"),
        (shard_over_too_few, "fully_shard", "shard it over all of them"),
        (shard_over_too_few, "own optimizer", "shard it over all of them"),
        (shard_over_too_few, "late", "shard it over all of them"),
        (use_wrongly, "no backward", "rank 0 has the backward pass of lookup 0"),
        (use_wrongly, "no_grad", "without gradients"),
        (use_wrongly, "order", "the ranks differ"),
        (use_wrongly, "early", "the optimizer's sum"),
        (use_wrongly, "stock", "needs an optimizer of paddle_ops.optim"),
        (use_wrongly, "twice", "second update"),
        (use_wrongly, "fully_shard", "ignored_params"),
        (use_wrongly, "join", "empty batches"),
        (use_wrongly, "sync", "no copies to sync"),
        (use_wrongly, "assign", "load_state_dict takes whole tables"),
        (use_wrongly, "table", "to_bags()"),
    ],
)
def test_mistakes_raise_on_every_rank(world, function, mistake, words):
    for error in world.errors(function, mistake):
        assert words in error, error


def shard_late(rank, is_late):
    torch.manual_seed(0)
    tables = new_tables()
    if not is_late:
        shard_tables(tables)
    optimizer = optim.Adam(tables.parameters())
    if is_late:
        TableSync(tables)
        shard_tables(tables)
    tables(*batch_of(rank)).sum().backward()
    optimizer.step()
    return [table.detach() for table in tables.parameters()]


def test_an_earlier_optimizer_without_state_trains_the_parts(world):
    assert_identical(world.run(shard_late, True), world.run(shard_late, False))


def initialise_parts(rank, name, has_one_seed):
    tables = shard_tables(nn.EmbeddingBagCollection([40, 61], 3, device="meta"))
    torch.manual_seed(0 if has_one_seed else rank)
    getattr(torch.nn.init, name)(tables.weight_3)
    tables(torch.tensor([[0, 1]]))


def test_parts_that_were_all_drawn_with_one_seed_are_refused(world):
    for name in ("normal_", "uniform_"):
        assert all("with one seed" in error for error in world.errors(initialise_parts, name, True))
        world.run(initialise_parts, name, False)
    world.run(initialise_parts, "zeros_", True)
