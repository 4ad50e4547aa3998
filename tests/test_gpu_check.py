"""How tools/gpu_check.py runs its steps, with stand-ins for them."""

import sys

import pytest

from tools import gpu_check

pytestmark = pytest.mark.wiring


def test_a_run_that_is_out_of_time_keeps_what_it_has(monkeypatch, tmp_path):
    def python(source):
        return [sys.executable, "-S", "-c", source]

    slow = "import time\ntry: time.sleep(60)\nexcept KeyboardInterrupt: print('3 failed so far')"
    first = {"good": python("print('fine')"), "bad": python("1 / 0"), "slow": python(slow)}
    stages = [gpu_check.Stage(first, 480), gpu_check.Stage({"late": python("")}, 480)]
    monkeypatch.setattr(gpu_check, "stages", lambda args: stages)
    seconds = str(gpu_check.GRACE_SECONDS + 2)
    assert gpu_check.main(["--rehearse", "--seconds", seconds, "--logs", str(tmp_path)]) == 1
    lines = {line[:12].strip(): line for line in (tmp_path / "summary.txt").open()}
    assert "passed" in lines["good"] and "fine" in lines["good"]
    assert "FAILED" in lines["bad"] and "ZeroDivisionError" in lines["bad"]
    assert "cut short" in lines["slow"] and "3 failed so far" in lines["slow"]
    assert "not reached" in lines["late"]
