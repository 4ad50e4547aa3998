"""Tests, sanitizes and times the CUDA kernels on a GPU in one run, and prints a short table.

It needs a build with the CUDA kernels, but no network. Logs go to --logs.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import paddle_ops

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# Every kernel, without the tests that trip an assertion on purpose or need gigabytes.
EVERY_KERNEL = [*PYTEST, "-m", "not wiring", "-k", "cuda and not grid", "--ignore=tests/contract"]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=paddle_ops"]


def steps(logs: Path, data: Path | None) -> dict[str, list[str]]:
    timing = [sys.executable, "-m", "benchmarks", "cuda", "--json", str(logs / "benchmarks.json")]
    tools = ("memcheck", "racecheck", "initcheck")
    return {
        "tests": [*PYTEST, "-n", "4"],
        "benchmarks": [*timing, *(["--data", str(data)] if data else [])],
        # initcheck must also see torch's kernels, which write our inputs.
        **{
            t: [*SANITIZER[: 2 if t == "initcheck" else None], "--tool", t, *EVERY_KERNEL]
            for t in tools
        },
    }


def run(name: str, command: list[str], log: Path, timeout: float) -> str:
    # Without torch's cache every tensor is an allocation of its own, whose bounds a sanitizer sees.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name.endswith("check") else {}
    with log.open("w") as file:
        try:
            done = subprocess.run(
                command, stdout=file, stderr=file, timeout=timeout, env=os.environ | uncached
            )
        except subprocess.TimeoutExpired:
            return "timed out"
        except FileNotFoundError:
            return f"no {command[0]}"
    return "FAILED" if done.returncode else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(steps(Path(), None)))
    parser.add_argument("--data", type=Path, help="a folder of real matrices for the benchmarks")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds per step")
    args = parser.parse_args()
    print(paddle_ops.describe_build())
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so nothing was checked")
    print(f"GPU:          {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}\n")

    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name, command in steps(args.logs, args.data).items():
        if args.only is None or name in args.only:
            log, start = args.logs / f"{name}.log", time.monotonic()
            outcomes[name] = run(name, command, log, args.timeout)
            last_line = log.read_text().strip().rpartition("\n")[2]
            print(
                f"{name:12}{outcomes[name]:22}{time.monotonic() - start:5.0f} s  {last_line[:70]}",
                flush=True,
            )
    if outcomes.get("benchmarks") == "passed":
        print("\n" + (args.logs / "benchmarks.log").read_text().rpartition("\n\n")[2])
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
