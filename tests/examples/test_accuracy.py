"""The examples on public data sets, if the folder that PADDLE_OPS_DATA names has them."""

import os
import re
from pathlib import Path

import pytest

from examples import dlrm, graph_networks, recommender

pytestmark = pytest.mark.wiring


def data_set(name):
    folder = os.environ.get("PADDLE_OPS_DATA")
    if not folder or not (path := Path(folder) / name).exists():
        pytest.skip(f"PADDLE_OPS_DATA names no folder that holds {name}")
    return str(path)


# The papers report 81.5% and 83.0%.
@pytest.mark.parametrize(("model", "least"), [("gcn", 81.0), ("gat", 82.0)])
def test_cora_over_ten_seeds(model, least, device, capsys):
    options = ["--models", model, "--seeds", "10", "--device", device]
    graph_networks.main(["--data", data_set("graph_cora.npz"), *options])
    (accuracy,) = re.findall(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)
    assert float(accuracy) >= least


def test_movietweetings(device, capsys):
    """The same model in stock PyTorch reaches an RMSE of 1.739."""
    options = ["--held-out", "last", "--device", device]
    recommender.main(["--data", data_set("ids_movietweetings.npz"), *options])
    assert float(capsys.readouterr().out.split()[-1]) <= 1.75


def test_clicks_from_movietweetings(device, capsys):
    """Predicting the mean gives a log loss of 0.693."""
    dlrm.main(["--data", data_set("ids_movietweetings.npz"), "--device", device])
    assert float(capsys.readouterr().out.split()[-1]) <= 0.58
