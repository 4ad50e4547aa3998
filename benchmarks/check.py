"""Checks that the routes of a job compute the same thing."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.job import OURS, Job, first_results
from paddle_ops import SelectedRows, SparseMatrix

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


def _tensors(result: Any) -> list[Tensor]:
    """The dense tensors of a result. A sparse one stands for its values."""
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in _tensors(part)]
    if isinstance(result, SparseMatrix | SelectedRows):
        return _tensors(result.values)
    return [result.detach() if result.layout == torch.strided else result.detach().values()]


def _distance(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest relative error in norm."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return torch.inf
    errors = [(a.double() - b).norm() / b.double().norm() for a, b in zip(ours, theirs)]
    return torch.stack(errors).max().item()


def check(job: Job) -> tuple[bool, str]:
    """Whether the routes agree, and a line with each one's distance from ours."""
    results, refusals = first_results(job)
    ours = _tensors(results.pop(OURS))
    distances, remarks = {}, [f"{name} refuses ({why})" for name, why in refusals.items()]
    for name, result in results.items():
        read = job.readers.get(name, lambda result: result)
        if read is None:
            remarks.append(f"{name} is not comparable")
        else:
            distances[name] = _distance(ours, _tensors(read(result)))
    close = [distance <= TOLERANCES[ours[0].dtype] for distance in distances.values()]
    # Some stock routes round after every addition, so in bfloat16 they differ among themselves.
    agrees = any(close) if close and ours[0].dtype == torch.bfloat16 else all(close)
    verdict = ("agrees" if distances else "runs") if agrees else "DIFFERS"
    details = ", ".join([f"{name} {d:.0e}" for name, d in distances.items()] + remarks)
    return agrees, f"{job.name:52} {verdict:7} | {details}"
