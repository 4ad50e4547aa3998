"""The fused kernels, against torch's dense optimizers in float64."""

import itertools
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
from tests.support import CHUNK, DTYPES, EMULATED, assert_near, exact, raises_in_kernel

# Row 3 is longer than a chunk, rows 5 and 6 coast after the first step, and row 7 is never named.
BATCHES = [[5, 0, 6, 0, *[3] * (CHUNK + 30), 8], [], [4, 3, 4, 1]]
WIDTHS = [80, 19]  # Whole registers, and a remainder.


def is_named(rows, param):
    named = torch.zeros(len(param), dtype=torch.bool)
    named[rows] = True
    return named.view(-1, *[1] * (param.dim() - 1))


def follow_torch(setting, param, lazy):
    """A lazy step is a dense one whose effect on the other rows is taken back."""
    twin = copy_of(param, "cpu", torch.float64)
    optimizer, reference = ours(setting, [param], lazy=lazy), stock(setting, [twin])
    for rows in BATCHES:
        twin.data.copy_(param.detach())
        before = deepcopy(buffers(reference, twin) | {"param": twin.detach()})
        twin.grad = set_rows(param, rows)
        optimizer.step()
        reference.step()
        actual = buffers(optimizer, param) | {"param": param}
        expected = buffers(reference, twin) | {"param": twin.detach()}
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            if lazy:
                value.copy_(torch.where(is_named(rows, twin), value, before.get(name, 0.0)))
            assert_near(actual[name], value)
    for buffer in buffers(optimizer, param).values():
        assert buffer.dtype == torch.promote_types(param.dtype, torch.float32)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("setting", SETTINGS)
def test_steps_follow_torch(setting, lazy, device):
    for dtype, width in itertools.product(DTYPES, WIDTHS):
        follow_torch(setting, parameter(9, width, dtype=dtype, device=device), lazy)


@pytest.mark.parametrize("setting", ["sgd", *STATEFUL])
def test_rows_of_any_number_of_whole_registers(setting, device):
    for dtype, width in itertools.product(DTYPES, [24, 48, 96, 192, 256]):
        table = exact(9, width + 3, dtype=dtype, device=device)[:, 1:-2]
        follow_torch(setting, table.requires_grad_(), lazy=True)


@pytest.mark.parametrize("setting", STATEFUL)
def test_shapes_and_strides(setting, device):
    tables = [exact(9, *row, device=device) for row in [(), (0,), (1,), (2, 3), (300,)]]
    tables += [exact(5, 9, device=device).T, exact(9, 20, device=device)[:, 1:17]]
    for table in tables:
        follow_torch(setting, table.requires_grad_(), lazy=False)


@pytest.mark.parametrize(("sign", "decay"), [(1, 0), (-1, 0.25)])
@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rowwise_adagrad(dtype, lazy, sign, decay, device):
    options = {"rowwise": True, "lazy": lazy, "maximize": sign < 0, "weight_decay": decay}
    for width in [*WIDTHS, 1, 256, 300]:
        param = parameter(9, width, dtype=dtype, device=device)
        optimizer = ours("adagrad-decay", [param], **options)
        sums = torch.zeros(9, dtype=torch.float64)
        for rows in [*BATCHES, None]:
            before = param.detach().cpu().double().clone()
            grad = sign * set_rows(param, range(9) if rows is None else rows) + decay * before
            if rows is None:
                param.grad = param.grad.to_dense()
            elif lazy:
                grad *= is_named(rows, param)
            optimizer.step()
            sums += grad.square().mean(1)
            assert_near(optimizer.state[param]["sum"], sums)
            assert_near(param, before - 0.1 * grad / (sums.sqrt()[:, None] + 0.01))


@pytest.mark.parametrize("setting", STATEFUL)
def test_lazy_steps_leave_other_rows_alone(setting, device):
    param = parameter(4, 3, device=device)
    optimizer = ours(setting, [param], lazy=True, weight_decay=0.5)
    set_rows(param, [0, 1, 2, 3])
    optimizer.step()
    param.data[2] = torch.inf
    for rows, others in [([3, 0], [1, 2]), ([], [0, 1, 2, 3])]:
        tensors = [param.detach(), *buffers(optimizer, param).values()]
        before = [x[others] for x in tensors]
        set_rows(param, rows)
        optimizer.step()
        assert_identical([x[others] for x in tensors], before)


def test_untouched_rows_of_a_tall_table_coast(device):
    param = parameter(700 if EMULATED else 20_000, 8, device=device)
    twin = copy_of(param, "cpu", torch.float64)
    optimizers = ours("adam", [param], lazy=False), stock("adam", [twin])
    for _ in range(2):
        twin.grad = set_rows(param, torch.randint(len(param), (len(param) // 4,)))
        for optimizer in optimizers:
            optimizer.step()
    assert_near(param, twin)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_float16_adam_gives_no_nan(is_sparse, device):
    param = torch.ones(1, 2, dtype=torch.float16, device=device)
    dense = set_rows(param, [0], [[0, 1e-3]])
    if not is_sparse:
        param.grad = dense.to(param)
    optim.Adam([param], lr=0.1).step()
    assert_identical(param, param.new_tensor([[1, 0.9]]))


def test_bfloat16_repeats_add_up(device):
    param = torch.zeros(2, 1, dtype=torch.bfloat16, device=device)
    set_rows(param, torch.ones(100_000), torch.ones(100_000, 1))
    optim.SGD([param], lr=1).step()
    assert param.tolist() == [[0], [-99_840]]


@pytest.mark.parametrize("setting", STATEFUL)
@pytest.mark.parametrize("row", [4, -1])
def test_bad_row_changes_nothing(setting, row):
    dense, good, bad = params = [parameter(4, 2) for _ in range(3)]
    optimizer = ours(setting, params)
    for _ in range(2):
        dense.grad = exact(4, 2)
        set_rows(good, [1])
        set_rows(bad, [0, row])
        before = deepcopy([[p.detach() for p in params], optimizer.state_dict()["state"]])
        with raises_in_kernel(IndexError, f"rows.*{row}"):
            optimizer.step()
        assert_identical([params, optimizer.state_dict()["state"]], before)
        set_rows(bad, [0])
        optimizer.step()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("setting", ["adam", "momentum"])
def test_any_thread_count_gives_the_same_bits(setting, width):
    count, threads, results = 300 if EMULATED else 30_000, torch.get_num_threads(), []
    rows, values = (torch.rand(count) ** 4 * 3000).long(), torch.randn(count, width)
    try:
        for team in (1, 3):
            torch.set_num_threads(team)
            param = torch.ones(3000, width, dtype=torch.bfloat16)
            optimizer = ours(setting, [param], stochastic_rounding=True)
            set_rows(param, rows, values)
            optimizer.step()
            results.append([param, buffers(optimizer, param)])
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)
