"""Compiles the peers on all cores. A timed run then finds them in torch's and Triton's caches."""

import os
import re
import traceback
from collections.abc import Sequence

from torch._inductor import config

from benchmarks.families import HAVE_COMPILED_PEERS
from benchmarks.job import Setup
from benchmarks.worker import PROCESSES, jobs_of

COMPILED = re.compile("compiled|fla-core")
MOST_PROCESSES = 12  # Each holds a job's tensors.


def _compile_share(families: Sequence[str], setup: Setup, share: int, shares: int) -> None:
    # The processes disturb each other's timings, so they keep no choice that they made by timing.
    config.autotune_local_cache, os.environ["FLA_CACHE_RESULTS"] = False, "0"
    config.compile_threads = 1
    seen = 0
    for family in families:
        try:
            for job in jobs_of(family, setup):
                for name in filter(COMPILED.search, job.peers):
                    seen += 1
                    if seen % shares == share:
                        job.peers[name]()
                        print(f"{job.name}: {name}", flush=True)
        except Exception:  # The timed run meets the same error, and records it.
            traceback.print_exc()


def precompile(families: Sequence[str], setup: Setup) -> None:
    families = [family for family in families if family in HAVE_COMPILED_PEERS]
    shares = min(MOST_PROCESSES, len(os.sched_getaffinity(0)))
    with PROCESSES.Pool(shares) as pool:
        pool.starmap(_compile_share, [(families, setup, share, shares) for share in range(shares)])
