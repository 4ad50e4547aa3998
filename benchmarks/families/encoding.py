"""Position encoding, beside a lookup in a ready table."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import paddle_ops
from benchmarks.job import Job, Setup, compiled, dtype_name
from benchmarks.sequences import LONGEST_SENTENCE, sentences

WIDTH = 768


def _job(setup: Setup, dtype: torch.dtype) -> Job:
    batch = sentences(setup.size(1 << 13, 1 << 18), setup.device)
    x, position = setup.randn(batch.total, WIDTH, dtype=dtype), batch.position
    periods = torch.logspace(0, 4, WIDTH // 2, dtype=torch.float64)
    angles = torch.arange(LONGEST_SENTENCE)[:, None] / periods
    table = torch.cat([angles.sin(), angles.cos()], 1).to(x)

    def lookup() -> Tensor:
        return torch.add(F.embedding(position, table), x, alpha=2.0)

    return Job(
        "position encoding",
        dtype_name(dtype),
        lambda: paddle_ops.add_position_encoding(x, batch.offsets, alpha=2.0),
        {"table": lookup, "compiled": compiled(lookup)},
        traffic=2 * x.nbytes,
    )


def jobs(setup: Setup) -> Iterator[Job]:
    for dtype in (torch.float32, torch.bfloat16):
        yield _job(setup, dtype)
