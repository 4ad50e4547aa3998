"""Builds one CPU library per instruction set, a CUDA library if it can, and a build report.

docs/installation.md lists the options. PADDLE_OPS_TEST_BUILD is for `make sanitize`,
`make emulated-avx512` and `.ci/run`.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.append(str(Path(__file__).parent))
from build_support import targets

CSRC = Path("csrc")
# LibTorch's stable ABI: one build runs under every torch from 2.11 on.
COMMON_FLAGS = ["-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
HOST_FLAGS = ["-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
SANITIZER_FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
EMULATION_FLAGS = ["-O1", "-include", str(Path("tools/emulated_avx512.h").resolve())]
# Forced inlining takes most of the compile time, so these rename it to a harmless attribute.
QUICK_FLAGS = ["-O1", "-Dalways_inline=unused", "-Dflatten=unused"]
QUICK_CUDA_FLAGS = ["-O0", "--Ofast-compile=max"]
# "quick" optimizes only the libraries that this machine would load.
TEST_BUILD = targets.choice("PADDLE_OPS_TEST_BUILD", "sanitize", "emulated-avx512", "quick")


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
    flags = COMMON_FLAGS + HOST_FLAGS + flags + checks
    if TEST_BUILD == "quick" and name != targets.best_instruction_set():
        flags += QUICK_FLAGS
    library = kernel_library(f"_cpu_{name}", "cpu/*.cpp", {"cxx": flags})
    library.extra_link_args += checks
    return library


def cuda_library(cuda: targets.Cuda) -> Extension:
    flags = [*COMMON_FLAGS, *cuda.flags, "-DUSE_CUDA", "-UNDEBUG", "-Xcompiler=-fvisibility=hidden"]
    if TEST_BUILD == "quick" and not torch.cuda.is_available() and float(cuda.version) >= 13:
        flags = [flag for flag in flags if flag != "-O3"] + QUICK_CUDA_FLAGS
    library = kernel_library("_cuda", "cuda/*.cu", {"cxx": [], "nvcc": flags})
    library.library_dirs += [f"{cuda.home}/lib64", f"{cuda.home}/lib"]
    library.libraries += ["cudart_static", "dl", "rt"]
    # A CUDA torch's libtorch brings in the library that defines the stream accessor.
    library.extra_link_args += ["-Wl,--no-as-needed", "-ltorch"]
    return library


def build_report(cpu_libraries: list[str], cuda: targets.Cuda | str) -> Extension:
    built = isinstance(cuda, targets.Cuda)
    facts = {
        "TORCH_VERSION": torch.__version__,
        "CPU_LIBRARIES": " ".join(cpu_libraries),
        "CUDA_ARCHITECTURES": cuda.architectures if built else "",
        "CUDA_VERSION": cuda.version if built else "",
        "CUDA_LEFT_OUT": "" if built else cuda.replace("$", ""),  # ninja would expand it.
    }
    return Extension(
        "paddle_ops._build_info",
        [str(CSRC / "build_info.cpp")],
        include_dirs=[pybind11.get_include()],
        define_macros=[(f"PADDLE_OPS_{name}", json.dumps(fact)) for name, fact in facts.items()],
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
        if not isinstance(cuda, targets.Cuda):
            print(f"paddle_ops: the CUDA kernels are left out, because {cuda}.", file=sys.stderr)
            return super().run()
        # torch finds the toolkit, accepts its version and tracks the headers of .cu files only if
        # it was itself built with that CUDA. Ours carries its own runtime, so it need not be.
        with (
            patch.object(cpp_extension, "CUDA_HOME", cuda.home),
            patch.object(cpp_extension, "IS_HIP_EXTENSION", False),
            patch.object(torch.version, "cuda", cuda.version),
            patch.dict(os.environ, TORCH_DONT_CHECK_COMPILER_ABI="1"),  # nvcc has accepted it.
        ):
            super().run()

    def build_extension(self, ext: Extension) -> None:
        # The CPU libraries share their sources, so each needs its own folder of objects. Unlike
        # pip's temporary folder it stays, so that the next build compiles only what has changed.
        self.build_temp = os.path.join("build", "objects", TEST_BUILD, ext.name)
        super().build_extension(ext)


if torch.__version__ < "2.11.0.dev":
    sys.exit(f"paddle_ops needs torch 2.11 or newer, but torch {torch.__version__} is installed")

instruction_sets = targets.instruction_sets()
if TEST_BUILD == "emulated-avx512":
    instruction_sets = {"avx2": targets.AVX2_FLAGS + EMULATION_FLAGS}
cuda = targets.find_cuda()
extensions = [cpu_library(name, flags) for name, flags in instruction_sets.items()]
if isinstance(cuda, targets.Cuda):
    extensions.append(cuda_library(cuda))

setup(
    ext_modules=[*extensions, build_report(list(instruction_sets), cuda)],
    cmdclass={"build_ext": BuildLibraries},
)
