import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import recommender
from tests.optim.cases import assert_identical
from tests.test_distributed import ON_LOOPBACK

pytestmark = pytest.mark.wiring

ARRAYS = {"user": [0, 1, 2, 0], "item": [1, 1, 0, 0], "rating": [3, 7, 5, 4]}


def train(checkpoint, epochs, *options):
    recommender.main(["--checkpoint", str(checkpoint), "--epochs", str(epochs), *options])
    return torch.load(checkpoint)


def test_learns_and_resumes_with_identical_results(tmp_path, device, capsys):
    whole = train(tmp_path / "whole.pt", 5, "--device", device)
    lines = capsys.readouterr().out.splitlines()
    of_the_mean, of_the_model = (float(line.split()[-1]) for line in lines[-2:])
    assert of_the_model < of_the_mean / 2
    train(tmp_path / "new" / "parts.pt", 2, "--device", device)
    capsys.readouterr()
    resumed = train(tmp_path / "new" / "parts.pt", 5, "--device", device)
    assert capsys.readouterr().out.splitlines() == lines[2:]
    assert_identical(resumed["model"], whole["model"])
    assert_identical(resumed["optimizer"]["state"], whole["optimizer"]["state"])


def test_torchrun_continues_like_one_process(tmp_path):
    train(tmp_path / "two.pt", 1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    example = ["-m", "examples.recommender", "--epochs", "2", "--checkpoint", tmp_path / "two.pt"]
    result = subprocess.run(
        [sys.executable, *launch.split(), *example],
        cwd=Path(recommender.__file__).parents[1],
        env=os.environ | ON_LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch") == result.stdout.count("test RMSE") == 1
    expected = train(tmp_path / "one.pt", 2)["model"]
    torch.testing.assert_close(
        torch.load(tmp_path / "two.pt")["model"], expected, rtol=0, atol=1e-4
    )


def test_checkpoint_of_other_data_is_refused_and_kept(write_npz, tmp_path):
    before = train(tmp_path / "run.pt", 1, "--data", str(write_npz(ARRAYS)))
    with pytest.raises(SystemExit, match=r"Cannot resume.*size mismatch"):
        train(tmp_path / "run.pt", 2)
    assert_identical(torch.load(tmp_path / "run.pt")["model"], before["model"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": None}, "no array 'item'"),
        ({"user": [0, -1, 2, 0]}, r"user\[1\] is -1"),
        ({"rating": [1, 2]}, "expected 4 numbers"),
        ({"rating": [1, 2, float("nan"), 3]}, "NaN"),
        ({"user": [0], "item": [0], "rating": [1]}, "one rating"),
    ],
)
def test_bad_file_names_the_cause(write_npz, change, message):
    with pytest.raises(SystemExit, match=message):
        recommender.main(["--data", str(write_npz(ARRAYS | change))])
