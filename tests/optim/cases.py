"""Optimizer settings and gradients for the tests of this folder."""

import torch

from paddle_ops import optim
from tests.support import exact

# A large eps shows where it is added, and keeps the quotients well conditioned.
SETTINGS = {
    "sgd": ("SGD", {}),
    "sgd-decay": ("SGD", {"weight_decay": 0.25, "maximize": True}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.25}),
    "adagrad": ("Adagrad", {"eps": 0.01, "lr_decay": 0.5, "initial_accumulator_value": 0.1}),
    "adagrad-decay": ("Adagrad", {"eps": 0.01, "weight_decay": 0.25, "maximize": True}),
    "adam": ("Adam", {"eps": 0.01, "betas": (0.8, 0.9)}),
    "adam-decay": ("Adam", {"eps": 0.01, "weight_decay": 0.25, "maximize": True}),
    "adamw": ("AdamW", {"eps": 0.01, "weight_decay": 0.25}),
    "rmsprop": ("RMSprop", {"eps": 0.01, "alpha": 0.8}),
    "rmsprop-centered": (
        "RMSprop",
        {"eps": 0.01, "alpha": 0.8, "centered": True, "momentum": 0.5, "weight_decay": 0.25},
    ),
}
STATEFUL = ["momentum", "adagrad", "adam", "adamw", "rmsprop-centered"]


def ours(setting, params, **options):
    name, defaults = SETTINGS[setting]
    return getattr(optim, name)(params, **{"lr": 0.1} | defaults | options)


def stock(setting, params, **options):
    name, defaults = SETTINGS[setting]
    return getattr(torch.optim, name)(params, **{"lr": 0.1} | defaults | options)


def parameter(*shape, dtype=torch.float32, device="cpu"):
    return exact(*shape, dtype=dtype, device=device).requires_grad_()


def copy_of(param, *to):
    return param.detach().to(*to, copy=True).requires_grad_()


def set_rows(param, rows, values=None):
    """Gives `param` a sparse gradient, unchecked. Returns it dense, in float64 on the CPU."""
    rows = torch.as_tensor(rows, dtype=torch.int64)
    values = exact(len(rows), *param.shape[1:]) / 8 if values is None else torch.as_tensor(values)
    param.grad = torch.sparse_coo_tensor(
        rows[None].to(param.device), values.to(param), param.shape, check_invariants=False
    )
    inside = (rows >= 0) & (rows < len(param))
    dense = torch.zeros(param.shape, dtype=torch.float64)
    return dense.index_add_(0, rows[inside], values[inside].double())


def buffers(optimizer, param):
    return {k: v for k, v in optimizer.state[param].items() if k not in ("step", "roundings")}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
