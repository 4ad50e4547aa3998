"""A training step of 26 tables under Adagrad with one accumulator per row, beside FBGEMM.

torch's Adagrad keeps an accumulator per element, so its later steps differ from the others'.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import EmbeddingBag

import paddle_ops
from benchmarks import stock_rows
from benchmarks.job import Job, Route, Setup, first_line, installed

TABLES, WIDTH, RATE, EPSILON = 26, 64, 0.01, 1e-10
BATCHES = ((256, 1), (4096, 1), (1024, 20))  # The bags of each table, and the ids in each bag.


def _ours(tables: list[Tensor], ids: Tensor, grad: Tensor) -> Route:
    bags = [EmbeddingBag.from_pretrained(t, freeze=False, mode="sum") for t in tables]
    collection = paddle_ops.nn.EmbeddingBagCollection.from_bags(bags)
    optimizer = paddle_ops.optim.Adagrad(collection.parameters(), lr=RATE, rowwise=True)
    paddle_ops.optim.update_in_backward(collection, optimizer)
    flat, offsets = _flat(ids)

    def step() -> Tensor:
        out = collection(flat, offsets)
        out.backward(grad)
        optimizer.step()
        return out

    return step


def _flat(ids: Tensor) -> tuple[Tensor, Tensor]:
    """From `[tables, bags, ids]` to the ids and offsets that FBGEMM takes."""
    return ids.flatten(), torch.arange(0, ids.numel() + 1, ids.shape[2], device=ids.device)


def _one_by_one(tables: list[Tensor], ids: Tensor, grad: Tensor) -> Route:
    options = {"freeze": False, "mode": "sum", "sparse": True}
    bags = [EmbeddingBag.from_pretrained(table.clone(), **options) for table in tables]
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=RATE)

    def step() -> Tensor:
        optimizer.zero_grad()
        out = torch.cat([bag(own) for bag, own in zip(bags, ids)], 1)
        out.backward(grad)
        optimizer.step()
        return out

    return step


def _by_hand(tables: list[Tensor], ids: Tensor, grad: Tensor, merge: stock_rows.Merge) -> Route:
    """All tables as one, with the ids' places in it given for free."""
    joined = torch.cat(tables)
    sums = joined.new_zeros(len(joined))
    starts = torch.tensor([0, *map(len, tables[:-1])], device=ids.device).cumsum(0)
    bags = (ids + starts[:, None, None]).transpose(0, 1).flatten(0, 1)

    def step() -> Tensor:
        out = F.embedding_bag(bags, joined, mode="sum").view_as(grad)
        rows, merged = merge(bags.flatten(), grad.view(-1, WIDTH))
        own = sums.index_select(0, rows).add_(merged.square().mean(1))
        sums.index_copy_(0, rows, own)
        joined.index_add_(0, rows, merged.mul_((-RATE / own.sqrt_().add_(EPSILON))[:, None]))
        return out

    return step


def _fbgemm(tables: list[Tensor], ids: Tensor, grad: Tensor) -> Route:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    if ids.is_cuda:
        place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
    fused = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in tables],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=EPSILON,
    )
    for own, table in zip(fused.split_embedding_weights(), tables):
        own.copy_(table)
    flat, offsets = _flat(ids)

    def step() -> Tensor:
        out = fused(flat, offsets)
        out.backward(grad)
        return out

    return step


def _has_fbgemm(device: str) -> bool:
    if not installed("fbgemm_gpu"):
        return False
    try:
        import fbgemm_gpu
    except (ImportError, OSError) as error:  # Each of its releases fits one release of torch.
        print(f"Leaving out the peer fbgemm_gpu, which does not load: {first_line(error)}")
        return False
    if not (works := device == "cpu" or fbgemm_gpu.__variant__ != "cpu"):
        print("Leaving out the peer fbgemm_gpu, which was built for the CPU alone")
    return works


def jobs(setup: Setup) -> Iterator[Job]:
    heights = np.geomspace(10, setup.size(500_000, 500_000), TABLES).astype(int).tolist()
    for bags, size in BATCHES:
        group, case = f"{TABLES} tables step", f"{bags} bags of {size}"
        if not setup.wants(f"{group} {case}"):
            continue
        # Entries no larger than a step, so that a wrong step shows in a check.
        tables = [setup.randn(height, WIDTH).mul_(RATE) for height in heights]
        skewed = torch.rand(TABLES, bags, size, device=setup.device) ** 4
        ids = torch.stack([(r * h).long() * 2654435761 % h for r, h in zip(skewed, heights)])
        inputs = tables, ids, setup.randn(bags, TABLES * WIDTH)
        peers = {"torch.nn": _one_by_one(*inputs)}
        peers |= {f"by hand ({k})": _by_hand(*inputs, f) for k, f in stock_rows.MERGES.items()}
        if _has_fbgemm(setup.device):
            peers["FBGEMM"] = _fbgemm(*inputs)
        yield Job(group, case, _ours(*inputs), peers, measures_memory=True)
