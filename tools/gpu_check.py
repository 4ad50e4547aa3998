"""Tests, sanitizes and times the CUDA kernels on a GPU, and prints a short table.

It checks the build in this source folder, which need not be installed, and needs no network.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
GPU_ONLY = "tests/contract/test_cuda.py"
HUGE = "2_to_the_31 or huge_operand"  # These take tens of gigabytes, so they run one at a time.
# Every kernel, without the tests that trip an assertion on purpose or need gigabytes.
EVERY_KERNEL = ["-m", "not wiring", "-k", "cuda and not grid"]
EVERY_KERNEL += ["--ignore=tests/contract", "--ignore=tests/examples"]
# racecheck sees only shared memory, which only the transpose and CUB use.
SHARED_MEMORY = [
    *("-k", "cuda"),
    "tests/sparse/test_matrix.py::test_transposed_operands_of_any_size",
    "tests/sparse/test_matrix.py::test_entries_keep_their_order_and_repeats_add_up",
    "tests/rows/test_selected_rows.py::test_merge_sorts_rows_of_any_height",
    "tests/rows/test_selected_rows.py::test_100_000_bfloat16_ones_round_once",
]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--tool"]
OUR_KERNELS = ["--kernel-name", "kns=paddle_ops", "--kernel-name", "kns=DeviceRadixSort"]


def steps(logs: Path, data: Path | None, workers: int) -> dict[str, list[str]]:
    tests = [*PYTEST, "-n", str(workers), "--dist", "worksteal"]
    timing = [sys.executable, "-m", "benchmarks", "cuda", "--json", str(logs / "benchmarks.json")]
    small = ["-k", f"not ({HUGE})"]
    return {
        "kernels": [*tests, *small, "-m", "not wiring"],
        "streams": [*tests, *small, GPU_ONLY],
        "sizes": [*PYTEST, "-k", HUGE, "tests/contract"],
        "wiring": [*tests, *small, "-m", "wiring", f"--ignore={GPU_ONLY}"],
        "memcheck": [*SANITIZER, "memcheck", *OUR_KERNELS, *tests, *EVERY_KERNEL],
        # initcheck must also see torch's kernels, which write our inputs.
        "initcheck": [*SANITIZER, "initcheck", *tests, "--no-fill", *EVERY_KERNEL],
        "racecheck": [*SANITIZER, "racecheck", *OUR_KERNELS, *PYTEST, *SHARED_MEMORY],
        "benchmarks": [*timing, *(["--data", str(data.resolve())] if data else [])],
    }


def require_working_build() -> None:
    """Launches one kernel, since a build that cannot would fail every step in the same way."""
    sys.path.insert(0, str(ROOT))
    import paddle_ops

    print(paddle_ops.describe_build())
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so nothing was checked")
    card, capability = (
        torch.cuda.get_device_name(),
        "{}.{}".format(*torch.cuda.get_device_capability()),
    )
    print(f"GPU:          {card}, compute capability {capability}, CUDA {torch.version.cuda}\n")
    try:
        paddle_ops.sequence_pool(torch.ones(1, 1, 1, device="cuda")).item()
    except RuntimeError as error:
        if "no kernel image" in str(error) and "paddle_ops" in str(error):
            sys.exit(
                f"The build holds no code for the {card}, so nothing was checked. "
                f"Rebuild with TORCH_CUDA_ARCH_LIST={capability}."
            )
        sys.exit(f"The first kernel failed, so nothing was checked: {error}")


def run(name: str, command: list[str], log: Path, timeout: float) -> str:
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_WAIT_POLICY": "passive"}
    # Without torch's cache every tensor is an allocation of its own, whose bounds a sanitizer sees.
    if name.endswith("check"):
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("w") as file:
        try:
            step = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, env=env, start_new_session=True
            )
        except FileNotFoundError:
            return f"no {command[0]}"
        try:
            return "FAILED" if step.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if step.poll() is None:  # Its workers would keep the GPU busy in later steps.
                os.killpg(step.pid, signal.SIGKILL)
                step.wait()


def main() -> None:
    names = list(steps(Path(), None, 1))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, help="the steps to run; default: all")
    add("--data", type=Path, help="a folder of real matrices for the benchmarks")
    add("--logs", type=Path, default=ROOT / "build/gpu-check", help="gets one log per step")
    add("--workers", type=int, default=4, help="processes that run tests")
    add("--timeout", type=float, default=1800, help="seconds per step")
    args = parser.parse_args()
    require_working_build()

    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name, command in steps(args.logs.resolve(), args.data, args.workers).items():
        if name in args.only:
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
