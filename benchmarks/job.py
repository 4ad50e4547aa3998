"""What a family describes: jobs, and the routes that do them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Route = Callable[[], Any]
OURS = "ours"


@dataclass(frozen=True)
class Setup:
    device: str
    data: Path | None = None  # A folder of real matrices.
    only: re.Pattern[str] | None = None  # The names of the jobs to run.
    without: re.Pattern[str] | None = None  # The names of the peers to leave out.
    quick: bool = False  # Fewer and shorter turns, on the same jobs.

    def wants(self, *names: str) -> bool:
        """Lets a family skip the costly preparation of jobs that will not run."""
        return self.only is None or any(map(self.only.search, names))

    def wants_peer(self, name: str) -> bool:
        return self.without is None or not self.without.search(name)

    def size(self, cpu: int, cuda: int) -> int:
        return cuda if self.device == "cuda" else cpu

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32, grad: bool = False) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=grad)


@dataclass(frozen=True)
class Job:
    group: str
    case: str
    ours: Route
    # Stock routes. The fastest gives the speed-up.
    peers: dict[str, Route] = field(default_factory=dict)
    # Routes that show a cost rather than compete: a smaller input, a bare kernel.
    baselines: dict[str, Route] = field(default_factory=dict)
    # The fewest bytes that the job must move.
    traffic: int | None = None
    # How to bring a route's result into the form of ours, or None if it computes something else.
    readers: dict[str, Callable[[Any], Any] | None] = field(default_factory=dict)
    measures_memory: bool = False

    @property
    def name(self) -> str:
        return f"{self.group} {self.case}"

    @property
    def routes(self) -> dict[str, Route]:
        return {OURS: self.ours, **self.peers, **self.baselines}


@cache  # So that a run names each missing peer once.
def installed(module: str) -> bool:
    if not (found := find_spec(module) is not None):
        print(f"Leaving out the peer {module}, which is not installed")
    return found


def compiled(route: Route) -> Route:
    """`torch.compile` for one job's shapes, and an error rather than a fall back to eager."""
    # Jobs share their functions' code, for which Dynamo keeps only a few compilations.
    torch.compiler.reset()
    return torch.compile(route, fullgraph=True, dynamic=False)


def with_backward(forward: Route, inputs: Sequence[Tensor], grad: Tensor) -> Route:
    """A route that returns the result of `forward`, then the gradients of `inputs`."""

    def route() -> tuple[Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, inputs, grad)

    return route


def each_with_backward(
    forwards: dict[str, Route], inputs: Sequence[Tensor], grad: Tensor
) -> dict[str, Route]:
    return {name: with_backward(forward, inputs, grad) for name, forward in forwards.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def first_results(job: Job) -> tuple[dict[str, Any], dict[str, str]]:
    """Calls each route once. Returns the results, and the errors of peers that refuse the job."""
    results, refusals = {}, {}
    for name, route in job.routes.items():
        try:
            results[name] = route()
        except Exception as error:
            if name not in job.peers:
                raise
            refusals[name] = first_line(error)
    if job.peers and len(refusals) == len(job.peers):
        raise RuntimeError(f"no peer can do {job.name}: {refusals}")
    return results, refusals
