from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paddle_ops import nn, optim
from paddle_ops.distributed import TableSync
from tests.optim.cases import assert_identical, set_rows
from tests.support import assert_near, exact

pytestmark = pytest.mark.wiring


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


def train(rank, size, device="cpu", calls=False):
    """Without `size`, one process takes the joined batch. Rank 0 gets none in steps 2 and 3."""
    torch.manual_seed(rank)
    network = model = Model().to(device, torch.float64)
    if size:
        sync = TableSync(model, [model.own])
        network = DistributedDataParallel(model)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(7)
    for step, batch in enumerate(torch.randint(12, (5, 7, 3)).to(device)):
        idle = int(step in (2, 3) and size not in (None, 1))
        ids = batch[:0] if rank < idle else batch[rank - idle :: (size or 1) - idle]
        optimizer.zero_grad()
        (network(ids, step) * (size or 1) / len(batch)).backward()
        if calls:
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
    assert_identical(world.run(train, world.size, "cpu", True)[0], first)


def train_copy(rank):
    model = Model()
    TableSync(model, [model.own])
    parallel = DistributedDataParallel(deepcopy(model))
    parallel(torch.tensor([[rank, 1, 2]]), 0).backward()


def test_a_copy_raises_if_ddp_cannot_average_its_tables(world):
    for error in world.errors(train_copy):
        assert "sparse" in error.lower(), error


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
        TableSync(model)
        wrapped = torch.compile(model, backend="eager") if compiles else model
        network = DistributedDataParallel(wrapped)
    (network(torch.arange(6)[rank :: size or 1]) * (size or 1)).backward()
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


def test_nccl(nccl):
    trained = train(0, 1, "cuda")
    for name, expected in train(0, None).items():
        assert_near(trained[name], expected)
