import re
import sys

import pytest
import torch

from examples import graph_networks
from examples.graph_data import load_graph

pytestmark = pytest.mark.wiring

ARRAYS = {
    **{"indptr": [0, 1, 2, 2], "indices": [1, 0], "shape": [3, 3]},
    **{"feat_indptr": [0, 2, 3, 3], "feat_indices": [0, 1, 1], "feat_shape": [3, 2]},
    **{"feat_data": [1, 3, 0], "labels": [0, 1, 1]},
    **{"train_idx": [0], "val_idx": [1], "test_idx": [2]},
}


def test_both_networks_learn_the_generated_graph(device, capsys):
    graph_networks.main(["--epochs", "40", "--device", device])
    scores = dict(re.findall(r"(\w+) test accuracy: ([\d.]+)%", capsys.readouterr().out))
    assert float(scores["GCN"]) > 70 and float(scores["GAT"]) > 70  # Guessing gets 20.


def test_torch_geometric_models_learn_on_our_kernels(device, capsys, monkeypatch):
    stock = pytest.importorskip("torch_geometric.nn")
    from paddle_ops import geometric

    models, accelerate = [], geometric.accelerate
    monkeypatch.setattr(geometric, "accelerate", lambda x: models.append(x) or accelerate(x))
    graph_networks.main(["--torch-geometric", "--epochs", "40", "--device", device])
    scores = dict(re.findall(r"(\w+) test accuracy: ([\d.]+)%", capsys.readouterr().out))
    assert float(scores["GCN"]) > 70 and float(scores["GAT"]) > 70
    for model, layer in zip(models, (stock.GCNConv, stock.GATConv), strict=True):
        assert isinstance(model.first, layer)
        assert geometric.coverage(model) == {"first": "accelerated", "second": "accelerated"}


def test_a_missing_torch_geometric_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(SystemExit):
        graph_networks.main(["--torch-geometric"])
    assert "needs the package torch_geometric" in capsys.readouterr().err


def test_gat_returns_to_its_best_epoch(write_npz, monkeypatch):
    """The validation node contradicts the training node, so that more training only does harm."""
    data = load_graph(write_npz(ARRAYS))
    monkeypatch.setattr(graph_networks, "PATIENCE", 5)
    losses, cross_entropy = [], torch.nn.functional.cross_entropy

    def recorded(logits, labels):
        if not logits.requires_grad:
            losses.append(cross_entropy(logits, labels))
        return cross_entropy(logits, labels)

    monkeypatch.setattr(graph_networks.F, "cross_entropy", recorded)
    run = graph_networks.Run(graph_networks.make_model("gat", data), data)
    graph_networks.train_gat(run)
    assert losses[-6] == min(losses) == cross_entropy(*run.predict(data.validation))


def test_seeds_of_a_file(write_npz, capsys):
    options = ["--models", "gcn", "--epochs", "1", "--seeds", "2", "--first-seed", "3"]
    graph_networks.main(["--data", str(write_npz(ARRAYS)), *options])
    assert re.findall(r"(\w+) seed (\d)", capsys.readouterr().out) == [("GCN", "3"), ("GCN", "4")]


def test_features_are_normalised_by_row(write_npz):
    features = load_graph(write_npz(ARRAYS)).features
    assert features.to_dense().tolist() == [[0.25, 0.75], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feat_shape": None}, "no array 'feat_shape'"),
        ({"shape": [3, 4]}, "features for 3 nodes"),
        ({"feat_data": [1, float("nan"), 0]}, "feat_data holds NaN"),
        ({"labels": [0, 1, 2_000_000_000]}, r"labels\[2\] is 2000000000"),
        ({"test_idx": [3]}, r"test_idx\[0\] is 3"),
    ],
)
def test_bad_graph_names_the_array(write_npz, change, message):
    with pytest.raises(SystemExit, match=message):
        graph_networks.main(["--data", str(write_npz(ARRAYS | change))])
