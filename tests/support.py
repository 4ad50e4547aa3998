"""Case generators and comparisons that all tests share."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

# Set when the CUDA kernels run on an emulator, with CPU tensors.
EMULATED = bool(os.environ.get("CUDA_ON_CPU"))
# A longer segment is reduced in parts: kChunk in csrc/core/segments.h.
CHUNK = 128 if EMULATED else 1024
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@contextmanager
def fill_new_memory(fills):
    """Has glibc fill what it allocates with 0xff, which reads as NaN or as -1."""
    mallopt, perturb = ctypes.CDLL(None).mallopt, -6
    mallopt(perturb, 0x100 * fills)
    try:
        yield
    finally:
        mallopt(perturb, 0)


def thinned(cases, keep_every):
    """All cases, or a regular sample of them on the slow emulator."""
    return list(cases)[:: keep_every if EMULATED else 1]


def exact(*shape, dtype=torch.float32, device="cpu"):
    """Multiples of 1/8 in [-2, 2]: float32 sums of them and of their products do not round."""
    return (torch.randint(-16, 17, shape) / 8).to(device, dtype)


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *lengths]).cumsum(0).to(device)


def assert_rounded_once(actual, expected):
    """For `exact` inputs: the result must be the float64 one, rounded to its dtype."""
    rounded = expected.detach().cpu().to(actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), rounded, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected):
    """Allows float32 or float64 arithmetic on numbers near 1, and one rounding to the dtype."""
    slack = 1e-11 if actual.dtype == torch.float64 else 5e-6
    rtol = slack + torch.finfo(actual.dtype).eps / 2
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=slack, equal_nan=True)


@contextmanager
def raises_in_kernel(error, match):
    """For what the CPU kernels raise and the CUDA kernels assert. Use with CPU tensors only."""
    expected = (RuntimeError, "device-side assertion.*paddle_ops") if EMULATED else (error, match)
    with pytest.raises(expected[0], match=expected[1]):
        yield


def golden_cases(name):
    """Paddle's recorded cases as pytest parameters: dicts of tensors and Python scalars."""
    cases = {}
    with np.load(Path(__file__).parent / "golden" / f"{name}.npz", allow_pickle=False) as file:
        for key, array in file.items():
            case, field = key.split("/")
            cases.setdefault(case, {})[field] = (
                torch.from_numpy(array) if array.ndim else array.item()
            )
    return [pytest.param(fields, id=case) for case, fields in sorted(cases.items())]
