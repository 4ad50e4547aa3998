"""One check: a public name, our call, and the same in plain PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops.check.sample import Sample

Route = Callable[[Sample], Any]  # Returns a tensor, or a tuple of them.
# For half precision, a few roundings. For the others, the error of long sums.
TOLERANCES = {torch.float32: 3e-5, torch.float64: 1e-10, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Case(NamedTuple):
    name: str  # The public name, then what sets this case apart.
    ours: Route
    plain: Route
    tolerances: dict[torch.dtype, float] = TOLERANCES


def accumulated(name: str, call: Callable[..., Any]) -> Route:
    """Has `call` add its result to a copy of the input `name`, through `out=`."""

    @torch.no_grad()
    def route(s: Sample) -> Tensor:
        out = getattr(s, name).clone()
        call(s, out=out, accumulate=True)
        return out

    return route


def added(name: str, route: Route) -> Route:
    return lambda s: (getattr(s, name) + route(s)).detach()
