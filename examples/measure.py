"""Time and peak memory of a call, on the CPU or CUDA."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._C._profiler import _EventType

Call = Callable[[], object]
Device = torch.device | str


def _seconds(call: Call, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    begin = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - begin


def median_seconds(calls: Mapping[str, Call], device: Device, rounds: int = 5) -> dict[str, float]:
    """The median time of each call, after one untimed round.

    The calls take turns, so that a slow spell of the machine falls on all of them alike.

    >>> list(median_seconds({"ones": lambda: torch.ones(8)}, "cpu"))
    ['ones']
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            times[name].append(_seconds(call, torch.device(device)))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _memory_events(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.tag == _EventType.Allocation and event.extra_fields.device.type == "cpu":
            yield event
        yield from _memory_events(event.children)


def _peak_cpu_bytes(call: Call) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = _memory_events(profile.kineto_results.experimental_event_tree())
    # Blocks are matched by address: torch also reports releases of those from earlier profiles.
    sizes: dict[int, int] = {}
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        address, size = event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)
        held += size - sizes.get(address, 0)
        sizes[address] = size
        peak = max(peak, held)
    return peak


def peak_bytes(call: Call, device: Device) -> int:
    """The most memory that `call` holds at once from torch's allocator, beyond what existed.

    Run the call once beforehand to leave out what it builds only once, such as optimizer state.
    What a kernel or a library takes directly from malloc is not seen.

    >>> peak_bytes(lambda: torch.empty(1000), "cpu")
    4000
    """
    if torch.device(device).type == "cpu":
        return _peak_cpu_bytes(call)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before
