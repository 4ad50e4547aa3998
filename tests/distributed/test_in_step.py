"""However a loop is written, the ranks' tables stay equal, or there is an error."""

import gc
import io
import weakref
from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from paddle_ops import optim
from paddle_ops.distributed import TableSync, replicas
from tests.optim.cases import assert_identical
from tests.support import assert_near

pytestmark = pytest.mark.wiring


class Net(torch.nn.Module):
    """Skips its table for the id -1."""

    def __init__(self, sparse=True, style="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = torch.nn.Embedding(9, 2, sparse=sparse), torch.nn.Linear(2, 1)
        self.style = style
        self.double()

    def forward(self, id):
        x = torch.ones(2).double() if id < 0 else self.words(torch.tensor(id))
        if self.style == "reentrant" and id >= 0:
            return checkpoint(self.head, x, use_reentrant=True).square().sum()
        loss = self.head(x).square().sum()
        return SimpleNamespace(loss=loss) if self.style == "opaque" else loss


def wrap(is_synced, style="plain", **options):
    """Without `is_synced`, stock DistributedDataParallel on a dense table: the reference."""
    model = Net(is_synced, style)
    if is_synced:
        TableSync(model)
        gc.collect(0)
    else:
        options = {"find_unused_parameters": True}
    return model, DistributedDataParallel(model, **options), optim.SGD(model.parameters(), lr=0.1)


def assert_in_step(results, expected):
    assert_identical(results, [results[0]] * len(results))
    torch.testing.assert_close(results[0], expected, rtol=1e-12, atol=1e-12)


def gradients_after_backward(rank, is_synced, style, options):
    model, parallel, optimizer = wrap(is_synced, style, **options)
    grads = []
    for ids in ([3, -1, 5], [-1, 2, 2], [0, 1, 8]):
        output = parallel(ids[rank])
        getattr(output, "loss", output).backward()
        grads.append(model.words.weight.grad.to_dense())
        optimizer.step()
        optimizer.zero_grad()
    return grads


@pytest.mark.parametrize(
    ("style", "options"),
    [
        ("plain", {}),
        ("opaque", {}),
        ("reentrant", {}),
        ("plain", {"static_graph": True}),
        ("plain", {"find_unused_parameters": True}),
    ],
    ids=str,
)
def test_backward_averages_also_where_no_table_was_used(world, style, options):
    expected = world.run(gradients_after_backward, False, "plain", {})[0]
    assert_in_step(world.run(gradients_after_backward, True, style, options), expected)


def count_exchanges(rank):
    model, sent = Net(), []
    sync, parallel = TableSync(model), DistributedDataParallel(model)
    with pytest.MonkeyPatch.context() as patch:
        send = replicas.sum_over_ranks
        patch.setattr(replicas, "sum_over_ranks", lambda *args: sent.append(1) or send(*args))
        with parallel.no_sync():
            parallel(rank).backward()
        loss = parallel(rank + 3)
        torch.autograd.grad(loss, model.head.bias, retain_graph=True)
        early = len(sent)
        loss.backward()
        sync.average_gradients()
        optim.clip_grad_norm_(model.parameters(), 0.1)
        optim.SGD(model.parameters()).step()
    return early, len(sent), len(model.words.weight.grad._values())


def test_rows_travel_once_per_step(world):
    assert set(world.run(count_exchanges)) == {(0, 1, 2 * world.size)}


def step_without_wrapper(rank, style):
    """The last rank has no batch."""
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    TableSync(table)
    optimizer = torch.optim.SGD(table.parameters(), lr=dist.get_world_size())

    def closure():
        if rank < dist.get_world_size() - 1:
            table(torch.tensor([0, rank + 1])).sum().backward()
        if style == "clip":
            optim.clip_grad_value_(table.parameters(), 1 / dist.get_world_size())

    if style == "closure":
        optimizer.step(closure)
    elif style == "keyword":
        optimizer.step(closure=closure)
    else:
        closure()
        optimizer.step()
    return table.weight.detach().flatten()


@pytest.mark.parametrize("style", ["plain", "closure", "keyword", "clip"])
def test_without_a_wrapper_the_step_or_clipping_averages(world, style):
    first = -1 if style == "clip" else 1 - world.size
    for table in world.run(step_without_wrapper, style):
        assert_near(table, torch.tensor([first, -1, 2 - world.size]))


def wrap_only_tables(rank):
    table = Net().words
    TableSync(table)
    DistributedDataParallel(table)


def test_a_wrapper_with_nothing_to_do_raises(world):
    assert all("trains only tables" in error for error in world.errors(wrap_only_tables))


def change_after_backward(rank, how):
    model, parallel, optimizer = wrap(True)
    parallel(1).backward()
    table = model.words.weight
    if rank == 1 and how == "backward":
        model(2).backward()
    elif rank == 1 and how == "values":
        table.grad._values().data.mul_(3)
    elif rank == 1:
        table.grad = None
    mean = table.grad.to_dense() if table.grad is not None else torch.zeros_like(table)
    dist.all_reduce(mean.div_(dist.get_world_size()))
    expected = table.detach() - 0.1 * mean
    optimizer.step()
    return table.detach(), expected


@pytest.mark.parametrize("how", ["backward", "values", "none"])
def test_what_one_rank_changes_later_is_averaged_at_the_step(world, how):
    tables, expected = zip(*world.run(change_after_backward, how))
    assert_in_step(list(tables), expected[0])


def sync_in_own_order(rank):
    names = ["a", "b", "c"][:: -1 if rank == 1 else 1]
    model = torch.nn.ParameterDict([(name, torch.full((2, 1), ord(name) + 0.0)) for name in names])
    sync = TableSync(model, list(model.values()))
    for name, table in model.items():
        (torch.embedding(table, torch.tensor(0), sparse=True) * ord(name)).sum().backward()
    sync.average_gradients()
    return {name: (t[0].item(), t.grad.to_dense()[0].item()) for name, t in model.items()}


def test_tables_are_matched_by_name(world):
    expected = {name: (ord(name), ord(name)) for name in "abc"}
    assert world.run(sync_in_own_order) == [expected] * world.size


def train_copy(rank, how):
    model, parallel, _ = wrap(True)
    if how == "pickled model":
        file = io.BytesIO()
        torch.save(model, file)
        parallel = DistributedDataParallel(
            torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        )
    elif how == "model":
        parallel = DistributedDataParallel(deepcopy(model))
    elif how == "wrapper":
        parallel = deepcopy(parallel)
        with torch.no_grad():
            parallel(rank)
    elif how == "nested":
        parallel = DistributedDataParallel(torch.nn.Sequential(model))
    elif how == "compiled":
        parallel = torch.compile(parallel, backend="eager")
    parallel(rank).backward()
    return next(parallel.parameters()).grad.to_dense()


def test_copies_and_other_wrappings_stay_in_step_or_raise(world):
    expected = world.run(train_copy, "original")[0]
    assert expected.any(1).sum() == world.size
    for how in ("model", "pickled model", "nested", "compiled"):
        assert_in_step(world.run(train_copy, how), expected)
    assert all("a copy of a Distributed" in error for error in world.errors(train_copy, "wrapper"))


def train_unevenly(rank, is_synced, counts, divides_by_all):
    model, parallel, optimizer = wrap(is_synced)
    for _ in range(2):
        with parallel.join(divide_by_initial_world_size=divides_by_all):
            for step in range(2 * counts[rank]):
                with nullcontext() if step % 2 else parallel.no_sync():
                    parallel(rank + step).backward()
                if step % 2:
                    optim.clip_grad_norm_(model.parameters(), 2.0)
                    optimizer.step()
                    optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("divides_by_all", [True, False])
@pytest.mark.parametrize("counts", [(1, 3, 2), (2, 0, 0)], ids=str)
def test_uneven_inputs_train_as_under_stock_ddp(world, counts, divides_by_all):
    expected = world.run(train_unevenly, False, counts, divides_by_all)[0]
    assert_in_step(world.run(train_unevenly, True, counts, divides_by_all), expected)


def call_while_joining(rank, adds_gradient):
    model = Net()
    sync, parallel = TableSync(model), DistributedDataParallel(model)
    with parallel.join():
        for _ in range(1 if adds_gradient else rank):
            parallel(rank).backward()
            if adds_gradient:
                model(rank).backward()
            sync.average_gradients()


def test_under_join_a_call_is_harmless_and_a_late_gradient_raises(world):
    world.run(call_while_joining, False)
    assert all("under join()" in error for error in world.errors(call_while_joining, True))


def replace_table(rank, renews):
    model = Net()
    TableSync(model)
    model.load_state_dict(deepcopy(model.state_dict()), assign=True)
    if renews:
        TableSync(model)
    model(rank).backward()
    optim.SGD(model.parameters()).step()
    return model.words.weight.detach()


def test_a_replaced_table_raises_until_it_has_a_new_sync(world):
    assert all("words.weight was replaced" in error for error in world.errors(replace_table, False))
    first, *others = world.run(replace_table, True)
    assert_identical(others, [first] * len(others))


def round_with_own_seed(rank):
    model = Net().bfloat16()
    TableSync(model)
    model(rank).backward()
    optim.SGD(model.parameters(), stochastic_rounding=True, seed=rank).step()


def test_ranks_that_would_round_differently_raise(world):
    assert all("rounding seeds [1]" in error for error in world.errors(round_with_own_seed))


def go_on_alone(rank):
    model = Net()
    sync, parallel = TableSync(model), DistributedDataParallel(model)
    parallel(rank).backward()
    sync.remove()
    if rank == 0:
        optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="no TableSync has any more"):
        parallel(rank)


def test_remove(world):
    world.run(go_on_alone)


def drop_everything(rank):
    model, parallel, optimizer = wrap(True)
    parallel(rank).backward()
    optimizer.step()
    wrapper, table = weakref.ref(parallel), weakref.ref(model.words.weight)
    del parallel
    is_freed = wrapper() is None
    del model, optimizer
    gc.collect()
    return is_freed and table() is None


def test_nothing_keeps_the_wrapper_or_the_tables_alive(world):
    assert all(world.run(drop_everything))


def train_with_scaler(rank, culprit, unscales, style):
    """Rank 1 overflows in the second step. Without a `culprit`, no rank takes that step."""
    model = Net().float()
    model.words.sparse = style != "fused"
    TableSync(model, tables=[model.words.weight])
    kind = torch.optim.SGD if style == "fused" else optim.SGD
    optimizer = kind(model.parameters(), lr=0.1, fused=style == "fused" or None)
    parallel = DistributedDataParallel(model) if style == "ddp" else model
    scaler = torch.amp.GradScaler("cpu", 8.0, enabled=culprit is not None)
    for step in range(3) if culprit else (0, 2):
        overflows = [model.get_parameter(culprit)] if rank == step == 1 else []
        hooks = [x.register_hook(lambda grad: grad * torch.inf) for x in overflows]
        scaler.scale(parallel(rank + step)).backward()
        if unscales:
            scaler.unscale_(optimizer)
            optim.clip_grad_norm_(model.words.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        for hook in hooks:
            hook.remove()
    return model.words.weight.detach(), scaler.get_scale()


@pytest.mark.parametrize("style", ["alone", "fused", "ddp"])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("culprit", ["words.weight", "head.bias"])
def test_all_ranks_skip_the_step_in_which_one_overflows(world, culprit, unscales, style):
    expected, _ = world.run(train_with_scaler, None, unscales, style)[0]
    tables, scales = zip(*world.run(train_with_scaler, culprit, unscales, style))
    assert set(scales) == {4.0}
    assert_identical(list(tables), [tables[0]] * world.size)
    assert_near(tables[0], expected)


def load_on_one_rank_and_wrap(rank):
    model = Net()
    TableSync(model)
    if rank == 0:
        model.load_state_dict({key: x + 1 for key, x in model.state_dict().items()})
    return DistributedDataParallel(model).module.state_dict()


def test_wrapping_gives_all_ranks_the_tables_that_the_first_has_loaded(world):
    expected = {key: x + 1 for key, x in Net().state_dict().items()}
    assert_in_step(world.run(load_on_one_rank_and_wrap), expected)


def sync_with_max_norm(rank, is_trained):
    TableSync(torch.nn.Embedding(9, 2, max_norm=1.0, sparse=True).requires_grad_(is_trained))


def test_max_norm_is_refused_since_each_rank_would_rescale_other_rows(world):
    assert all("has max_norm" in error for error in world.errors(sync_with_max_norm, True))
    world.run(sync_with_max_norm, False)
