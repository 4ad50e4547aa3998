import pytest
import torch

from paddle_ops import optim
from tests.optim.cases import STATEFUL, assert_identical, copy_of, ours, parameter, set_rows

SPACING = 2**-7  # Of bfloat16 between 1 and 2.


def ones(device, width=64):
    return torch.ones(64, width, dtype=torch.bfloat16, device=device)


def raise_by(share, params, steps=1, is_sparse=True, **options):
    optimizer = optim.SGD(params, lr=share * SPACING, stochastic_rounding=True, **options)
    for param in params:
        set_rows(param, range(len(param)), -torch.ones(param.shape))
        param.grad = param.grad if is_sparse else param.grad.to_dense()
    for _ in range(steps):
        optimizer.step()
    return [(param.double() - 1) / SPACING for param in params]


@pytest.mark.parametrize("width", [64, 67])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_small_updates_add_up(width, is_sparse, device):
    (moved,) = raise_by(1 / 4, [ones(device, width)], 8, is_sparse)
    # Binomial(8, 1/4) only if the noise is fresh at each step. The bounds are 5 standard errors.
    assert moved.mean().item() == pytest.approx(2, abs=0.1)
    assert moved.var().item() == pytest.approx(1.5, abs=0.17)
    assert moved.mean(0).std() < 0.25 and moved.mean(1).std() < 0.25


def test_noise_depends_on_seed_and_parameter(device):
    first, second = raise_by(1 / 2, [ones(device), ones(device)])
    assert_identical(raise_by(1 / 2, [ones(device)], is_sparse=False)[0], first)
    for other in (second, *raise_by(1 / 2, [ones(device)], seed=1)):
        assert (other == first).double().mean().item() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("setting", STATEFUL)
def test_result_is_a_neighbour_of_the_exact_one(setting, device):
    param = parameter(16, 24, dtype=torch.bfloat16, device=device)
    wide = copy_of(param, torch.float32)
    set_rows(wide, range(16), set_rows(param, range(16)))
    ours(setting, [param, wide], stochastic_rounding=True).step()
    toward_zero = wide.detach().view(torch.int32) >> 16
    assert set((param.detach().view(torch.int16) - toward_zero).flatten().tolist()) == {0, 1}


def test_exact_and_non_finite_values_stay(device):
    values = torch.tensor([[0, -1.5, torch.inf, -torch.inf, torch.nan]] * 8).bfloat16().to(device)
    param = values.clone()
    raise_by(0, [param], steps=3)
    torch.testing.assert_close(param, values, rtol=0, atol=0, equal_nan=True)


def test_scalar_parameter(device):
    param = torch.ones((), dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optim.SGD([param], lr=0.25, momentum=0.5, stochastic_rounding=True).step()
    assert param.item() == 0.75
