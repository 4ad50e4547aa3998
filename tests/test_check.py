"""`python -m paddle_ops check` passes, and fails when it should."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paddle_ops
from paddle_ops import check
from paddle_ops.check.cases import CASES
from paddle_ops.check.sample import Sample
from tests.support import EMULATED


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_passes(case, device, monkeypatch):
    if EMULATED:  # The other tests cover the dtypes there.
        monkeypatch.setattr(check, "DTYPES", [torch.float16])
    assert check.check([case], [device]) == []


@pytest.mark.wiring
def test_the_cases_reach_every_entry_of_the_library():
    with torch.autograd.profiler.profile() as profile:
        for case in CASES:
            for layout in ("short segments", "long segments"):
                check._results(case.ours, Sample(layout, "cpu", torch.float32, "cpu"))
    reached = {event.name() for event in profile.kineto_results.events()}
    entries = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("paddle_ops::_")}
    assert entries - reached == {"paddle_ops::_reread_config"}  # It runs no kernel.


def _one_element_is_off(out):
    return out + (torch.arange(out.numel(), device=out.device) == 3).view_as(out) * 0.25


def _raise(out):
    raise RuntimeError("an illegal memory access\nand advice")


@pytest.mark.wiring
@pytest.mark.parametrize(
    "spoil, said",
    [
        (_one_element_is_off, "torch.bfloat16, short segments: result 1 is off by"),
        (lambda out: out * torch.nan, "result 1 is off by inf"),
        (lambda out: out[1:], "result 1 is off by inf"),
        (lambda out: 2 * out - out.detach(), "gradient of x is off by"),
        (lambda out: out.detach(), "gradient of x is off by inf"),
        (lambda out: out.flip(0) if len(out) > 2000 else out, "long segments: result 1"),
        (_raise, "RuntimeError: an illegal memory access\n"),
    ],
)
def test_a_planted_fault_fails_the_check(monkeypatch, capsys, spoil, said):
    reverse = paddle_ops.sequence_reverse
    monkeypatch.setattr(paddle_ops, "sequence_reverse", lambda *args: spoil(reverse(*args)))
    assert check.main(["sequence_reverse"]) == 1
    printed = capsys.readouterr().out
    assert said in printed and "FAILED" in printed and "Passed" not in printed


@pytest.mark.wiring
def test_the_command_needs_nothing_but_torch():
    absent = ["numpy", "scipy", "pytest", "hypothesis", "tests", "torch_geometric"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "runpy.run_module('paddle_ops', run_name='__main__')"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "check", "matmul sum"],
        cwd=Path(paddle_ops.__file__).parents[1],
        text=True,
    )
    assert "CPU kernels:" in printed and "matmul sum" in printed and "Passed" in printed


@pytest.mark.wiring
def test_a_name_that_matches_nothing_is_no_pass():
    assert check.main(["no such operator"]) == 2
