"""Products on graphs of 2 million edges and, on CUDA, of 60 million."""

from collections.abc import Iterator

from benchmarks import matrices
from benchmarks.families.products import GROUPS, product_jobs
from benchmarks.job import Job, Setup

TAG, WIDTHS = " (large)", (32, 128)
NODES = {2: 170_000, 60: 2_400_000}  # By the millions of edges.


def jobs(setup: Setup) -> Iterator[Job]:
    for millions in NODES if setup.device == "cuda" else [2]:
        name = f"{millions}M edges"
        if setup.wants(*(f"{group}{TAG} {name} n={n}" for group in GROUPS for n in WIDTHS)):
            pattern = matrices.power_law(setup, NODES[millions], millions * 1_000_000)
            csr = matrices.random_csr(setup, pattern)
            for width in WIDTHS:
                yield from product_jobs(setup, name, csr, width, TAG)
