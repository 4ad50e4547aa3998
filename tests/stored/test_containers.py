"""Files that earlier versions wrote must keep loading.

A new format adds a file, with `torch.save(stored_objects(), path)`, and replaces none.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from paddle_ops import SelectedRows, SparseMatrix, nn

pytestmark = pytest.mark.wiring

FOLDER = Path(__file__).parent
X, OFFSETS = torch.arange(12.0).view(4, 3), torch.tensor([0, 1, 4])


def containers():
    values = torch.tensor([1.0, 2.0, 4.0])
    return {
        "csr": SparseMatrix.csr([0, 2, 3], [2, 0, 1], values, (2, 3)),
        "csc_pattern": SparseMatrix.csc([0, 1, 1, 3], [1, 1, 0], None, (2, 3)),
        "coo": SparseMatrix.coo([1, 0, 1], [0, 2, 0], values, (2, 3)),
        "rows": SelectedRows(torch.tensor([3, 0, 3]), values[:, None], 5),
    }


def blank_layers(weight):
    return torch.nn.ModuleDict(
        {
            "projection": nn.ContextProjection(3, 3, trainable_padding=True),
            "conv": nn.SequenceConv(3, 2, 3, trainable_padding=True),
            "row_conv": nn.RowConv(3, 2),
            "linear": nn.SparseLinear(weight),
            "bag": nn.EmbeddingBag(5, 2),
        }
    )


def results(layers):
    special = {"linear": (X,), "bag": (OFFSETS[None],)}
    return {name: f(*special.get(name, (X, OFFSETS))).detach() for name, f in layers.items()}


def stored_objects():
    layers = blank_layers(containers()["coo"])
    for parameter in layers.parameters():
        parameter.data = torch.arange(1.0, parameter.numel() + 1).view(parameter.shape)
    return {"containers": containers(), "state": layers.state_dict(), "results": results(layers)}


def assert_same(loaded, expected):
    assert type(loaded) is type(expected)
    torch.testing.assert_close(loaded.values, expected.values, rtol=0, atol=0)
    assert torch.equal(loaded.to_dense(), expected.to_dense())


@pytest.mark.parametrize("name", ["format_1.pt", "format_1_with_checksum.pt"])
@pytest.mark.parametrize("weights_only", [True, False])
def test_an_earlier_file_loads(name, weights_only):
    stored = torch.load(FOLDER / name, weights_only=weights_only)
    for key, expected in containers().items():
        assert_same(stored["containers"][key], expected)
    layers = blank_layers(SparseMatrix.from_dense(torch.ones(2, 3)))
    layers.load_state_dict(stored["state"])
    torch.testing.assert_close(results(layers), stored["results"])


@pytest.mark.parametrize("key", ["csr", "csc_pattern", "coo", "rows"])
def test_round_trips(key, tmp_path):
    original = containers()[key]
    for zipped in (True, False):
        torch.save(original, tmp_path / "saved.pt", _use_new_zipfile_serialization=zipped)
        assert_same(torch.load(tmp_path / "saved.pt", weights_only=zipped), original)
    assert_same(pickle.loads(pickle.dumps(original)), original)
    assert_same(copy.deepcopy(original), original)


@pytest.mark.parametrize("key", ["csr", "csc_pattern", "coo", "rows"])
def test_torchs_old_format_loads_into_other_storage(key, device, tmp_path):
    def moved(storage, _):
        return torch.UntypedStorage(storage.nbytes(), device=device).fill_(255)

    original = containers()[key]
    torch.save(original, tmp_path / "saved.pt", _use_new_zipfile_serialization=False)
    loaded = torch.load(tmp_path / "saved.pt", map_location=moved, weights_only=False)
    assert_same(loaded.to("cpu"), original)


@pytest.mark.parametrize("key", ["csr", "rows"])
def test_a_later_format_is_refused(key, monkeypatch):
    original = containers()[key]
    later = original.__getstate__() | {"format": 99}
    monkeypatch.setattr(type(original), "__getstate__", lambda self: later)
    with pytest.raises(ValueError, match=r"format 99, .* upgrade paddle_ops"):
        pickle.loads(pickle.dumps(original))


def test_an_order_that_repeats_an_entry_is_refused(tmp_path):
    tampered = containers()["coo"]
    tampered.pattern.order[0] = tampered.pattern.order[1]
    torch.save(tampered, tmp_path / "saved.pt")
    with pytest.raises(ValueError, match="expected a permutation"):
        torch.load(tmp_path / "saved.pt")
    with pytest.raises(ValueError, match="expected a permutation"):
        pickle.loads(pickle.dumps(tampered))
