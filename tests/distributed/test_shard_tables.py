"""Sharded tables give what one process gives on the joined batch."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from examples.measure import peak_bytes
from paddle_ops import nn, optim
from paddle_ops.distributed import shard_tables
from paddle_ops.distributed.exchange import Exchange
from paddle_ops.distributed.layout import Layout, Router
from tests.distributed.recommenders import Job, Model, assert_same, batch_of, new_tables, whole
from tests.nn.test_compiled_tables import Dlrm, batch, collection
from tests.optim.cases import assert_identical
from tests.support import DTYPES, exact

pytestmark = pytest.mark.wiring


def train(rank, style, setting, mode, fused, device="cpu"):
    job = Job(style, setting, mode, fused=fused, device=device).train(range(6))
    return job.results(), job.norms


@pytest.mark.parametrize(
    ("style", "case"),
    [
        ("ddp", ("adamw", "sum", False)),
        ("ddp", ("sgd", "max", False)),
        ("ddp", ("rowwise", "sum", True)),
        ("ddp", ("sgd", "mean", True)),
        ("ddp", ("rmsprop", "max", True)),
        ("fully_shard", ("rowwise", "mean", False)),
        ("fully_shard", ("adamw", "sum", True)),
        ("copies", ("adamw", "sum", False)),
    ],
    ids=str,
)
def test_training_equals_one_process_on_the_joined_batch(world, style, case):
    assert_same(world.run(train, style, *case), [train(0, "alone", *case)] * world.size)


@pytest.mark.parametrize("style", ["ddp", "fully_shard"])
@pytest.mark.parametrize("case", [("adamw", "max", False), ("rowwise", "sum", True)], ids=str)
def test_nccl(nccl, style, case):
    assert_same(train(0, style, *case, "cuda"), train(0, "alone", *case, "cuda"))


def look_up(rank, dtype, is_sharded):
    """The ranks start with different values. Sharded or not, those of rank 0 count."""
    torch.manual_seed(rank if is_sharded else 0)
    tables, size = new_tables(dtype=dtype), dist.get_world_size()
    if is_sharded:
        shard_tables(tables)
    ids, offsets, weights = batch_of(1, rank, size, is_weighted=True)
    weights = (weights * 8).round().to(dtype).requires_grad_()
    out = tables(ids, offsets, weights)
    out.sum().backward()
    with torch.inference_mode():
        again = tables(ids.int(), offsets, weights.detach())
    return out.detach(), again, weights.grad, [bag.weight.detach() for bag in tables.to_bags()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_lookup_gives_the_bits_of_an_unsharded_one(world, dtype):
    assert_identical(world.run(look_up, dtype, True), world.run(look_up, dtype, False))


def repeat_one_id(rank, dtype, fused):
    tables = shard_tables(nn.EmbeddingBagCollection([3], 2, dtype=dtype))
    tables.load_state_dict({"weight_2": torch.zeros(3, 2)})
    optimizer = optim.SGD(tables.parameters(), lr=2**-17)
    if fused:
        optim.update_in_backward(tables, optimizer)
    tables(torch.ones(2**17, 1, dtype=torch.int64)).backward(torch.ones(2**17, 2, dtype=dtype))
    optimizer.step()
    return whole(tables.state_dict())["weight_2"].tolist()


@pytest.mark.parametrize(("dtype", "fused"), [(torch.half, False), (torch.half, True)], ids=str)
def test_half_gradients_add_up_in_float32(world, dtype, fused):
    assert world.run(repeat_one_id, dtype, fused)[0] == [[0, 0], [-1, -1], [0, 0]]


def accumulate(rank, size, mesh=None):
    """Two lookups in a pass and two passes in a step. One parameter is frozen."""
    torch.manual_seed(0)
    tables = new_tables()
    tables.weight_3.requires_grad_(False)
    if size > 1 or mesh is not None:
        shard_tables(tables, mesh)
    for step in (0, 2):
        outs = [tables(*batch_of(step + i, rank, size)) for i in range(2)]
        (size * (outs[0] * outs[1]).sum()).backward()
    optim.SGD(tables.parameters(), lr=0.1).step()
    return whole(tables.state_dict())


def test_gradients_accumulate(world):
    assert_same(world.run(accumulate, world.size)[0], accumulate(0, 1))


class Branching(Model):
    def __init__(self, tables):
        torch.manual_seed(0)
        super().__init__(tables)
        self.early = torch.nn.Parameter(torch.ones(()).double())

    def forward(self, uses_early, *batch):
        factor = self.early.square() if uses_early else 1
        return super().forward(*batch) * factor


def use_other_layers(rank, is_sharded):
    torch.manual_seed(0)
    size = dist.get_world_size()
    model = Branching(shard_tables(new_tables()) if is_sharded else new_tables())
    if is_sharded:
        parallel = DistributedDataParallel(model, find_unused_parameters=True)
        parallel(rank == 0, *batch_of(0, rank, size)).backward()
    else:
        (sum(model(r == 0, *batch_of(0, r, size)) for r in range(size)) / size).backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    return whole(model.state_dict())


def test_ranks_may_use_different_dense_layers(world):
    assert_same(world.run(use_other_layers, True), world.run(use_other_layers, False))


def overflow_on_one_rank(rank, fused):
    tables = shard_tables(nn.EmbeddingBagCollection([30], 2))
    optimizer, scaler = optim.SGD(tables.parameters(), lr=1), torch.amp.GradScaler("cpu", 8.0)
    if fused:
        optim.update_in_backward(tables, optimizer, scaler=scaler)
    states = [whole(tables.state_dict())["weight_2"]]
    for factor in (torch.inf if rank == 0 else 1.0, 1.0):
        scaler.scale(tables(torch.tensor([[0]])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        states.append(whole(tables.state_dict())["weight_2"])
    return scaler.get_scale(), states


@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_a_step_that_overflows_on_one(world, fused):
    for scale, (first, skipped, stepped) in world.run(overflow_on_one_rank, fused):
        assert scale == 4
        assert_identical(skipped, first)
        torch.testing.assert_close(stepped, first - (torch.arange(30) == 0).float()[:, None])


class Doubled(nn.EmbeddingBagCollection):
    def forward(self, ids):
        return 2 * super().forward(ids)


def replace_parameters(rank, how):
    tables = shard_tables(Doubled([40], 2, device="meta"))
    torch.manual_seed(0)
    values = {"weight_2": exact(40, 2)}
    if how == "meta":
        tables.to("meta").to_empty(device="cpu")
    tables.load_state_dict(values, assign=how == "assign")
    network = tables = deepcopy(tables) if how == "copy" else tables.double()
    if how == "compile":
        network = torch.compile(tables, backend="eager")
    out = network(torch.arange(40)[:, None])
    out.sum().backward()
    assert out.tolist() == (2 * values["weight_2"]).tolist()
    return float(optim.clip_grad_norm_(tables.parameters(), 1, norm_type=1))


@pytest.mark.parametrize("how", ["meta", "assign", "copy", "compile"])
def test_a_subclass_stays_sharded_through_copies_and_moves(world, how):
    assert world.run(replace_parameters, how) == [160] * world.size


def compile_dlrm(rank):
    torch.compiler.reset()
    model, backend = Dlrm(shard_tables(collection())), CompileCounter()
    compiled, given = torch.compile(model, backend=backend), batch("cpu")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            (out := compiled(*given)).sum().backward()
    torch.testing.assert_close(out, model(*given))
    return backend.frame_count


def test_the_dense_layers_compile_on_both_sides_of_one_break(world):
    assert world.run(compile_dlrm) == [2] * world.size


def recompute(rank, style, is_reentrant):
    job, one = Job(style, "rowwise", fused=True), torch.ones((), requires_grad=True)
    forward = job.model.forward
    job.model.forward = lambda *given: checkpoint(
        lambda factor: factor * forward(*given), one, use_reentrant=is_reentrant
    )
    return job.train(range(4)).results()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_lookup_can_be_recomputed_in_the_backward_pass(world, is_reentrant):
    assert_same(world.run(recompute, "ddp", is_reentrant)[0], recompute(0, "alone", False))


def train_on_all_but_the_first(rank):
    group = dist.new_group(list(range(1, dist.get_world_size())))
    if rank == 0:
        return accumulate(0, 1)
    return accumulate(rank - 1, group.size(), DeviceMesh.from_group(group, "cpu"))


def test_a_mesh_may_leave_ranks_out(world):
    expected, *results = world.run(train_on_all_but_the_first)
    assert_same(results, [expected] * len(results))


def count_sent_rows(rank):
    tables, sent = shard_tables(nn.EmbeddingBagCollection([100], 7, features=[0, 0])), []
    with pytest.MonkeyPatch.context() as patch:
        send = Exchange.all_to_all
        patch.setattr(Exchange, "all_to_all", lambda *a: sent.append(a[1]) or send(*a))
        tables(torch.tensor([[3, 50], [50, 99]]).repeat(500, 1)).sum().backward()
    return [len(x) for x in sent if x.shape[1:] in ((), (7,))]


def test_a_repeated_id_travels_once(world):
    asked, served, gradients = zip(*world.run(count_sent_rows))
    assert asked == gradients == (3,) * world.size and sum(served) == 3 * world.size


def build_from_meta(rank):
    def build():
        tables = shard_tables(nn.EmbeddingBagCollection([200_000, 100_000], 16, device="meta"))
        optim.Adagrad(tables.parameters())

    return peak_bytes(build, "cpu")


def test_a_rank_builds_only_its_share(world):
    for peak in world.run(build_from_meta):
        assert peak == pytest.approx(2 * 300_000 * 16 * 4 / world.size, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 64])
def test_each_row_has_one_place_and_the_parts_are_even(ranks):
    layout = Layout((0, 1, 5000, 2, 0, 333), ranks, 0)
    rows = torch.arange(layout.height)
    in_parts = torch.cat([layout.take(rows, rank) for rank in range(ranks)])
    assert torch.equal(Router(layout, rows.device).places(in_parts), rows)
    assert max(layout.sizes) - min(layout.sizes) <= 1


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("skew", ["zipf", "zipf from the end", "power", "multiples"])
def test_skewed_ids_balance(ranks, skew):
    height, spread = 10**6, torch.rand(50_000, dtype=torch.float64)
    ids = {
        "zipf": (height**spread).long() - 1,
        "zipf from the end": height - (height**spread).long(),
        "power": (spread**4 * height).long(),
        "multiples": (spread * height).long() // 24 * 24,
    }[skew]
    router = Router(Layout((height,), ranks, 0), ids.device)
    counts = router.counts_by_rank(router.places(ids).unique())
    assert max(counts) < 1.15 * sum(counts) / ranks
