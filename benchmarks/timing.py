"""Times the routes of a job in turns, so that a slow spell of the machine hits them all alike."""

import statistics
import time
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.job import OURS, Job, Route, Setup, first_results
from benchmarks.results import Result
from examples.measure import peak_bytes


class Pace(NamedTuple):
    turn_ms: float
    most_rounds: int
    seconds: float  # After MIN_ROUNDS, no round starts later than this.
    profiles: int


FULL, QUICK = Pace(20, 7, 1.5, 3), Pace(4, 5, 0.2, 1)
MIN_ROUNDS = 3
# Before these rounds, a peer leaves if its best time is this many times the best peer's.
HOPELESS = {0: 8.0, 1: 2.5}


def milliseconds(route: Route, device: str, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    begin = time.perf_counter()
    for _ in range(repeats):
        route()
    synchronize()
    return (time.perf_counter() - begin) * 1e3 / repeats


def copy_rate(setup: Setup) -> float:
    """Bytes read and written per millisecond by a copy too large for the caches."""
    source = torch.ones(setup.size(1 << 26, 1 << 28), device=setup.device)
    target = source.clone()
    times = [milliseconds(lambda: target.copy_(source), setup.device) for _ in range(7)]
    return 2 * source.nbytes / statistics.median(times)


def _median_times(
    routes: dict[str, Route], peers: list[str], device: str, pace: Pace
) -> dict[str, float]:
    def estimate(route: Route) -> float:
        """The best of a turn's worth of single calls, since one may be cold or interrupted."""
        calls = [milliseconds(route, device)]
        while sum(calls) < pace.turn_ms and len(calls) < 10:
            calls.append(milliseconds(route, device))
        return min(calls)

    best = {name: estimate(route) for name, route in routes.items()}
    times: dict[str, list[float]] = {name: [] for name in routes}
    deadline = time.perf_counter() + pace.seconds
    for turn in range(pace.most_rounds):
        if turn >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        if peers and turn in HOPELESS:
            limit = HOPELESS[turn] * min(best[name] for name in peers)
            routes = {k: f for k, f in routes.items() if k not in peers or best[k] <= limit}
        for name, route in routes.items():
            repeats = max(1, int(pace.turn_ms / best[name]))
            times[name].append(milliseconds(route, device, repeats))
            best[name] = min(best[name], times[name][-1])
    return {name: statistics.median(times[name] or [best[name]]) for name in times}


def launches(route: Route, profiles: int) -> list[tuple[str, float]]:
    """What one call runs on the GPU, from the profiled call whose total time is the median."""

    def profiled() -> list[tuple[str, float]]:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            route()
            torch.cuda.synchronize()
        on_gpu = (e for e in profiler.events() if e.device_type == DeviceType.CUDA)
        return [(e.name, e.device_time / 1e3) for e in on_gpu if not e.is_user_annotation]

    runs = sorted((profiled() for _ in range(profiles)), key=lambda run: sum(t for _, t in run))
    return runs[profiles // 2]


def measure(job: Job, setup: Setup, rate: float) -> Result:
    """`rate` is the machine's `copy_rate`."""
    device, pace = setup.device, QUICK if setup.quick else FULL
    refusals = first_results(job)[1]  # Also compiles, and fills the allocator's pools.
    routes = {name: route for name, route in job.routes.items() if name not in refusals}
    peers = [name for name in job.peers if name in routes]
    times = _median_times(routes, peers, device, pace)
    measured = routes if job.measures_memory else {}
    profiled = routes if device == "cuda" else {}
    return Result(
        group=job.group,
        case=job.case,
        ours=times.pop(OURS),
        peers={name: times.pop(name) for name in peers},
        baselines=times,
        floor=job.traffic / rate if job.traffic else None,
        peak_bytes={name: peak_bytes(route, device) for name, route in measured.items()},
        refusals=refusals,
        launches={name: launches(route, pace.profiles) for name, route in profiled.items()},
    )
