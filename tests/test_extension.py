import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paddle_ops
from paddle_ops import _build_info
from paddle_ops._core import build


def test_the_cpu_library_is_the_one_that_torch_was_told_to_use():
    wanted = os.environ.get("ATEN_CPU_CAPABILITY") or torch.backends.cpu.get_cpu_capability()
    expected = wanted.lower() if wanted.lower() in ("avx2", "avx512") else "baseline"
    loaded = [Path(path).name.partition(".")[0] for path in torch.ops.loaded_libraries]
    assert [name for name in loaded if name.startswith("_cpu_")] == [f"_cpu_{expected}"]
    assert f"CPU kernels:  {expected} in use" in paddle_ops.describe_build()


@pytest.mark.wiring
def test_the_module_prints_the_build():
    printed = subprocess.check_output(
        [sys.executable, "-m", "paddle_ops"],
        cwd=Path(paddle_ops.__file__).parents[1],
        text=True,
    )
    assert f"CPU kernels:  {build.CPU_LIBRARY} in use" in printed
    assert f"Running on:   torch {torch.__version__}" in printed
    assert (build.WHY_NO_CUDA or _build_info.cuda_architectures) in printed


@pytest.mark.wiring
@pytest.mark.parametrize(
    "best, built, chosen",
    [
        ("AVX512", "baseline avx2 avx512", "avx512"),
        ("AVX512", "avx2", "avx2"),
        ("DEFAULT", "baseline avx2 avx512", "baseline"),
        ("SVE256", "baseline", "baseline"),
        ("AVX2", "avx512", None),
    ],
)
def test_the_best_library_that_the_cpu_can_run_is_chosen(monkeypatch, best, built, chosen):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: best)
    monkeypatch.setattr(_build_info, "cpu_libraries", built)
    if chosen:
        assert build._choose_cpu_library() == chosen
    else:
        with pytest.raises(ImportError, match="built only for avx512, but torch uses avx2"):
            build._choose_cpu_library()


@pytest.mark.wiring
@pytest.mark.parametrize(
    "facts, said",
    [
        ({}, "built for 8.0 9.0+PTX, in use"),
        ({"card": (8, 6)}, "PTX, in use"),
        ({"card": (12, 0)}, "PTX, in use"),
        ({"nvcc": "13.2"}, "PTX, in use"),
        ({"nvcc": "12.8"}, "PTX, in use"),
        ({"card": None, "driver": None}, "torch finds no GPU"),
        ({"card": (7, 5)}, "not in use: the build holds no code for Card (compute capability 7.5)"),
        ({"card": (10, 3), "built": "10.0a+PTX"}, "holds no code"),
        ({"card": (12, 0), "nvcc": "13.2"}, "CUDA 13.0 cannot compile the PTX of CUDA 13.2"),
        ({"driver": "12.8"}, "driver supports CUDA 12.8, and paddle_ops was built with CUDA 13.0"),
        ({"torch": None}, "Install a CUDA build of torch"),
        ({"built": ""}, "because there is no nvcc on PATH. Once that is put right, rebuild"),
        ({"built": "", "torch": None, "hip": "7.1"}, "has no ROCm kernels"),
    ],
)
def test_the_description_gives_the_true_state_of_the_cuda_kernels(monkeypatch, facts, said):
    versions = {"nvcc": "13.0", "driver": "13.0", "torch": "13.0", "hip": None}
    facts = versions | {"built": "8.0 9.0+PTX", "card": (9, 0)} | facts
    for owner, name, value in [
        (_build_info, "cuda_architectures", facts["built"]),
        (_build_info, "cuda_version", facts["nvcc"]),
        (_build_info, "cuda_left_out", "there is no nvcc on PATH"),
        (torch.version, "cuda", facts["torch"]),
        (torch.version, "hip", facts["hip"]),
        (torch.cuda, "is_available", lambda: bool(facts["card"])),
        (torch.cuda, "device_count", lambda: 1),
        (torch.cuda, "get_device_capability", lambda index: facts["card"]),
        (torch.cuda, "get_device_name", lambda index: "Card"),
        (build, "_driver_version", lambda: facts["driver"]),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    monkeypatch.setattr(build, "WHY_NO_CUDA", build._why_no_cuda())
    assert said in paddle_ops.describe_build()


@pytest.mark.wiring
def test_the_package_ships_its_types():
    assert (Path(paddle_ops.__file__).parent / "py.typed").is_file()
