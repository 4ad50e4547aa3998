"""Counts what a call costs: entries into the compiled library, and CUDA launches."""

from collections import Counter

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tests.support import EMULATED

# Where the CUDA kernels run: on a GPU, or on the emulator's CPU tensors.
CUDA_KERNELS = "cpu" if EMULATED else "cuda"
needs_cuda_kernels = pytest.mark.skipif(
    not (EMULATED or torch.cuda.is_available()), reason="needs a GPU or the emulator"
)


def entries_of(call):
    with torch.autograd.profiler.profile() as profiler:
        call()
    prefix = "paddle_ops::_"
    names = (event.name for event in profiler.function_events)
    return Counter(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def launches_of(call):
    if EMULATED:
        from tools.cuda_on_cpu import launch_counts

        before = launch_counts()
        call()
        return (launch_counts() - before).total()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    on_gpu = (event.name for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return sum("paddle_ops" in name or "cub" in name for name in on_gpu)
