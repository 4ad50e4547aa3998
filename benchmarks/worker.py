"""Times the families in a child process, which is replaced if it crashes or hangs.

A fault on a GPU ruins its process, so catching errors would not save the families that follow.
"""

import importlib
import multiprocessing
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from benchmarks.job import Job, Setup, first_line
from benchmarks.results import Failure, Result
from benchmarks.timing import measure

PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
MOST_SECONDS, MOST_QUICK_SECONDS = 900, 120  # For one job, its compiling included.


def jobs_of(family: str, setup: Setup) -> Iterator[Job]:
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    torch.manual_seed(0)
    for job in importlib.import_module(f"benchmarks.families.{family}").jobs(setup):
        if setup.wants(job.name):
            yield replace(job, peers={k: f for k, f in job.peers.items() if setup.wants_peer(k)})


def _failure(name: str, error: Exception) -> Failure:
    traceback.print_exception(error)
    return Failure(name, first_line(error))


def _work(parent: Connection, families: Sequence[str], setup: Setup, rate: float) -> None:
    """Sends each job's outcome, and None at the end of each family."""
    synchronize = torch.get_device_module(setup.device).synchronize
    for family in families:
        try:
            for job in jobs_of(family, setup):
                try:
                    parent.send(measure(job, setup, rate))
                except Exception as error:
                    parent.send(_failure(job.name, error))
                    synchronize()
        except Exception as error:
            parent.send(_failure(f"the rest of {family}", error))
        try:
            synchronize()
        except RuntimeError:  # The device has faulted.
            raise SystemExit(1) from None
        parent.send(None)


def outcomes(families: Sequence[str], setup: Setup, rate: float) -> Iterator[Result | Failure]:
    """Those of all jobs, as they come. `rate` is the machine's `copy_rate`."""
    left, seconds = list(families), MOST_QUICK_SECONDS if setup.quick else MOST_SECONDS
    while left:
        receiver, sender = PROCESSES.Pipe(duplex=False)
        child = PROCESSES.Process(target=_work, args=(sender, left, setup, rate))
        child.start()
        sender.close()
        try:
            while left and receiver.poll(seconds):
                if (outcome := receiver.recv()) is None:
                    del left[0]
                else:
                    yield outcome
            reason = f"a job took over {seconds} s"
        except EOFError:
            child.join()
            reason = f"its process ended with status {child.exitcode}"
        finally:
            child.join(0 if left else 5)
            child.kill()
            child.join()
        if left:
            yield Failure(f"the rest of {left.pop(0)}", reason)
