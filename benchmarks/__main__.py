"""Times paddle_ops beside the best stock PyTorch routes, in one run.

Peers get their index tensors and tables for free, and paddle_ops its SparseMatrix, except in the
family one_use. A job's floor is its least memory traffic at the measured copy rate.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.check import check
from benchmarks.families import FAMILIES, NEED_GEOMETRIC
from benchmarks.job import Job, Setup
from benchmarks.report import job_line, regex, summary_table
from benchmarks.results import Failure, Run
from benchmarks.timing import copy_rate
from benchmarks.worker import jobs_of, outcomes

NO_JOB = "no job's name matches --only"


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
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", action="store_true", help="time the same jobs in fewer and shorter turns")
    add("--check", action="store_true", help="compare the routes' results instead of their times")
    add("--compile-only", action="store_true", help="compile the peers on all cores, for later")
    args = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in args.families if name not in FAMILIES]:
        parser.error(f"unknown family {unknown[0]!r}, expected one of {', '.join(FAMILIES)}")
    for folder in (args.data, *(path.parent for path in (args.json, args.chart) if path)):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    for path in (args.json, args.chart):
        if path and path.is_dir():
            parser.error(f"{path} is a folder, expected a file")
    if (args.check or args.compile_only) and (args.json or args.chart):
        parser.error("--check and --compile-only time nothing to fill --json or --chart with")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart is {args.chart}, expected an .svg or .png file")
    if args.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib, which is not installed")
    if not find_spec("torch_geometric"):
        reason = "it needs torch_geometric, which is not installed"
        for name in NEED_GEOMETRIC:
            if name in args.families:
                parser.error(f"cannot run the family {name}: {reason}")
            if not args.families and name in FAMILIES:
                print(f"Skipping the family {name}: {reason}")
        args.families = args.families or [name for name in FAMILIES if name not in NEED_GEOMETRIC]
    return args


def _jobs(families: Iterable[str], setup: Setup) -> Iterator[Job]:
    found = False
    for family in families:
        for job in jobs_of(family, setup):
            found = True
            yield job
    if not found:
        sys.exit(NO_JOB)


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


def _time_all(families: Sequence[str], setup: Setup, json: Path | None) -> Run:
    start, rate = time.monotonic(), copy_rate(setup)
    facts = [_machine(setup.device), f"torch {torch.__version__}", f"copy {rate / 1e6:.0f} GB/s"]
    facts += ["quick timing"] if setup.quick else []
    facts += [f"without the peers named {setup.without.pattern!r}"] if setup.without else []
    run = Run(", ".join(facts))
    print(run.machine, flush=True)
    try:
        for outcome in outcomes(families, setup, rate):
            if isinstance(outcome, Failure):
                run.failures.append(outcome)
                line = f"{outcome.name} FAILED: {outcome.reason}"
            else:
                run.results.append(outcome)
                line = job_line(outcome)
            print(f"{time.monotonic() - start:4.0f} s  {line}", flush=True)
            if json:  # After every job, so that a run that is killed keeps its figures.
                run.save(json)
    finally:
        print("", summary_table(run), sep="\n")
    return run


def main(arguments: Sequence[str] | None = None) -> None:
    args = _arguments(arguments)
    families = args.families or FAMILIES
    setup = Setup(args.device, args.data, args.only, args.without, args.quick)
    if args.check:
        return _check_all(_jobs(families, setup))
    if args.compile_only:
        from benchmarks.precompile import precompile  # Inductor is slow to import.

        return precompile(families, setup)
    if args.chart and not any(job.peers for job in _jobs(families, setup)):
        sys.exit("--chart would be empty: none of these jobs has a peer")
    run = _time_all(families, setup, args.json)
    if args.chart:
        from benchmarks.chart import draw  # Only a chart needs matplotlib.

        draw([run], args.chart)
    if run.failures:
        sys.exit(f"failed: {'; '.join(failure.name for failure in run.failures)}")
    if not run.results:
        sys.exit(NO_JOB)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("interrupted")
