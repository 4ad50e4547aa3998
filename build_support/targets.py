"""Decides which instruction sets and GPU architectures to compile for."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import cpp_extension

AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
OLDEST_CARD = 75
# Code for one card also runs on the later cards of its generation, and the PTX on any later card.
COMMON_CARDS = {75: "7.5", 80: "8.0", 90: "9.0+PTX", 100: "10.0", 120: "12.0"}


class NoCuda(Exception):
    """Says why the CUDA kernels are left out."""


@dataclass(frozen=True)
class Cuda:
    home: str
    version: str  # nvcc's, such as "13.0".
    flags: list[str]  # One -gencode per architecture.

    @property
    def architectures(self) -> str:
        """The flags, written as in TORCH_CUDA_ARCH_LIST."""
        joined = " ".join(self.flags)
        names = sorted(re.findall(r"code=sm_(\d+)(\d)(\w?)", joined), key=lambda n: int(n[0]))
        return " ".join(
            f"{major}.{minor}{suffix}" + "+PTX" * (f"code=compute_{major}{minor}{suffix}" in joined)
            for major, minor, suffix in names
        )


def choice(variable: str, *allowed: str) -> str:
    """Reads an environment variable, which may also be unset."""
    value = os.environ.get(variable, "")
    if value not in ("", *allowed):
        sys.exit(f"paddle_ops: {variable} is {value!r}, expected {' or '.join(allowed)}")
    return value


def _build_for() -> str:
    return choice("PADDLE_OPS_BUILD_FOR", "this-machine", "any-machine")


def best_instruction_set() -> str:
    """The CPU library that this machine loads."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return best if best in ("avx2", "avx512") else "baseline"


def instruction_sets() -> dict[str, list[str]]:
    """The CPU libraries to build, with their compiler flags."""
    sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine() == "x86_64":
        sets |= {"avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}
    if _build_for() != "this-machine":
        return sets
    name = best_instruction_set()
    return {name: sets[name]}


def find_cuda() -> Cuda | str:
    """Returns the toolkit to build with, or the reason to leave the CUDA kernels out."""
    wanted = choice("PADDLE_OPS_CUDA", "0", "1")
    try:
        if wanted == "0":
            raise NoCuda("PADDLE_OPS_CUDA was 0")
        if not wanted and torch.version.hip:
            raise NoCuda("torch was built for ROCm, for which there are no kernels")
        if not wanted and _build_for() == "this-machine" and not _cards_present():
            lack = "has no CUDA" if torch.version.cuda is None else "saw no GPU"
            raise NoCuda(f"the build was for this machine alone, and its torch {lack}")
        return _working_toolkit()
    except NoCuda as reason:
        if wanted == "1":
            sys.exit(f"paddle_ops: PADDLE_OPS_CUDA=1, but {reason}")
        return str(reason)


def _working_toolkit() -> Cuda:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    if nvcc is None:
        raise NoCuda(f"there is no nvcc {f'in CUDA_HOME ({home})' if home else 'on PATH'}")
    release = re.search(r"release (\d+\.\d+)", _run(nvcc, "--version"))
    if release is None:
        raise NoCuda(f"{nvcc} does not say its version")
    known = [int(code) for code in re.findall(r"sm_(\d+)\b", _run(nvcc, "--list-gpu-code"))]
    flags = _gencode_flags(_architectures(known))
    # An nvcc that is too old, or that refuses the host compiler, fails here and not minutes later.
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text("__global__ void trial() {}\n")
        log = _run(nvcc, "-v", "-std=c++20", *flags, *host, "-E", str(source), "-o", os.devnull)
    # nvcc may be a wrapper script, but its log says where it lives.
    here = re.search(r"_HERE_=(.+)", log)
    return Cuda(str(Path(here[1]).parent if here else Path(nvcc).parents[1]), release[1], flags)


def _run(nvcc: str, *arguments: str) -> str:
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode:
        complaint = re.search(r"^(?!#).*(fatal|error).*", output, re.M)
        raise NoCuda(f"{nvcc} failed: {' '.join((complaint[0] if complaint else output).split())}")
    return output


def _architectures(known: list[int]) -> str:
    """Chooses among the architectures that nvcc knows, unless the user has named some."""
    named = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if named not in ("", "native"):
        return named
    cards = [] if _build_for() == "any-machine" else _cards_present()
    if not cards:
        return " ".join(name for card, name in COMMON_CARDS.items() if card in known)
    if max(cards) < OLDEST_CARD:
        raise NoCuda(f"the GPU has compute capability {max(cards) / 10}, and the kernels need 7.5")
    nearest = {max(k for k in known if k <= card) for card in cards if card >= OLDEST_CARD}
    return " ".join(str(card / 10) for card in sorted(nearest)) + "+PTX"


def _cards_present() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(count))
    ]


def _gencode_flags(architectures: str) -> list[str]:
    """Lets torch read the list, so that every spelling means what it does there."""
    os.environ["TORCH_CUDA_ARCH_LIST"] = architectures
    try:
        return cpp_extension._get_cuda_arch_flags()
    except ValueError as error:
        raise NoCuda(f"TORCH_CUDA_ARCH_LIST is {architectures!r}: {error}") from None
