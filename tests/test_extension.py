import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet

import paddle_ops
from paddle_ops import _build_info, _extension


def test_the_cpu_library_is_the_one_that_torch_was_told_to_use():
    wanted = os.environ.get("ATEN_CPU_CAPABILITY") or torch.backends.cpu.get_cpu_capability()
    expected = wanted.lower() if wanted.lower() in ("avx2", "avx512") else "baseline"
    loaded = [Path(path).name.partition(".")[0] for path in torch.ops.loaded_libraries]
    assert [name for name in loaded if name.startswith("_cpu_")] == [f"_cpu_{expected}"]
    assert f"CPU kernels:  {expected} in use" in paddle_ops.describe_build()


def test_a_kernels_value_error_survives_a_torch_that_loses_its_type():
    def kernel(*args):
        try:
            torch.ops.paddle_ops.sequence_reverse_out(*args)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    call, offsets = _extension.with_value_errors(kernel), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=r"^out has 3 rows, expected 2"):
        call(torch.empty(3, 1), torch.ones(2, 1), offsets)
    with pytest.raises(RuntimeError, match="missing value for argument"):
        call(torch.empty(2, 1))


@pytest.mark.wiring
def test_the_module_prints_the_build():
    printed = subprocess.check_output(
        [sys.executable, "-m", "paddle_ops"],
        cwd=Path(paddle_ops.__file__).parents[1],
        text=True,
    )
    assert f"CPU kernels:  {_extension.CPU_LIBRARY} in use" in printed
    assert f"Running on:   torch {torch.__version__}" in printed
    assert (_extension.WHY_NO_CUDA or _build_info.cuda_architectures) in printed


@pytest.mark.wiring
@pytest.mark.skipif(_extension.WHY_NO_CUDA is None, reason="the CUDA kernels are loaded")
def test_a_cuda_tensor_without_cuda_kernels_says_what_to_do():
    advice = "Install a CUDA build" if _build_info.cuda_architectures else "PADDLE_OPS_CUDA=1 pip"
    kernel = torch.ops.paddle_ops.sequence_reverse_out.default
    arguments = torch.empty(2, 1), torch.ones(2, 1), torch.tensor([0, 2])
    with pytest.raises(RuntimeError, match=f"Got a CUDA tensor, but .*{advice}"):
        kernel.redispatch(DispatchKeySet(DispatchKey.CUDA), *arguments)


@pytest.mark.wiring
def test_a_build_without_nvcc_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(_build_info, "cuda_architectures", "")
    assert "PADDLE_OPS_CUDA=1 pip install" in _extension._why_no_cuda()


@pytest.mark.wiring
def test_the_package_ships_its_types():
    assert (Path(paddle_ops.__file__).parent / "py.typed").is_file()
