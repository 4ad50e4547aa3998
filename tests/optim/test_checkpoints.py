import io
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from paddle_ops import optim
from tests.optim.cases import (
    STATEFUL,
    assert_identical,
    buffers,
    copy_of,
    ours,
    parameter,
    set_rows,
    stock,
)
from tests.support import DTYPES, assert_near, exact

pytestmark = pytest.mark.wiring


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file)


def train(optimizer, seed, dense_from=1):
    """Parameters from `dense_from` on get dense gradients."""
    torch.manual_seed(seed)
    for _ in range(2):
        for index, param in enumerate(optimizer.param_groups[0]["params"]):
            set_rows(param, torch.randint(len(param), (4,)))
            if index >= dense_from:
                param.grad = param.grad.to_dense()
        optimizer.step()


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        *[(setting, {}) for setting in STATEFUL],
        ("adagrad", {"rowwise": True}),
        ("adam", {"fused": True}),
        ("sgd", {"stochastic_rounding": True, "seed": 5}),
        ("adam", {"stochastic_rounding": True, "lazy": False}),
    ],
    ids=str,
)
def test_resuming_gives_the_same_bits(setting, options, device):
    for dtype in DTYPES:
        params = [parameter(6, 8, dtype=dtype, device=device) for _ in range(2)]
        optimizer = ours(setting, params, **options)
        train(optimizer, seed=1)
        resumed = ours(setting, [copy_of(param, device) for param in params], lr=9.0)
        resumed.load_state_dict(saved(optimizer))
        others = resumed, deepcopy(optimizer)
        train(optimizer, seed=2)
        for other in others:
            train(other, seed=2)
            assert_identical(other.param_groups[0]["params"], params)
            assert_identical(other.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("setting", [*STATEFUL, "SparseAdam"])
def test_torchs_checkpoint_continues(setting, device):
    twin = parameter(6, 3, dtype=torch.float64)
    if is_sparse_adam := setting == "SparseAdam":
        setting, reference = "adam", torch.optim.SparseAdam([twin], lr=0.2, eps=1e-30)
    else:
        reference = stock(setting, [twin], lr=0.2)
    dense_from = int(is_sparse_adam or setting in ("momentum", "adagrad"))
    train(reference, 1, dense_from)
    param = copy_of(twin, device)
    optimizer = ours(setting, [param], lazy=is_sparse_adam)
    optimizer.load_state_dict(saved(reference))
    train(reference, 2, dense_from)
    train(optimizer, 2)
    assert_near(param, twin)
    assert not any(buffer.is_sparse for buffer in buffers(optimizer, param).values())


@pytest.mark.parametrize("setting", STATEFUL)
def test_torch_continues_our_checkpoint(setting):
    param = parameter(6, 3, dtype=torch.float64)
    optimizer = ours(setting, [param], lazy=False)
    train(optimizer, 1)
    twin = copy_of(param, "cpu")
    reference = stock(setting, [twin])
    reference.load_state_dict(saved(optimizer))
    train(optimizer, 2)
    train(reference, 2, dense_from=0)
    assert_near(param, twin)


def test_half_sums_of_torch_become_rowwise_float32():
    param = parameter(6, 4, dtype=torch.bfloat16)
    reference, optimizer = stock("adagrad", [param]), ours("adagrad", [param], rowwise=True)
    train(reference, 1, dense_from=0)
    optimizer.load_state_dict(saved(reference))
    assert_identical(optimizer.state[param]["sum"], reference.state[param]["sum"].float().mean(1))


def test_load_hooks_see_whole_state_and_the_checkpoint_is_kept():
    param, seen = parameter(6, 2, dtype=torch.float16), []
    optimizer = ours("adagrad", [param])
    checkpoint = saved(optimizer)
    replaced = {0: {"step": torch.tensor(3.0), "sum": torch.full((6, 2), 1e-12)}}
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state | {"state": replaced})
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.state[param]["sum"]))
    optimizer.load_state_dict(checkpoint)
    assert_identical(seen, [replaced[0]["sum"]])


def test_wrong_checkpoint_changes_nothing():
    optimizer = optim.Adam([parameter(6, 2)])
    train(optimizer, 1)
    before = saved(optimizer)
    for other, message in [
        (optim.Adam([parameter(7, 2)], lr=1), r"exp_avg has shape \[7, 2\], expected \[6, 2\]"),
        (optim.Adagrad([parameter(6, 2)]), "no exp_avg, so it is not one of Adam"),
        (optim.SGD([parameter(6, 2)]), "SGD's option dampening, so it is not one of Adam"),
        (optim.Adam([parameter(6, 2), parameter(6, 2)]), "doesn't match the size"),
    ]:
        train(other, 1)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved(other))
        assert_identical(saved(optimizer)["state"], before["state"])
        assert saved(optimizer)["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("other", [optim.Adam, optim.Adagrad])
def test_sgd_refuses_another_optimizers_checkpoint(other):
    source, optimizer = other([parameter(6, 2)]), optim.SGD([parameter(6, 2)], lr=0.5)
    train(source, 1)
    with pytest.raises(ValueError, match=f"{other.__name__}'s option .* not one of SGD"):
        optimizer.load_state_dict(saved(source))
    assert optimizer.param_groups[0]["lr"] == 0.5 and not optimizer.state


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adam, optim.SGD])
def test_a_distributed_checkpoint_resumes_stochastic_rounding(kind, tmp_path):
    models = [torch.nn.Embedding(6, 64, dtype=torch.bfloat16) for _ in range(2)]
    first, resumed = (kind(m.parameters(), lr=0.01, stochastic_rounding=True) for m in models)
    train(first, 1)
    dcp.save(get_optimizer_state_dict(models[0], first), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(models[1], resumed)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], resumed, state)
    models[1].load_state_dict(models[0].state_dict())
    train(first, 2)
    train(resumed, 2)
    assert_identical(models[1].weight, models[0].weight)


@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dense_dtype", [torch.float32, torch.bfloat16])
def test_plain_sgd_takes_its_distributed_state_dict_back(table_dtype, dense_dtype):
    model = torch.nn.ParameterList([exact(6, 64, dtype=d) for d in (table_dtype, dense_dtype)])
    optimizer = optim.SGD(model.parameters(), lr=0.01, stochastic_rounding=True)
    train(optimizer, 1)
    twin = deepcopy(model)
    resumed = optim.SGD(twin.parameters(), lr=9.0)
    set_optimizer_state_dict(twin, resumed, get_optimizer_state_dict(model, optimizer))
    train(optimizer, 2)
    train(resumed, 2)
    assert_identical(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("setting", STATEFUL)
def test_a_loaded_optimizer_shares_no_state_with_its_source(setting):
    source, loaded = (ours(setting, [parameter(6, 2), parameter(6, 2)]) for _ in range(2))
    train(source, 1)
    before = saved(source)
    loaded.load_state_dict(source.state_dict())
    train(loaded, 2)
    assert_identical(source.state_dict()["state"], before["state"])


def test_loading_its_own_state_takes_no_second_copy():
    param = parameter(6, 2)
    optimizer = optim.Adagrad([param])
    sums = optimizer.state[param]["sum"]
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param]["sum"] is sums
