"""Times paddle_ops beside the best stock PyTorch routes, in one run.

Peers get their index tensors and tables for free, and paddle_ops its SparseMatrix, except in the
family one_use. A job's floor is its least memory traffic at the measured copy rate.
"""

import argparse
import importlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.check import check
from benchmarks.families import FAMILIES
from benchmarks.job import Job, Setup
from benchmarks.report import job_line, regex, summary_lines
from benchmarks.results import Run
from benchmarks.timing import copy_rate, measure


def _arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("device", choices=["cpu", "cuda"])
    add("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; default: all")
    add("--only", type=regex, metavar="REGEX", help="run the jobs so named")
    add("--without", type=regex, metavar="REGEX", help="leave out the peers so named; . is all")
    add("--data", type=Path, metavar="FOLDER", help="real matrices, as SciPy's .npz files")
    add("--json", type=Path, metavar="FILE", help="for benchmarks.report and benchmarks.chart")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the speed-up of each group")
    add("--check", action="store_true", help="compare the routes' results instead of their times")
    args = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in args.families if name not in FAMILIES]:
        parser.error(f"unknown family {unknown[0]!r}, expected one of {', '.join(FAMILIES)}")
    for folder in (args.data, *(path.parent for path in (args.json, args.chart) if path)):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    for path in (args.json, args.chart):
        if path and path.is_dir():
            parser.error(f"{path} is a folder, expected a file")
    if args.check and (args.json or args.chart):
        parser.error("--check times nothing, so it cannot fill --json or --chart")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart is {args.chart}, expected an .svg or .png file")
    if args.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib, which is not installed")
    if "graphs" in (args.families or FAMILIES) and not find_spec("torch_geometric"):
        reason = "it needs torch_geometric, which is not installed"
        if args.families:
            parser.error(f"cannot run the family graphs: {reason}")
        print(f"Skipping the family graphs: {reason}")
        args.families = [name for name in FAMILIES if name != "graphs"]
    return args


def _jobs(setup: Setup, families: Iterable[str], without: re.Pattern[str] | None) -> Iterator[Job]:
    found = False
    for family in families:
        torch.manual_seed(0)
        for job in importlib.import_module(f"benchmarks.families.{family}").jobs(setup):
            if setup.wants(job.name):
                found = True
                peers = {k: f for k, f in job.peers.items() if not (without and without.search(k))}
                yield replace(job, peers=peers)
    if not found:
        sys.exit("no job's name matches --only")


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


def _time_all(jobs: Iterable[Job], setup: Setup, json: Path | None, remark: str) -> Run:
    rate = copy_rate(setup)
    machine = f"{_machine(setup.device)}, torch {torch.__version__}, copy {rate / 1e6:.0f} GB/s"
    run = Run(machine + remark)
    print(run.machine)
    for job in jobs:
        run.results.append(measure(job, setup.device, rate))
        print(job_line(run.results[-1]), flush=True)
        if json:  # After every job, so that an interrupted run keeps its figures.
            run.save(json)
    print("", *summary_lines(run), sep="\n")
    return run


def main(arguments: Sequence[str] | None = None) -> None:
    args = _arguments(arguments)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    setup = Setup(args.device, args.data, args.only)
    jobs = partial(_jobs, setup, args.families or FAMILIES, args.without)
    if args.check:
        return _check_all(jobs())
    if args.chart and not any(job.peers for job in jobs()):
        sys.exit("--chart would be empty: none of these jobs has a peer")
    remark = f", without the peers named {args.without.pattern!r}" if args.without else ""
    run = _time_all(jobs(), setup, args.json, remark)
    if args.chart:
        from benchmarks.chart import draw  # Only a chart needs matplotlib.

        draw([run], args.chart)


if __name__ == "__main__":
    main()
