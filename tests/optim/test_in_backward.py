"""update_in_backward trains as the ordinary step does, or raises."""

import copy
import gc
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from paddle_ops import nn, optim
from paddle_ops.distributed import TableSync
from paddle_ops.rows.update import AdagradRule, Options, Terms, update_table
from tests.counting import entries_of
from tests.nn.batches import ALIKE, MIXED, MODES, batch_for, by_torch, collection, wide
from tests.optim.cases import SETTINGS, assert_identical, buffers, ours, stock
from tests.sequence.compare import largest_allocation
from tests.support import CHUNK, DTYPES, assert_near, exact

wiring = pytest.mark.wiring


def follow_torch(setting, layer, mode, shapes):
    """Compares with torch's dense optimizer and bags, in float64."""
    twins = {name: wide(param) for name, param in layer.named_parameters()}
    optimizer = ours(setting, layer.parameters(), lazy=False)
    reference = stock(setting, twins.values())
    optim.update_in_backward(layer, optimizer)
    for samples, longest in shapes:
        batch = batch_for(layer, mode, samples, longest)
        for name, param in layer.named_parameters():
            twins[name].data.copy_(param.detach())
            twins[name].grad = torch.zeros_like(twins[name])
        out, weights = layer(*batch), wide(batch[2])
        grad = exact(*out.shape) / 8
        out.backward(grad.to(out))
        if samples:
            by_torch(layer, twins, *batch[:2], weights).backward(grad.double())
        reference.step()
        for _ in range(2):  # The step changes nothing more.
            for name, param in layer.named_parameters():
                assert_near(param, twins[name])
                assert param.grad is None
            optimizer.step()
        if weights is not None and samples:
            assert_near(batch[2].grad, weights.grad)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_every_optimizer(setting, mode, device):
    layer = collection(MIXED, mode, dtype=torch.float64, device=device)
    follow_torch(setting, layer, mode, [(5, 4), (0, 2), (3, None), (2, 0)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_every_dtype_and_frequent_ids(mode, dtype, device):
    # Other lengths have shares that half precision rounds.
    longest = 2 if mode == "mean" and dtype.itemsize == 2 else 5
    for sizes in (MIXED, ALIKE):
        layer = collection(sizes, mode, dtype=dtype, device=device)
        follow_torch("momentum", layer, mode, [(CHUNK + 9, longest)])


@wiring
@pytest.mark.parametrize("mode", MODES)
def test_sorting_by_feature_gives_the_same_bits(mode, choices):
    layer = collection({"num_embeddings": [1, 7, 5000, 300, 2**17], "embedding_dim": 2}, mode)
    batches = [batch_for(layer, mode, *shape) for shape in [(3000, 4), (70, None), (1, 1), (2, 0)]]
    results = []
    for is_on in (0, 1):
        made = choices(f"by_feature={is_on}")
        results.append(trained(layer, batches, True))
        assert f"by_feature={is_on}" in made()
    assert_identical(*results)


@wiring
@pytest.mark.parametrize("rows", [[0, 1, 1, 2], [2, 0, 3, 1], [0, 2, 1, 3]], ids=str)
@pytest.mark.parametrize("features", [-1, 0, 2, 3, 4, 2**40])
def test_a_wrong_hint_of_features_does_no_harm(rows, features):
    table, rows, values = torch.zeros(4, 1), torch.tensor(rows).int(), exact(4, 1) + 3
    terms, squares = Terms(values, rows, torch.arange(5), features=features), torch.zeros(4, 1)
    update_table(table, terms, Options(), AdagradRule(1, squares, 0, False))
    assert torch.equal(squares, torch.zeros(4, 1).index_add(0, rows, values).square())


def trained(layer, batches, in_backward, make=optim.Adam, **options):
    layer = copy.deepcopy(layer)
    optimizer = make(layer.parameters(), lr=0.125, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if in_backward:
        optim.update_in_backward(layer, optimizer)
    for batch in batches:
        optimizer.zero_grad(set_to_none=False)
        layer(*batch).sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return layer.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("mode", MODES)
def test_rowwise_and_lazy_steps_match_the_ordinary_ones(mode, device):
    wide_rows = {"num_embeddings": [9, 50], "embedding_dim": [300, 64]}
    for sizes, options in product(
        [MIXED, wide_rows], [{}, {"make": optim.Adagrad, "rowwise": True}]
    ):
        layer = collection(sizes, mode, dtype=torch.float64, device=device)
        batches = [batch_for(layer, mode) for _ in range(3)]
        results = [trained(layer, batches, fused, **options) for fused in (True, False)]
        torch.testing.assert_close(*results)


def test_stochastic_rounding_gives_the_ordinary_bits(device):
    layer = collection(MIXED, dtype=torch.bfloat16, device=device)
    batches = [batch_for(layer) for _ in range(3)]
    assert_identical(*(trained(layer, batches, x, stochastic_rounding=True) for x in (True, False)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 0])
def test_single_bags(mode, padding_idx, device):
    options = {"sparse": True, "padding_idx": padding_idx, "include_last_offset": True}
    options |= {"mode": mode.replace("weighted", "sum"), "dtype": torch.float64, "device": device}
    like = collection({"num_embeddings": [6], "embedding_dim": 8}, device=device).double()
    batches = [batch_for(like, mode) for _ in range(2)]
    for kind in [nn.EmbeddingBag] + [torch.nn.EmbeddingBag] * (mode != "max"):
        layer = kind(6, 8, **options)
        torch.testing.assert_close(*(trained(layer, batches, fused) for fused in (True, False)))


def test_a_mean_of_many_float16_rows(device):
    layer = nn.EmbeddingBagCollection([2], 1, "mean", dtype=torch.float16, device=device)
    optimizer = optim.SGD(layer.parameters(), momentum=0.5)
    optim.update_in_backward(layer, optimizer)
    count = 300 * CHUNK  # 1 / count is not among float16's normal numbers.
    layer(torch.ones(count, dtype=torch.int64, device=device), torch.tensor([0, count])).backward()
    assert abs(buffers(optimizer, layer.weight_1)["momentum_buffer"][1].item() - 1) < 2**-11


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.top = collection(ALIKE), torch.nn.Linear(96, 1)

    def forward(self, ids):
        return self.top(self.tables(ids)).sum()


IDS = torch.tensor([[6, 0, 29], [6, 0, 3]])


def attached(**options):
    model = Model()
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, optim.update_in_backward(model, optimizer, **options)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@wiring
def test_no_gradient_reaches_memory():
    layer = nn.EmbeddingBagCollection([5000] * 2, 256)
    optim.update_in_backward(layer, optimizer := optim.SGD(layer.parameters()))
    ids, offsets = torch.randint(5000, (4000,)), torch.arange(5) * 1000
    assert largest_allocation(lambda: layer(ids, offsets).sum().backward()) <= 4 * ids.nbytes
    optimizer.step()


@wiring
@pytest.mark.parametrize("second", ["pass", "lookup", "dense use", "reentrant lookup"])
def test_a_second_update_raises_and_changes_nothing(second):
    model, optimizer, _ = attached()
    loss, x = model(IDS), torch.ones((), requires_grad=True)
    if second == "pass":
        loss.backward()
        loss = model(IDS)
    elif second == "reentrant lookup":
        loss = checkpoint(lambda x: model(IDS) * x, x, use_reentrant=True) + model(IDS)
    else:
        loss = loss + (model(IDS) if second == "lookup" else model.tables.weight_32.sum())
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match=r"tables.weight_32 .* second update"):
        loss.backward()
    if second != "reentrant lookup":  # That is two passes, of which the first has updated.
        assert_identical(snapshot(model, optimizer), before)
    optimizer.step()
    optimizer.zero_grad()
    model(IDS).backward()
    assert not torch.equal(model.tables.weight_32, before[0]["tables.weight_32"])


@wiring
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("is_ours", [True, False])
def test_a_hook_on_the_table_raises_and_changes_nothing(register, is_ours):
    layer = collection(ALIKE) if is_ours else torch.nn.Embedding(30, 2, sparse=True)
    (table,), calls = layer.parameters(), []
    optimizer, before = optim.SGD([table], lr=1), table.clone()
    with getattr(table, register)(calls.append), pytest.raises(RuntimeError, match="has the hook"):
        optim.update_in_backward(layer, optimizer)
    optim.update_in_backward(layer, optimizer)
    with getattr(table, register)(calls.append), pytest.raises(RuntimeError, match="has the hook"):
        layer(IDS).sum().backward()
    assert torch.equal(table, before) and not calls
    layer(IDS).sum().backward()
    assert torch.equal(table[6], before[6] - 2)


@wiring
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_zero_grad_raises_only_if_it_would_have_dropped_the_update(owner, set_to_none):
    model = torch.nn.Sequential(collection(MIXED), torch.nn.Identity())
    optimizer, batch = optim.Adam(model.parameters()), batch_for(model[0])
    optim.update_in_backward(model[0], optimizer)
    zero_grad = (model if owner == "model" else optimizer).zero_grad
    model[0](*batch).sum().backward()
    with pytest.raises(RuntimeError, match=r"weight_16 .* cannot undo the update"):
        zero_grad(set_to_none)
    for _ in range(2):
        zero_grad(set_to_none)
        model[0](*batch).sum().backward()
        model[1].zero_grad()
        optim.SGD(Model().parameters()).zero_grad()
        optimizer.step()
        zero_grad(set_to_none)
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


@wiring
def test_under_a_scaler_zero_grad_drops_the_update():
    model, optimizer, _ = attached(scaler=(scaler := torch.amp.GradScaler("cpu")))
    before = snapshot(model, optimizer)
    scaler.scale(model(IDS)).backward()
    model.zero_grad()
    optimizer.step()
    assert_identical(snapshot(model, optimizer), before)


@wiring
def test_other_gradients_can_be_asked_for_without_an_update():
    model, optimizer, _ = attached()
    before, weights = snapshot(model, optimizer), exact(2, 3).requires_grad_()
    torch.autograd.grad(model.tables(IDS, None, weights).sum(), weights)
    model.tables(IDS, None, weights).sum().backward(inputs=[weights])
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad asks"):
        torch.autograd.grad(model(IDS), model.tables.weight_32)
    assert_identical(snapshot(model, optimizer), before)
    checkpoint(model, IDS, use_reentrant=False).backward()
    assert optimizer.state[model.tables.weight_32]["step"] == 1


@wiring
def test_what_would_train_differently_raises():
    model, optimizer, _ = attached()
    table = model.tables.weight_32
    for clip in (optim.clip_grad_norm_, optim.clip_grad_value_):
        with pytest.raises(RuntimeError, match="clipping needs its gradient"):
            clip(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="by another optimizer"):
        optim.SGD(model.parameters()).step()
    model(IDS).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="lr changed between"):
        optimizer.step()
    model(IDS).backward()
    table.grad = torch.ones_like(table)
    with pytest.raises(RuntimeError, match="would update it again"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="already has a gradient"):
        model(IDS).backward()


@wiring
def test_bad_arguments():
    model, optimizer, _ = attached()
    other = Model()
    for arguments, error, match in [
        ((model, optimizer), ValueError, "already updated"),
        ((other, optimizer), ValueError, "trains no table"),
        ((other, torch.optim.SGD(other.parameters())), TypeError, "one of paddle_ops.optim"),
        ((other, optim.Adam(other.parameters(), amsgrad=True)), NotImplementedError, "amsgrad"),
        ((other.parameters(), optimizer), TypeError, "must be a torch.nn.Module"),
    ]:
        with pytest.raises(error, match=match):
            optim.update_in_backward(*arguments)


@wiring
@pytest.mark.parametrize("how", ["removed", "optimizer dropped", "copied"])
def test_ordinary_gradients_return(how):
    model, optimizer, handle = attached()
    if how == "copied":
        model = copy.deepcopy(model)
    loss, before = model(IDS), model.tables.weight_32.clone()
    if how == "removed":
        handle.remove()
        handle.remove()
    elif how == "optimizer dropped":
        del optimizer
        gc.collect()
    loss.backward()
    assert model.tables.weight_32.grad._nnz() == 4 and torch.equal(model.tables.weight_32, before)


@wiring
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_named_scaler_skips_the_same_steps(is_enabled, device):
    start, results = Model().to(device), []
    for in_backward in (True, False):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(device, enabled=is_enabled)
        optimizer = optim.Adam(model.parameters(), lr=0.1, eps=0.1)
        if in_backward:
            optim.update_in_backward(model, optimizer, scaler=scaler)
        overflows = [(1, 1), (torch.inf, 1), (1, 1), (1, torch.inf), (1, 1)]
        for in_tables, in_dense in overflows[:: 1 if is_enabled else 2]:
            optimizer.zero_grad()
            loss = model.tables(IDS.to(device)).sum() * in_tables + model.top.bias * in_dense
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            optim.clip_grad_norm_(model.top.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        results.append((*snapshot(model, optimizer), scaler.get_scale()))
    torch.testing.assert_close(*results)
    assert results[0][1][0]["step"] == 3


@wiring
def test_under_a_scaler_gradients_cannot_accumulate_but_need_no_zeroing():
    layer, scaler = collection(ALIKE), torch.amp.GradScaler("cpu")
    optimizer, before = optim.SGD(layer.parameters(), lr=1), layer.table(0).clone()
    handle = optim.update_in_backward(layer, optimizer, scaler=scaler)
    for factor in (torch.inf, 1, 1):
        scaler.scale(layer(IDS).sum() * factor).backward()
        with pytest.raises(RuntimeError, match="second update"):
            scaler.scale(layer(IDS).sum()).backward()
        with pytest.raises(RuntimeError, match=r"waits for scaler\.step"):
            handle.remove()
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(layer.table(0)[6], before[6] - 4)


@wiring
def test_under_a_scaler_a_gradient_that_a_parameter_shares_is_unscaled_once():
    layer, bias = collection(ALIKE), torch.zeros(2 * 96, requires_grad=True)
    optimizer, scaler = optim.SGD([layer.weight_32, bias], lr=1), torch.amp.GradScaler("cpu")
    optim.update_in_backward(layer, optimizer, scaler=scaler)
    before, factors = layer.table(0).clone(), torch.ones(2, 96)
    scaler.scale(((layer(IDS) + bias.view(2, 96)) * factors).sum()).backward()
    scaler.step(optimizer)
    assert torch.equal(layer.table(0)[6], before[6] - 2)


@wiring
@pytest.mark.parametrize("swaps", [False, True])
def test_a_table_that_is_cast_later_is_still_updated(swaps, request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    layer = collection(ALIKE)
    optim.update_in_backward(layer, optimizer := optim.SGD(layer.parameters(), lr=1))
    before = layer.double().table(0).clone()
    layer(IDS).sum().backward()
    optimizer.step()
    assert torch.equal(layer.table(0)[6], before[6] - 2)


@wiring
@pytest.mark.parametrize("setting", ["momentum", "adagrad", "adamw", "rmsprop"])
def test_a_step_takes_one_entry_for_any_number_of_tables(setting):
    layer = collection({"num_embeddings": [9] * 26, "embedding_dim": 8})
    optimizer, batch = ours(setting, layer.parameters(), lazy=False), batch_for(layer)
    update = f"{SETTINGS[setting][0].lower().removesuffix('w')}_step"

    def step():
        layer(*batch).sum().backward()
        optimizer.step()

    step()
    assert entries_of(optimizer.step) == {update: 1, "checked_indices": 1}
    optimizer.zero_grad()
    optim.update_in_backward(layer, optimizer)
    assert entries_of(step) == {"feature_pattern": 1, "spmm": 1, update: 1}


@wiring
def test_an_unnamed_scaler_raises_at_its_first_step():
    (model, optimizer, _), scaler = attached(), torch.amp.GradScaler("cpu")
    scaler.scale(model(IDS)).backward()
    with pytest.raises(RuntimeError, match="scaler=scaler"):
        scaler.step(optimizer)


@wiring
def test_copies_on_several_ranks_are_refused(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(lambda: (gc.collect(), dist.destroy_process_group()))
    model, optimizer, _ = attached()
    with pytest.raises(RuntimeError, match="would drift apart"):
        DistributedDataParallel(model)(IDS)
    TableSync(model, tables=[model.tables.weight_32])
    model(IDS).backward()
    with pytest.raises(RuntimeError, match="TableSync has no gradient"):
        optimizer.step()


@wiring
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", MODES)
def test_a_step_does_not_wait_for_the_gpu(mode):
    from tests.contract.test_cuda import waits_for_the_gpu

    def prepare():
        layer = collection(MIXED, mode, device="cuda")
        optimizer = optim.Adagrad(layer.parameters(), rowwise=True)
        optim.update_in_backward(layer, optimizer)
        *batch, weights = batch_for(layer, mode)
        weights = None if weights is None else weights.detach()
        return lambda: (layer(*batch, weights).sum().backward(), optimizer.step())

    assert not waits_for_the_gpu(prepare)


@wiring
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_update_follows_a_lookup_on_another_stream():
    layer, ids = collection(ALIKE, device="cuda"), IDS.cuda()
    optimizer, before = optim.SGD(layer.parameters(), lr=1), layer.table(0).clone()
    optim.update_in_backward(layer, optimizer)
    earlier_graph = layer(ids)  # Keeps the table's node, and with it the default stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = (layer(ids) * 3).sum()
        torch.cuda._sleep(100_000_000)
        loss.backward()
    torch.cuda.synchronize()
    assert earlier_graph.grad_fn and torch.equal(layer.table(0)[6], before[6] - 6)
