"""Builds one CPU library per instruction set, a CUDA library if nvcc is there, and a build report.

PADDLE_OPS_CUDA=1 insists on the CUDA library, and PADDLE_OPS_CUDA=0 leaves it out.
PADDLE_OPS_TEST_BUILD is for `make sanitize` and `make emulated-avx512`.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
# LibTorch's stable ABI: one build runs under every torch from 2.11 on.
COMMON_FLAGS = ["-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
HOST_FLAGS = ["-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}
SANITIZER_FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TEST_BUILD = os.environ.get("PADDLE_OPS_TEST_BUILD")
if TEST_BUILD == "emulated-avx512":
    emulation = ["-O1", "-include", str(Path("tools/emulated_avx512.h").resolve())]
    INSTRUCTION_SETS = {"avx2": AVX2_FLAGS + emulation}
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"


def find_cuda_home() -> str | None:
    wanted = os.environ.get("PADDLE_OPS_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"paddle_ops: PADDLE_OPS_CUDA is {wanted!r}, expected 0 or 1")
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    if nvcc is None and wanted == "1":
        sys.exit("paddle_ops: PADDLE_OPS_CUDA=1, but there is no nvcc on PATH or in CUDA_HOME")
    if nvcc is None or wanted == "0":
        return None
    # nvcc may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True)
    here = re.search(r"_HERE_=(.+)", plan.stderr)
    return str(Path(here[1]).parent if here else Path(nvcc).parent.parent)


def kernel_library(name: str, sources: str, flags: dict[str, list[str]]) -> Extension:
    return cpp_extension.CppExtension(
        f"paddle_ops.{name}",
        sorted(map(str, CSRC.glob(sources))),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args=flags,
        py_limited_api=True,
    )


def cpu_library(name: str, flags: list[str]) -> Extension:
    checks = SANITIZER_FLAGS if TEST_BUILD == "sanitize" else []
    library = kernel_library(
        f"_cpu_{name}", "cpu/*.cpp", {"cxx": COMMON_FLAGS + HOST_FLAGS + flags + checks}
    )
    library.extra_link_args += checks
    return library


def cuda_library(home: str) -> Extension:
    # torch looks for the toolkit only if it was itself built with CUDA.
    cpp_extension.CUDA_HOME = home
    flags = [*COMMON_FLAGS, "-DUSE_CUDA", "-UNDEBUG", "-Xcompiler=-fvisibility=hidden"]
    library = kernel_library("_cuda", "cuda/*.cu", {"cxx": [], "nvcc": flags})
    library.library_dirs += [f"{home}/lib64", f"{home}/lib"]
    library.libraries += ["cudart_static", "dl", "rt"]
    # A CUDA torch's libtorch brings in the library that defines the stream accessor.
    library.extra_link_args += ["-Wl,--no-as-needed", "-ltorch"]
    return library


def build_report(architectures: str) -> Extension:
    facts = {
        "TORCH_VERSION": torch.__version__,
        "CPU_LIBRARIES": " ".join(INSTRUCTION_SETS),
        "CUDA_ARCHITECTURES": architectures,
    }
    return Extension(
        "paddle_ops._build_info",
        [str(CSRC / "build_info.cpp")],
        include_dirs=[pybind11.get_include()],
        define_macros=[(f"PADDLE_OPS_{name}", f'"{value}"') for name, value in facts.items()],
        extra_compile_args={"cxx": ["-std=c++20", "-O1", "-g0", "-fvisibility=hidden"]},
        language="c++",
    )


class BuildLibraries(cpp_extension.BuildExtension):
    def run(self) -> None:
        compiler = cpp_extension.get_cxx_compiler()
        if shutil.which(compiler.split()[0]) is None:
            sys.exit(
                f"paddle_ops: the C++ compiler {compiler!r} was not found. "
                "Install GCC 12+ or Clang 14+, or point CXX at one."
            )
        super().run()

    def build_extension(self, ext: Extension) -> None:
        # The CPU libraries share their sources, so each needs its own folder of objects.
        shared_temp = self.build_temp
        self.build_temp = os.path.join(shared_temp, ext.name)
        super().build_extension(ext)
        self.build_temp = shared_temp


if torch.__version__ < "2.11.0.dev":
    sys.exit(f"paddle_ops needs torch 2.11 or newer, but torch {torch.__version__} is installed")

extensions = [cpu_library(name, flags) for name, flags in INSTRUCTION_SETS.items()]
architectures = ""
if cuda_home := find_cuda_home():
    architectures = os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)
    extensions.append(cuda_library(cuda_home))

setup(
    ext_modules=[*extensions, build_report(architectures)],
    cmdclass={"build_ext": BuildLibraries},
)
