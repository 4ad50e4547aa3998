"""A small model around a collection, and batches that ranks share unevenly."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paddle_ops import nn, optim
from paddle_ops.distributed import TableSync, shard_tables
from tests.support import offsets_of

# The parameter of width 2 has fewer rows than there are ranks, and no feature reads the last table.
HEIGHTS, WIDTHS, FEATURES = [150, 1, 2, 9, 4], [4, 2, 4, 3, 3], [0, 1, 2, 0, 3]
OPTIMIZERS = {
    "sgd": (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    "rowwise": (optim.Adagrad, {"rowwise": True, "eps": 0.01, "lr_decay": 0.5}),
    "adamw": (optim.AdamW, {"eps": 0.01, "weight_decay": 0.25}),
    "rmsprop": (optim.RMSprop, {"eps": 0.01, "momentum": 0.5, "centered": True}),
}


def new_tables(mode="sum", **options):
    options = {"dtype": torch.float64} | options
    return nn.EmbeddingBagCollection(HEIGHTS, WIDTHS, mode, features=FEATURES, **options)


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, torch.nn.Linear(17, 3, dtype=torch.float64)

    def forward(self, *batch):
        return self.head(self.tables(*batch)).tanh().square().sum()


def batch_of(step, rank=0, size=1, is_weighted=False, device="cpu"):
    """A rank's share of 7 samples. Odd steps have bags, and in steps 2 and 3 rank 0 has no ids."""
    generator = torch.Generator().manual_seed(step)
    heights = torch.tensor([HEIGHTS[table] for table in FEATURES])
    ids = (torch.rand(7, 3, len(FEATURES), generator=generator) ** 3 * heights).long()
    weights = torch.rand(ids.shape, generator=generator, dtype=torch.float64)
    is_kept = torch.rand(ids.shape, generator=generator) < 0.6
    idle = int(step in (2, 3) and size > 1)
    share = slice(0) if rank < idle else slice(rank - idle, None, size - idle)
    if step % 2 == 0:
        batch = ids[share, 0], None, weights[share, 0]
    else:
        ids, weights, is_kept = (x[share].permute(2, 0, 1) for x in (ids, weights, is_kept))
        batch = ids[is_kept], offsets_of(is_kept.sum(2).flatten().tolist()), weights[is_kept]
    return [x if x is None else x.to(device) for x in batch[: 2 + is_weighted]]


class Job:
    """`style` is "alone", "copies" (TableSync), or what is beside the sharded tables."""

    def __init__(self, style, setting, mode="sum", *, fused=False, seed=0, device="cpu"):
        self.rank, self.size, self.fused, self.device = 0, 1, fused, device
        if style != "alone":
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(seed)
        if style in ("alone", "copies"):
            tables = new_tables(mode, device=device)
        else:
            mesh = init_device_mesh(device, (self.size,)) if style == "fully_shard" else None
            tables = shard_tables(new_tables(mode, device="meta"), mesh)
        self.network = self.model = Model(tables).to(device)
        if style == "copies":
            TableSync(self.model)
        if style == "fully_shard":
            fully_shard(self.model, mesh=mesh, ignored_params=set(tables.parameters()))
        elif style != "alone":
            self.network = DistributedDataParallel(self.model)
        kind, options = OPTIMIZERS[setting]
        self.optimizer, self.norms = kind(self.model.parameters(), lr=0.1, **options), []
        if fused:
            optim.update_in_backward(self.model, self.optimizer)

    def train(self, steps):
        for step in steps:
            is_weighted = self.model.tables.mode == "sum" and step > 2
            batch = batch_of(step, self.rank, self.size, is_weighted, self.device)
            (self.network(*batch) * self.size / 7).backward()
            if self.fused:
                assert all(table.grad is None for table in self.model.tables.parameters())
            else:
                self.norms.append(float(optim.clip_grad_norm_(self.model.parameters(), 0.5)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def results(self):
        """The weights and the optimizer's state, whole."""
        states = self.optimizer.state_dict()["state"]
        return whole({"model": self.model.state_dict(), "optimizer": states})


def whole(x):
    if isinstance(x, dict):
        return {key: whole(value) for key, value in x.items()}
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
