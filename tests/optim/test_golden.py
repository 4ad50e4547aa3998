import math

import pytest
import torch

from paddle_ops import optim
from tests.optim.cases import copy_of, set_rows
from tests.support import golden_cases


def assert_golden(actual, expected, float32_tolerance=5e-6):
    tolerance = float32_tolerance if expected.dtype == torch.float32 else 1e-11
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=tolerance, atol=tolerance)


def replay(case, device, kind, options, states, tolerance=5e-6, at_step=lambda step: {}):
    param = copy_of(case["param"], device)
    optimizer = kind([param], lr=case["lr"], **options)
    for step in (1, 2, 3):
        optimizer.param_groups[0].update(at_step(step))
        set_rows(param, case[f"step{step}_rows"], case[f"step{step}_values"])
        optimizer.step()
        assert_golden(param, case[f"step{step}_param"], tolerance)
        for name, paddle_name in states.items():
            expected = case[f"step{step}_{paddle_name}"]
            assert_golden(optimizer.state[param][name], expected, tolerance)


@pytest.mark.parametrize("case", golden_cases("sgd"))
def test_sgd(case, device):
    replay(case, device, optim.SGD, {}, {})


@pytest.mark.parametrize("case", golden_cases("momentum"))
def test_momentum(case, device):
    options = {"momentum": case["mu"], "nesterov": case["use_nesterov"]}
    replay(case, device, optim.SGD, options, {"momentum_buffer": "velocity"})


@pytest.mark.parametrize("case", golden_cases("adagrad"))
def test_adagrad(case, device):
    replay(case, device, optim.Adagrad, {"eps": case["epsilon"]}, {"sum": "moment"})


@pytest.mark.parametrize("case", golden_cases("adam"))
def test_adam(case, device):
    def paddle_epsilon(step):
        return {"eps": case["epsilon"] / math.sqrt(1 - case["beta2"] ** step)}

    options = {"betas": (case["beta1"], case["beta2"]), "lazy": case["lazy_mode"]}
    states = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
    replay(case, device, optim.Adam, options, states, 2e-5, paddle_epsilon)


@pytest.mark.parametrize("case", golden_cases("rmsprop"))
def test_rmsprop(case, device):
    options = {"alpha": case["decay"], "eps": case["epsilon"], "paddle_formula": True}
    options |= {"momentum": case["momentum"], "centered": case["centered"]}
    states = {"square_avg": "mean_square"}
    states |= {"grad_avg": "mean_grad"} if case["centered"] else {}
    states |= {"momentum_buffer": "moment"} if case["momentum"] else {}
    replay(case, device, optim.RMSprop, options, states)


@pytest.mark.parametrize("case", golden_cases("clip_by_norm"))
def test_clip_by_norm(case, device):
    param = torch.zeros(case["height"], case["values"].shape[1], device=device)
    set_rows(param, case["rows"], case["values"])
    optim.clip_grad_norm_(param, case["max_norm"])
    rows, order = case["out_rows"].sort()
    assert param.grad.indices().tolist() == [rows.tolist()]
    assert_golden(param.grad.values(), case["out_values"][order])
