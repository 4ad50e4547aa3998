"""The optimizers as stand-ins for torch's."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch

from paddle_ops import optim
from tests.optim.cases import (
    SETTINGS,
    STATEFUL,
    assert_identical,
    buffers,
    copy_of,
    ours,
    parameter,
    set_rows,
    stock,
)
from tests.support import assert_near, exact

pytestmark = pytest.mark.wiring


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("setting", SETTINGS)
def test_dense_gradients_get_torchs_bits(setting, options, device):
    if "rmsprop" in setting and "fused" in options:
        options = {"foreach": False}  # torch has no fused RMSprop.
    device = "cpu" if "adagrad" in setting else device  # Older torch fuses it only there.
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    params = [parameter(3, 5, dtype=dtype, device=device) for dtype in dtypes]
    twins = [copy_of(p, torch.promote_types(p.dtype, torch.float32)) for p in params]
    table, unused = parameter(4, 2, device=device), parameter(2, device=device)
    optimizer = ours(setting, [table, *params, unused], **options)
    reference = stock(setting, twins, **options)
    for _ in range(3):
        set_rows(table, [1, 1])
        for param, twin in zip(params, twins):
            twin.data.copy_(param.detach())
            twin.grad = exact(3, 5).to(twin)
            param.grad = twin.grad.to(param, copy=True)
        optimizer.step()
        reference.step()
        for param, twin in zip(params, twins):
            assert_identical(param, twin.to(param))
            assert_identical(optimizer.state[param], reference.state[twin])


@pytest.mark.parametrize("setting", STATEFUL)
def test_groups_scheduler_and_changing_gradient_kinds(setting, device):
    params = [parameter(4, 3, dtype=torch.float64, device=device) for _ in range(3)]
    twins = [copy_of(param, "cpu") for param in params]
    options = [{}, {"weight_decay": 0.5}, {"lr": torch.tensor(0.25, dtype=torch.float64)}]
    groups = [{"params": [p]} | o for p, o in zip(params + twins, options + deepcopy(options))]
    optimizer, reference = ours(setting, groups[:1], lazy=False), stock(setting, groups[3:])
    for group in groups[1:3]:
        optimizer.add_param_group(group)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, reference)]
    for step in range(4):
        for index, (param, twin) in enumerate(zip(params, twins)):
            twin.grad = set_rows(param, [step, 0, 0])
            if (step + index) % 2:
                param.grad = param.grad.to_dense()
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    for param, twin in zip(params, twins):
        assert_near(param, twin)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"])
def test_arguments_are_torchs(name):
    kind, torch_kind = getattr(optim, name), getattr(torch.optim, name)
    optimizer = kind([parameter(2)], 0.5)
    assert isinstance(optimizer, torch_kind)
    assert torch_kind([parameter(2)], 0.5).defaults.items() <= optimizer.defaults.items()
    assert optimizer.param_groups[0]["lazy"] == name.startswith("Ada")
    with pytest.raises(ValueError, match="Invalid learning rate"):
        kind([parameter(2)], lr=-1)
    with pytest.raises(ValueError, match="empty parameter list"):
        kind([])
    with pytest.raises(TypeError, match="seed must be an int"):
        kind([parameter(2)], seed=0.5)


@pytest.mark.parametrize("setting", STATEFUL)
def test_closure_and_hooks_run_once(setting):
    stock(setting, [parameter(1)])  # This wraps torch's own step in the hooks.
    table, scale, calls = parameter(3, 2), parameter(2), []
    optimizer = ours(setting, [table, scale])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        (torch.embedding(table, torch.tensor([1]), sparse=True) * scale).sum().backward()
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    assert calls == ["before", "closure", "after"]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused, device):
    table, bias = torch.zeros(3, 1, device=device), torch.zeros(1, device=device)
    optimizer = optim.SGD([table.requires_grad_(), bias.requires_grad_()], lr=1, fused=fused)
    scaler, ids = torch.amp.GradScaler(device), torch.tensor([2, 0, 2], device=device)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((torch.embedding(table, ids, sparse=True) * factor + bias).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (table.flatten().tolist(), bias.item()) == ([-1, 0, -2], -3)


@pytest.mark.parametrize("option", ["amsgrad", "differentiable", "capturable"])
def test_unsupported_options_change_nothing(option):
    dense, table = torch.ones(2), torch.ones(3, 2)
    optimizer = optim.Adam([dense, table], **{option: True})
    dense.grad = torch.ones(2)
    set_rows(table, [1])
    with pytest.raises(NotImplementedError, match=option):
        optimizer.step()
    assert (dense == 1).all() and (table == 1).all() and not optimizer.state


def test_dense_amsgrad_and_complex_parameters_go_to_torch():
    for setting, options in [("adam", {"amsgrad": True}), ("adagrad", {})]:
        param = torch.randn(3, dtype=torch.complex64)
        twin = param.clone()
        param.grad = twin.grad = torch.randn_like(param)
        ours(setting, [param], **options).step()
        stock(setting, [twin], **options).step()
        assert_identical(param, twin)


def test_dense_step_is_differentiable():
    start = torch.tensor([1.0, 2.0], requires_grad=True)
    param = start.clone()
    param.grad = 3 * start
    optim.SGD([param], lr=0.5, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("setting", STATEFUL)
def test_state_follows_a_model_that_is_moved_and_cast(setting, steps_before, device):
    model = torch.nn.ParameterList([exact(3, 2), exact(3, 2)])
    twins = [copy_of(param, torch.float64) for param in model]
    optimizer, reference = ours(setting, model.parameters(), lazy=False), stock(setting, twins)
    for step in range(3):
        if step == steps_before:
            model.to(device, torch.float64)
        for param, twin in zip(model, twins):
            twin.grad = set_rows(param, [step, 0])
        model[1].grad = model[1].grad.to_dense()
        optimizer.step()
        reference.step()
        optimizer.zero_grad()
    for param, twin in zip(model, twins):
        assert_near(param.float(), twin)
        assert {buffer.dtype for buffer in buffers(optimizer, param).values()} == {torch.float64}


def test_gradient_with_two_sparse_dimensions(device):
    param = torch.zeros(4, 3, 2, device=device)
    optimizer = optim.SGD([param], lr=1, lazy=True)

    def step(indices):
        values = torch.ones(3, 2)
        grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        param.grad = grad.to(device)
        optimizer.step()

    with pytest.raises(IndexError, match="3"):
        step([[3, 0, 3], [1, 3, 1]])
    step([[3, 0, 3], [1, 2, 1]])
    assert_identical(param, -param.grad.to_dense())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("repeats", [0, 100_003])
def test_half_gradient_with_two_sparse_dimensions_adds_up_in_float32(dtype, repeats, device):
    param = torch.zeros(3, 2, dtype=dtype, device=device)
    indices = [[2] * repeats + [0, 2], [1] * repeats + [1, 0]]
    values = torch.tensor([1] * repeats + [0.5, -torch.inf], dtype=dtype)
    grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True)
    param.grad = grad.to(device)
    optimizer = optim.SGD([param], lr=1, momentum=0.5)
    optimizer.step()
    velocity = optimizer.state[param]["momentum_buffer"]
    assert velocity.tolist() == [[0, 0.5], [0, 0], [-torch.inf, repeats]]


def test_step_keeps_the_gradient_and_invalidates_saved_tables():
    table = parameter(3, 2)
    optimizer, loss = optim.Adam([table]), table.square().sum()
    dense = set_rows(table, [2, 0, 2])
    optimizer.step()
    assert_identical(table.grad.to_dense().double(), dense)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    before = table.detach().clone()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_identical(table, before)


def test_momentum_does_not_grow():
    table = parameter(100, 2)
    optimizer = optim.SGD([table], momentum=0.9)
    for _ in range(1000):
        set_rows(table, torch.randint(100, (48,)))
        optimizer.step()
    (buffer,) = buffers(optimizer, table).values()
    assert buffer.layout == torch.strided and buffer.shape == (100, 2)


def test_rowwise_adagrad_never_allocates_full_state():
    terabytes = torch.zeros(()).expand(4, 2**45)
    assert optim.Adagrad([terabytes], rowwise=True).state[terabytes]["sum"].shape == (4,)


def test_rowwise_adagrad_of_vectors_and_scalars_is_plain_adagrad():
    for shape in [(5,), ()]:
        param, twin = torch.ones(shape), torch.ones(shape)
        param.grad = twin.grad = torch.randn(shape)
        ours("adagrad", [param], rowwise=True).step()
        stock("adagrad", [twin]).step()
        assert_identical(param, twin)


def test_step_inside_a_compiled_function():
    table, bias = torch.zeros(3, 1), torch.zeros(1)
    optimizer = optim.SGD([table, bias], lr=1)
    set_rows(table, [2, 2], [[1.0], [2.0]])
    bias.grad = torch.ones(1)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert (table.flatten().tolist(), bias.item()) == ([0, 0, -3], -1)


def test_import_does_not_load_the_compiler():
    code = "import sys, paddle_ops; paddle_ops.optim; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
