"""What setup.py decides to build, and real builds of tiny stand-ins for the kernels."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from build_support import installed_torch, targets

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.wiring
NVCC_CODES = {"12.4": "50 70 75 80 86 89 90", "13.0": "75 80 86 89 90 100 103 110 120 121"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a make-believe machine, whose nvcc is a shell script."""
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "CUDA_HOME": str(tmp_path)})

    def set_up(nvcc="13.0", cards=(), cuda="13.0", hip=None, compiles="true", **variables):
        os.environ.update(variables)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(targets, "_cards_present", lambda: list(cards))
        if nvcc:
            script = tmp_path / "bin/nvcc"
            script.parent.mkdir()
            script.write_text(f"""#!/bin/sh
                case $1 in
                  --version) echo "Cuda compilation tools, release {nvcc}, V{nvcc}.1";;
                  --list-gpu-code) printf 'sm_%s\\n' {NVCC_CODES[nvcc]};;
                  *) {compiles};;
                esac""")
            script.chmod(0o755)

    return set_up


@pytest.mark.parametrize(
    "facts, architectures",
    [
        ({}, "7.5 8.0 9.0+PTX 10.0 12.0"),
        ({"nvcc": "12.4"}, "7.5 8.0 9.0+PTX"),
        ({"cuda": None}, "7.5 8.0 9.0+PTX 10.0 12.0"),
        ({"cards": [120, 86, 86, 61]}, "8.6 12.0+PTX"),
        ({"cards": [120], "nvcc": "12.4"}, "9.0+PTX"),
        ({"cards": [90], "TORCH_CUDA_ARCH_LIST": ""}, "9.0+PTX"),
        ({"cards": [90], "TORCH_CUDA_ARCH_LIST": "native"}, "9.0+PTX"),
        ({"TORCH_CUDA_ARCH_LIST": ""}, "7.5 8.0 9.0+PTX 10.0 12.0"),
        ({"cards": [90], "TORCH_CUDA_ARCH_LIST": "10.0a;Ampere"}, "8.0 8.6+PTX 10.0a"),
        ({"cards": [90], "PADDLE_OPS_BUILD_FOR": "this-machine"}, "9.0+PTX"),
        ({"cards": [90], "PADDLE_OPS_BUILD_FOR": "any-machine"}, "7.5 8.0 9.0+PTX 10.0 12.0"),
    ],
)
def test_the_architectures_suit_the_cards_and_nvcc(machine, facts, architectures):
    machine(**facts)
    assert targets.find_cuda().architectures == architectures


@pytest.mark.parametrize(
    "facts, reason",
    [
        ({"nvcc": None}, "there is no nvcc in CUDA_HOME"),
        ({"cards": [70]}, "compute capability 7.0, and the kernels need 7.5"),
        ({"compiles": "echo 'x.h:1: error: gcc is too new'; exit 1"}, "error: gcc is too new"),
        ({"TORCH_CUDA_ARCH_LIST": "nine"}, "TORCH_CUDA_ARCH_LIST is 'nine'"),
    ],
)
def test_what_cannot_work_is_left_out_unless_it_is_demanded(machine, facts, reason):
    machine(**facts)
    assert reason in targets.find_cuda()
    os.environ["PADDLE_OPS_CUDA"] = "1"
    with pytest.raises(SystemExit, match=reason):
        targets.find_cuda()


@pytest.mark.parametrize(
    "facts, reason",
    [
        ({"PADDLE_OPS_CUDA": "0"}, "PADDLE_OPS_CUDA was 0"),
        ({"cuda": None, "hip": "7.1"}, "ROCm"),
        ({"cuda": None, "PADDLE_OPS_BUILD_FOR": "this-machine"}, "its torch has no CUDA"),
        ({"PADDLE_OPS_BUILD_FOR": "this-machine"}, "its torch saw no GPU"),
    ],
)
def test_what_is_not_wanted_is_left_out(machine, facts, reason):
    machine(**facts)
    assert reason in targets.find_cuda()


@pytest.mark.parametrize("best, name", [("AVX2", "avx2"), ("DEFAULT", "baseline")])
def test_a_build_for_this_machine_has_one_instruction_set(machine, monkeypatch, best, name):
    monkeypatch.setattr(targets.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: best)
    assert list(targets.instruction_sets()) == ["baseline", "avx2", "avx512"]
    machine(PADDLE_OPS_BUILD_FOR="this-machine")
    assert list(targets.instruction_sets()) == [name]


@pytest.mark.parametrize("variable, value", [("PATH", ".venv/bin"), ("PWD", "src/deep")])
def test_torch_is_found_from_the_separate_environment_that_uv_builds_in(
    monkeypatch, tmp_path, variable, value
):
    environment = {"base": tmp_path / ".venv", "platbase": tmp_path / ".venv"}
    packages = Path(sysconfig.get_path("platlib", "posix_prefix", environment))
    (packages / "torch").mkdir(parents=True)
    (packages / "torch/__init__.py").touch()
    monkeypatch.setattr(installed_torch, "_own_folders", list)
    monkeypatch.setattr(os, "environ", {"PATH": "/", "PWD": "/"})
    assert installed_torch.find() is None
    os.environ[variable] = str(tmp_path / value)
    assert str(packages) in installed_torch.find()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_edited_cuda_header_is_compiled_even_beside_a_torch_for_another_cuda(tmp_path):
    shutil.copytree(ROOT / "build_support", tmp_path / "build_support")
    shutil.copy(ROOT / "setup.py", tmp_path)
    files = {
        "paddle_ops/__init__.py": "",
        "csrc/build_info.cpp": "extern const char kFact[] = PADDLE_OPS_CUDA_ARCHITECTURES;",
        "csrc/cpu/a.cpp": "",
        "csrc/cuda/a.cu": '#include "cuda/a.cuh"\n__device__ char text[] = TEXT;',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = "import torch; torch.version.cuda = VERSION; __file__ = 'setup.py'\n"
    script += "exec(open(__file__).read())"
    options = {"PADDLE_OPS_BUILD_FOR": "this-machine", "PADDLE_OPS_CUDA": "1"}
    environment = os.environ | options | {"TORCH_CUDA_ARCH_LIST": "8.0"}
    for text, torch_cuda in [("first text", None), ("second text", None), ("third text", "99.0")]:
        (tmp_path / "csrc/cuda/a.cuh").write_text(f'#define TEXT "{text}"')
        command = [sys.executable, "-c", script.replace("VERSION", repr(torch_cuda)), "build_ext"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        (library,) = tmp_path.glob("build/lib*/paddle_ops/_cuda.*")
        assert text.encode() in library.read_bytes()
