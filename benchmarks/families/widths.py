"""The jobs of `products` at other widths, and in bfloat16."""

from collections.abc import Iterator

import torch

from benchmarks import matrices
from benchmarks.families.products import product_jobs
from benchmarks.job import Job, Setup

CASES = (
    (" (other widths)", torch.float32, (1, 7, 16, 100, 512)),
    (" (bfloat16)", torch.bfloat16, (32, 128)),
)


def jobs(setup: Setup) -> Iterator[Job]:
    patterns = list(matrices.a_few(setup))
    for tag, dtype, widths in CASES:
        for name, pattern in patterns:
            csr = matrices.random_csr(setup, pattern, dtype)
            for width in widths:
                yield from product_jobs(setup, name, csr, width, tag)
