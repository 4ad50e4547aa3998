"""Tests, sanitizes and times the CUDA kernels on a GPU, and prints a short table.

It checks the build in this source folder, which need not be installed, and needs no network.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
CHECK = [sys.executable, "-m", "paddle_ops", "check"]
GPU_ONLY = "tests/contract/test_cuda.py"
HUGE = "2_to_the_31 or huge_operand"  # These take tens of gigabytes, so they run one at a time.
OUR_KERNELS = ["--kernel-name", "kns=paddle_ops", "--kernel-name", "kns=DeviceRadixSort"]
QUICK_SECONDS = 480
GRACE_SECONDS = 8  # For an interrupted step to write what it has found.
_running: set[subprocess.Popen[bytes]] = set()


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side."""

    steps: dict[str, list[str]]
    quick_seconds: float


def stages(args: argparse.Namespace) -> list[Stage]:
    """In order of value, so that a run that is cut short has done what matters most."""
    device = "cpu" if args.rehearse else "cuda"

    def tests(share: float, wanted: str) -> list[str]:
        workers = max(1, round(share * args.workers))
        keywords = f"{wanted} and not ({HUGE})"
        return [*PYTEST, "-n", str(workers), "--dist", "worksteal", "-k", keywords]

    def sanitized(tool: str, command: list[str]) -> list[str]:
        # initcheck must also see torch's kernels, which write our inputs.
        kernels = [] if tool == "initcheck" else OUR_KERNELS
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--tool", tool, *kernels]
        return command if args.rehearse else [*sanitizer, *command]

    timing = [sys.executable, "-m", "benchmarks", device, "--json", f"{args.logs}/benchmarks.json"]
    timing += ["--data", str(args.data.resolve())] if args.data else []
    if args.quick:
        timing += ["--quick", "--without", "compiled"]
        on_device, memcheck, initcheck = device, CHECK, CHECK
    else:
        on_device = "test"
        # Without the tests that trip an assertion on purpose or need gigabytes.
        memcheck = [*tests(0.3, f"{device} and not grid"), "-m", "not wiring"]
        memcheck += ["--ignore=tests/contract", "--ignore=tests/examples"]
        initcheck = [*memcheck, "--no-fill"]
    first = {
        "check": CHECK,
        "kernels": [*tests(0.75, on_device), "-m", "not wiring", f"--ignore={GPU_ONLY}"],
        "streams": [*tests(0.25, "test"), GPU_ONLY],
        "nccl": [*PYTEST, "-k", "nccl", "tests/distributed"],
        "memcheck": sanitized("memcheck", memcheck),
    }
    last = {
        "racecheck": sanitized("racecheck", CHECK),
        "initcheck": sanitized("initcheck", initcheck),
        "wiring": [
            *tests(0.75, f"{on_device} and not nccl"),
            "-m",
            "wiring",
            f"--ignore={GPU_ONLY}",
        ],
        "sizes": [*PYTEST, "-k", HUGE, "tests/contract"],
    }
    return [Stage(first, 200), Stage({"benchmarks": timing}, 140), Stage(last, QUICK_SECONDS)]


def require_working_build(rehearse: bool) -> str:
    """Returns a description. A build that cannot run would fail every step in the same way."""
    sys.path.insert(0, str(ROOT))
    import torch

    from paddle_ops._core import build

    if rehearse:
        return f"{build.describe_build()}\nA rehearsal on the CPU, which checks no CUDA kernel."
    if problem := build.why_not_on_gpu(0) if torch.cuda.is_available() else "torch sees no GPU":
        sys.exit(f"Nothing was checked: {problem}")
    card = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    return f"{build.describe_build()}\nGPU:          {card}"


def run(command: list[str], log: Path, seconds: float) -> str:
    if seconds <= 0:
        log.write_text("")
        return "not reached"
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = {"OMP_NUM_THREADS": "2", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    env |= {"OMP_WAIT_POLICY": "passive", "PYTHONUNBUFFERED": "1"}
    # Without torch's cache every tensor is an allocation of its own, whose bounds a sanitizer sees.
    if command[0] == "compute-sanitizer":
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("w") as file:
        try:
            step = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, env=env, start_new_session=True
            )
        except FileNotFoundError:
            return f"no {command[0]}"
    _running.add(step)
    try:
        return "FAILED" if step.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "cut short"
    finally:
        stop(step)


def stop(step: subprocess.Popen[bytes]) -> None:
    """Interrupted, pytest reports its failures so far. Killed, no worker keeps the GPU busy."""
    step.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        step.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(step.pid, signal.SIGKILL)
    step.wait()
    _running.discard(step)


def run_together(
    steps: dict[str, list[str]], logs: Path, seconds: float
) -> Iterator[tuple[str, str]]:
    """Yields each step's outcome and its line of the table, as it ends."""
    start = time.monotonic()
    with ThreadPoolExecutor(len(steps)) as pool:
        names = {pool.submit(run, steps[n], logs / f"{n}.log", seconds): n for n in steps}
        try:
            for future in as_completed(names):
                name, outcome, spent = names[future], future.result(), time.monotonic() - start
                last_line = (
                    (logs / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
                )
                yield outcome, f"{name:12}{outcome:22}{spent:5.0f} s  {last_line[:70]}"
        finally:
            for step in list(_running):
                stop(step)


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="the most valuable parts, in eight minutes")
    add("--only", nargs="+", metavar="STEP", help="the steps to run; default: all")
    add("--seconds", type=float, help="the limit for the whole run")
    add("--data", type=Path, help="a folder of real matrices for the benchmarks")
    add("--logs", type=Path, default=ROOT / "build/gpu-check", help="gets one log per step")
    cores = len(os.sched_getaffinity(0))
    add("--workers", type=int, default=min(12, cores), help="processes that run tests")
    add("--rehearse", action="store_true", help="run the steps on the CPU, to try this script")
    args = parser.parse_args(argv)
    args.logs = args.logs.resolve()
    names = [name for stage in stages(args) for name in stage.steps]
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"unknown step {unknown.pop()!r}, expected one of {', '.join(names)}")
    args.only = args.only or names
    return args


def main(argv: list[str] | None = None) -> int:
    args = arguments(argv)
    # A background job ignores interrupts, and the steps would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    total = args.seconds or (QUICK_SECONDS if args.quick else 4 * 3600)
    deadline = time.monotonic() + total - GRACE_SECONDS
    header = require_working_build(args.rehearse)
    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (args.logs / "summary.txt").open("w") as summary:

        def say(text: str) -> None:
            for file in (sys.stdout, summary):
                print(text, file=file, flush=True)

        say(header + "\n")
        for stage in stages(args):
            if steps := {name: step for name, step in stage.steps.items() if name in args.only}:
                seconds = deadline - time.monotonic()
                if args.quick:
                    seconds = min(seconds, stage.quick_seconds * total / QUICK_SECONDS)
                for outcome, line in run_together(steps, args.logs, seconds):
                    outcomes.append(outcome)
                    say(line)
        if "benchmarks" in args.only:
            say("".join((args.logs / "benchmarks.log").read_text().partition("\n| Group")[1:]))
    return int(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
