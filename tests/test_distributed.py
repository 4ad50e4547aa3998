"""Real processes on loopback. Each test sends one function to all ranks."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paddle_ops import SelectedRows, nn, optim
from paddle_ops.distributed import TableSync, all_reduce
from tests.optim.cases import assert_identical, set_rows
from tests.support import DTYPES, assert_near, assert_rounded_once, exact

pytestmark = pytest.mark.wiring

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def join(rank, store, size):
    os.environ.update(ON_LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)


class World:
    def __init__(self, processes):
        self.processes, self.size = processes, len(processes)

    def start(self, function, *args):
        return [p.submit(function, rank, *args) for rank, p in enumerate(self.processes)]

    def run(self, function, *args):
        return [future.result() for future in self.start(function, *args)]

    def errors(self, function, *args):
        errors = [future.exception() for future in self.start(function, *args)]
        return [f"{type(error).__name__}: {error}" for error in errors]


@pytest.fixture(scope="module")
def processes():
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(3)]
    yield pools
    for pool in pools:
        pool.shutdown()


@pytest.fixture(scope="module", params=[3, 2])
def world(request, processes, tmp_path_factory):
    world = World(processes[: request.param])
    world.run(join, tmp_path_factory.mktemp("group") / "store", world.size)
    yield world
    world.run(leave)


def leave(rank):
    dist.destroy_process_group()


def part(rank, counts, dtype=torch.float32, make=exact):
    torch.manual_seed(rank)
    return SelectedRows(torch.randint(9, (counts[rank],)), make(counts[rank], 2, 3).to(dtype), 9)


def reduce_parts(rank, op, *args):
    total = all_reduce(part(rank, *args), getattr(dist.ReduceOp, op, op))
    return total.rows, total.values


@pytest.mark.parametrize("counts", [(300, 2, 40), (0, 5, 0), (0, 0, 0)], ids=str)
def test_sum_and_mean_round_once(world, counts):
    parts = [part(rank, counts) for rank in range(world.size)]
    rows = torch.cat([p.rows for p in parts])
    total = torch.zeros(9, 2, 3, dtype=torch.float64)
    total.index_add_(0, rows, torch.cat([p.values for p in parts]).double())
    for dtype in DTYPES:
        for op, divisor in {"sum": 1, "SUM": 1, "mean": world.size, "AVG": world.size}.items():
            for actual_rows, values in world.run(reduce_parts, op, counts, dtype):
                assert_identical(actual_rows, rows.unique())
                assert values.dtype == dtype
                assert_rounded_once(values, total[actual_rows] / divisor)


def test_every_rank_gets_the_same_bits(world):
    first, *others = world.run(reduce_parts, "mean", (50, 700, 9), torch.float32, torch.randn)
    assert_identical(others, [first] * len(others))


def reduce_without_first_rank(rank):
    group = dist.new_group(range(1, dist.get_world_size()))
    total = all_reduce(SelectedRows(torch.tensor([2**40]), torch.ones(1), 2**41), group=group)
    model = torch.nn.Embedding.from_pretrained(torch.full((1, 1), float(rank)), sparse=True)
    TableSync(model, group=group)
    return total.rows.item(), total.values.item(), model.weight.item()


def test_subgroup(world):
    outside, *inside = world.start(reduce_without_first_rank)
    assert "not a member" in str(outside.exception())
    assert {future.result() for future in inside} == {(2**40, world.size - 1, 1.0)}


def reduce_with_odd_rank(rank, change):
    given = {"row": 0, "width": 2, "height": 4, "dtype": torch.float32, "op": "sum", "grad": False}
    given |= change if rank == 1 else {}
    values = torch.ones(1, given["width"], dtype=given["dtype"], requires_grad=given["grad"])
    selected = SelectedRows(torch.tensor([given["row"]]), values, given["height"])
    return all_reduce(given.get("argument", selected), given["op"]).values


def test_ranks_that_differ_all_raise(world):
    for change, words in [
        ({"height": 5}, "height 5"),
        ({"width": 3}, "row shape [3]"),
        ({"dtype": torch.float16}, "torch.float16"),
        ({"op": "mean"}, "op mean"),
    ]:
        for error in world.errors(reduce_with_odd_rank, change):
            assert error.startswith("ValueError: the ranks differ: rank 0 has height 4")
            assert words in error.split("but rank 1")[1]


def test_bad_input_on_one_rank_raises_on_all(world):
    for change, start in [
        ({"row": 4}, "IndexError"),
        ({"op": "max"}, "ValueError: op is 'max'"),
        ({"argument": None}, "TypeError: selected_rows must be a SelectedRows"),
        ({"argument": part(0, [0]).to("meta")}, "ValueError: got a tensor on meta"),
        ({"grad": True}, "RuntimeError: all_reduce does not support automatic differentiation"),
    ]:
        errors = world.errors(reduce_with_odd_rank, change)
        cause = errors.pop(1)
        assert cause.startswith(start)
        assert set(errors) == {f"RuntimeError: another process failed: rank 1 has {cause}"}
    assert world.run(reduce_with_odd_rank, {})[0].tolist() == [[world.size] * 2]


class Model(torch.nn.Module):
    """`words` is used twice and has a second name. `own` belongs to the root module."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(12, 4, sparse=True)
        self.alias = torch.nn.Embedding(12, 4, sparse=True)
        self.alias.weight = self.words.weight
        self.bags = nn.EmbeddingBag(12, 4, sparse=True)
        self.own = torch.nn.Parameter(torch.randn(12, 4))
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids, step):
        x = self.words(ids[:, 0]) * self.alias(ids[:, 1])
        if step != 1 and len(ids):
            x = x + self.bags(ids)
        if step == 2 and len(ids):
            x = x + self.own[ids[:, 2]]
        else:
            x = x + torch.embedding(self.own, ids[:, 2], sparse=True)
        return self.head(x).square().sum()


def train(rank, size, device="cpu"):
    """Without `size`, one process takes the joined batch. Rank 0 gets none in steps 2 and 3."""
    torch.manual_seed(rank)
    network = model = Model().to(device, torch.float64)
    if size:
        sync = TableSync(model, [model.words.weight, model.bags.weight, model.own])
        network = DistributedDataParallel(model)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(7)
    for step, batch in enumerate(torch.randint(12, (5, 7, 3)).to(device)):
        idle = int(step in (2, 3) and size not in (None, 1))
        ids = batch[:0] if rank < idle else batch[rank - idle :: (size or 1) - idle]
        optimizer.zero_grad()
        (network(ids, step) * (size or 1) / len(batch)).backward()
        if size:
            sync.average_gradients()
        assert (model.bags.weight.grad is None) == (step == 1)
        optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def test_training_equals_one_process_on_the_joined_batch(world):
    first, *others = world.run(train, world.size)
    assert_identical(others, [first] * len(others))
    for name, expected in train(0, None).items():
        assert_near(first[name], expected)


class Tied(torch.nn.Module):
    """A column-major table, whose gradient is dense since it is also the output layer."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding.from_pretrained(exact(4, 6).T, freeze=False, sparse=True)
        self.bias = torch.nn.Parameter(exact(6))

    def forward(self, ids):
        return (self.words(ids) @ self.words.weight.T + self.bias).square().sum()


def step_tied(rank, size, compiles):
    torch.manual_seed(0)
    network = model = Tied()
    if size:
        sync = TableSync(model)
        wrapped = torch.compile(model, backend="eager") if compiles else model
        network = DistributedDataParallel(wrapped)
    (network(torch.arange(6)[rank :: size or 1]) * (size or 1)).backward()
    if size:
        sync.average_gradients()
    optim.SGD(model.parameters(), lr=1, fused=True).step()
    return model.words.weight.detach()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_tied_column_major_table_takes_a_fused_step(world, compiles):
    for table in world.run(step_tied, world.size, compiles):
        assert_near(table, step_tied(0, None, False))


def average_gathered(rank):
    model = torch.nn.Embedding(3, 2, sparse=True, dtype=torch.bfloat16)
    model.weight.grad_dtype = torch.float32
    sync = TableSync(model)
    picked = model.weight.gather(0, torch.tensor([[2, 0]]), sparse_grad=True)
    (picked.sum() * (rank == 1) * dist.get_world_size()).backward()
    sync.average_gradients()
    return model.weight.grad.to_dense()


def test_a_gradient_with_two_sparse_dimensions_and_its_own_dtype(world):
    for grad in world.run(average_gathered):
        assert_identical(grad, torch.tensor([[0.0, 1], [0, 0], [1, 0]]))


def misuse_sync(rank, mistake):
    is_odd = rank == 1
    height = 5 if is_odd and mistake == "height" else 4
    table = torch.nn.Embedding(height, 2, sparse=not (is_odd and mistake == "no table"))
    model = DistributedDataParallel(table) if mistake == "wrapped" else table
    sync = TableSync(model, [torch.ones(4, 2)] if mistake == "stranger" else None)
    if is_odd and mistake == "replaced":
        table.load_state_dict({"weight": torch.ones(4, 2)}, assign=True)
    set_rows(table.weight, [4 if is_odd else 0])
    sync.average_gradients()


def test_table_sync_raises_on_every_rank(world):
    for mistake, words in {
        "height": "rank 1 has a table [5, 2]",
        "no table": "there are no tables",
        "wrapped": "before wrapping",
        "stranger": "not a parameter of model",
        "replaced": "the model's weight was replaced",
        "row": "IndexError",
    }.items():
        assert all(words in error for error in world.errors(misuse_sync, mistake)), mistake


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl(monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        selected = part(0, [40], torch.bfloat16)
        total, expected = all_reduce(selected.to("cuda"), dist.ReduceOp.AVG), selected.merge()
        assert_identical([total.rows.cpu(), total.values.cpu()], [expected.rows, expected.values])
        trained = train(0, 1, "cuda")
    finally:
        dist.destroy_process_group()
    for name, expected in train(0, None).items():
        assert_near(trained[name], expected)
