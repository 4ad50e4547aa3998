import pytest
import torch

from paddle_ops import optim
from tests.optim.cases import assert_identical, copy_of, parameter, set_rows
from tests.support import DTYPES, assert_near

pytestmark = pytest.mark.wiring


def mixed(dtype, device):
    """Sparse, empty, element-sparse, dense and missing gradients, and dense float64 twins."""
    params = [parameter(5, 3, dtype=dtype, device=device) for _ in range(5)]
    twins = [copy_of(param, "cpu", torch.float64) for param in params]
    for param, twin, rows in zip(params, twins, [[4, 0, 4, 4, 0], [], [1, 2], [0, 3]]):
        twin.grad = set_rows(param, rows)
    params[2].grad = params[2].grad.to_dense().to_sparse()
    params[3].grad = params[3].grad.to_dense()
    return params, twins


def assert_same_gradients(params, twins):
    assert [p.grad.is_sparse for p in params[:4]] == [True, True, True, False]
    assert params[4].grad is None
    for param, twin in zip(params[:4], twins):
        assert_near(param.grad.to_dense(), twin.grad)


@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
@pytest.mark.parametrize("max_norm", [0.1, 100])
def test_norm_equals_torch_on_dense_gradients(norm_type, max_norm, device):
    for dtype in DTYPES:
        params, twins = mixed(dtype, device)
        norm = optim.clip_grad_norm_(iter(params), max_norm, norm_type)
        assert norm.dtype == torch.promote_types(dtype, torch.float32)
        assert_near(norm, torch.nn.utils.clip_grad_norm_(twins, max_norm, norm_type))
        assert_same_gradients(params, twins)


@pytest.mark.parametrize("dtype", DTYPES)
def test_value_equals_torch_on_dense_gradients(dtype, device):
    params, twins = mixed(dtype, device)
    optim.clip_grad_value_(iter(params), 0.125)
    torch.nn.utils.clip_grad_value_(twins, 0.125)
    assert_same_gradients(params, twins)


def test_repeated_ids_count_as_their_sum(device):
    table = torch.nn.Embedding(5, 2, sparse=True, device=device)
    table(torch.tensor([0, 0, 3], device=device)).sum().backward()
    assert optim.clip_grad_norm_(table.parameters(), 1).item() == pytest.approx(10**0.5)
    assert_near(table.weight.grad.values(), torch.tensor([[2, 2], [1, 1]]) / 10**0.5)


def test_float16_sums_and_norms_do_not_overflow(device):
    table, dense = (parameter(4, 1, dtype=torch.float16, device=device) for _ in range(2))
    set_rows(table, [1] * 3, [[30_000.0]] * 3)
    dense.grad = torch.full_like(dense, 60_000)
    assert optim.clip_grad_norm_([table, dense], 150_000 / 4096).item() == pytest.approx(150_000)
    assert_near(table.grad.values(), torch.tensor([[90_000 / 4096]]))


def test_no_gradients_and_zero_gradients():
    param = parameter(3, 2)
    optim.clip_grad_value_(param, 1)
    assert optim.clip_grad_norm_(param, 1) == 0
    set_rows(param, [1], [[0.0, 0.0]])
    assert optim.clip_grad_norm_(param, 1) == 0
    assert param.grad.values().tolist() == [[0, 0]]


def test_errors_change_nothing():
    good, bad = params = parameter(3, 1), parameter(3, 1)
    before = set_rows(good, [1, 1], [[5.0], [6.0]])
    set_rows(bad, [0], [[torch.nan]])
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(params, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="norm_type is -1"):
        optim.clip_grad_norm_(params, 1, norm_type=-1)
    with pytest.raises(ValueError, match="clip_value is -1"):
        optim.clip_grad_value_(params, -1)
    set_rows(bad, [3])
    for clip in (optim.clip_grad_norm_, optim.clip_grad_value_):
        with pytest.raises(IndexError, match="3"):
            clip(params, 1)
    assert_identical(good.grad.to_dense().double(), before)


@pytest.mark.parametrize("clip", [optim.clip_grad_norm_, optim.clip_grad_value_])
def test_a_used_up_generator_warns_at_the_caller(clip):
    parameters = torch.nn.Linear(1, 1).parameters()
    optim.SGD(parameters)
    with pytest.warns(UserWarning, match="empty generator") as caught:
        clip(parameters, 1)
    assert caught[0].filename == __file__
