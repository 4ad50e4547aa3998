"""Times paddle_ops beside the best stock PyTorch routes, in one run.

Peers get their index tensors and tables for free, and paddle_ops its SparseMatrix, except in the
family one_use. A job's floor is its least memory traffic at the measured copy rate.
"""

import argparse
import importlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from benchmarks.check import check
from benchmarks.families import FAMILIES
from benchmarks.job import Job, Setup
from benchmarks.report import job_line, summary_lines
from benchmarks.results import Run
from benchmarks.timing import copy_rate, measure


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("device", choices=["cpu", "cuda"])
    add("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; default: all")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the jobs so named")
    add("--data", type=Path, metavar="FOLDER", help="real CSR matrices, as SciPy's .npz files")
    add("--json", type=Path, metavar="FILE", help="for benchmarks.report and benchmarks.chart")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the speed-up of each group")
    add("--check", action="store_true", help="compare the routes' results instead of their times")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.families if name not in FAMILIES]:
        parser.error(f"unknown family {unknown[0]!r}, expected one of {', '.join(FAMILIES)}")
    for folder in (args.data, *(path.parent for path in (args.json, args.chart) if path)):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if args.check and (args.json or args.chart):
        parser.error("--check times nothing, so it cannot fill --json or --chart")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return args


def _jobs(setup: Setup, families: Iterable[str], only: re.Pattern[str]) -> Iterator[Job]:
    found = False
    for family in families:
        torch.manual_seed(0)
        for job in importlib.import_module(f"benchmarks.families.{family}").jobs(setup):
            if only.search(job.name):
                found = True
                yield job
    if not found:
        sys.exit(f"no job's name matches {only.pattern!r}")


def _machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def _check_all(jobs: Iterable[Job]) -> None:
    failures = []
    for job in jobs:
        agrees, line = check(job)
        print(line, flush=True)
        if not agrees:
            failures.append(job.name)
    if failures:
        sys.exit(f"the routes differ in: {'; '.join(failures)}")


def _time_all(jobs: Iterable[Job], setup: Setup, json: Path | None) -> Run:
    rate = copy_rate(setup)
    run = Run(f"{_machine(setup.device)}, torch {torch.__version__}, copy {rate / 1e6:.0f} GB/s")
    print(run.machine)
    for job in jobs:
        run.results.append(measure(job, setup.device, rate))
        print(job_line(run.results[-1]), flush=True)
        if json:  # After every job, so that an interrupted run keeps its figures.
            run.save(json)
    print("", *summary_lines(run), sep="\n")
    return run


def main() -> None:
    args = _arguments()
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    setup = Setup(args.device, args.data)
    jobs = _jobs(setup, args.families or FAMILIES, args.only)
    if args.check:
        return _check_all(jobs)
    run = _time_all(jobs, setup, args.json)
    if args.chart:
        from benchmarks.chart import draw  # Only a chart needs matplotlib.

        draw([run], args.chart)


if __name__ == "__main__":
    main()
