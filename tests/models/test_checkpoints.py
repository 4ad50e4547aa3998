import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn import Linear, Sequential
from torch.nn.utils import prune
from torch.testing import assert_close

from paddle_ops import SparseMatrix, load_sparsified, nn, resize_for_checkpoint, sparsify
from tests.models.pruning import encoder_layer, pruned, sparse_names, tied_pair

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def by_torch(saved, fresh, folder):
    torch.save(saved.state_dict(), folder / "model.pt")
    return load_sparsified(fresh, torch.load(folder / "model.pt"))


def by_dcp(saved, fresh, folder):
    dcp.save({"model": saved.state_dict()}, checkpoint_id=folder)
    model = resize_for_checkpoint(fresh, folder, prefix="model.")
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    return model


each_route = pytest.mark.parametrize("reload", [by_torch, by_dcp])


@each_route
@pytest.mark.parametrize("keeps_masks", [False, True])
@pytest.mark.parametrize("start", ["dense", "other nnz"])
def test_a_new_model_takes_the_sparse_layers(reload, keeps_masks, start, device, tmp_path):
    saved = sparsify(pruned(encoder_layer().to(device), keeps_masks=keeps_masks))
    fresh = encoder_layer() if start == "dense" else sparsify(pruned(encoder_layer(), 0.9))
    model, x = reload(saved, fresh.to(device), tmp_path), torch.randn(2, 3, 8, device=device)
    assert sparse_names(model) == ["linear1", "linear2"]
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert_close(model(x), saved(x), rtol=0, atol=0)


@each_route
@pytest.mark.parametrize("is_tied", [False, True])
def test_ties_follow_the_checkpoint(reload, is_tied, tmp_path):
    saved, x = tied_pair(), torch.randn(3, 6)
    if not is_tied:
        saved[2] = Linear(6, 6)
    model = reload(sparsify(pruned(saved)), tied_pair(), tmp_path)
    assert (model[0].values is model[2].values) == is_tied
    assert_close(model(x), saved(x))


@each_route
@pytest.mark.parametrize("has_values", [False, True])
def test_a_sparse_parameter_takes_another_size_and_order(reload, has_values, tmp_path):
    values = torch.randn(4) if has_values else None
    saved = nn.SparseParameter(SparseMatrix.coo([2, 0, 1, 0], [0, 1, 2, 2], values, (3, 3)))
    eye = SparseMatrix.from_dense(torch.eye(3))
    model = reload(
        saved, nn.SparseParameter(eye if has_values else eye.with_values(None)), tmp_path
    )
    assert torch.equal(model().to_dense(), saved().to_dense())


@each_route
def test_a_sparse_layer_that_was_pruned_again_keeps_its_mask(reload, tmp_path):
    saved, x = sparsify(pruned(Sequential(Linear(6, 8)))), torch.randn(3, 6)
    prune.l1_unstructured(saved[0], "values", 0.5)
    model = reload(saved, Sequential(Linear(6, 8)), tmp_path)
    assert torch.equal(model[0].values_mask, saved[0].values_mask)
    assert_close(model(x), saved(x))


def test_a_model_on_the_meta_device_is_assigned_its_tensors():
    saved, x = sparsify(pruned(Sequential(Linear(6, 4)))), torch.randn(3, 6)
    model = load_sparsified(
        Sequential(Linear(6, 4, device="meta")), saved.state_dict(), assign=True
    )
    assert_close(model(x), saved(x))


@each_route
def test_a_checkpoint_of_another_shape_swaps_nothing(reload, tmp_path):
    saved = sparsify(pruned(Sequential(Linear(6, 4), Linear(4, 5))))
    fresh = Sequential(Linear(6, 4), Linear(4, 3))
    with pytest.raises(ValueError, match=r"1.shape is \[5, 4\], expected \[3, 4\]"):
        reload(saved, fresh, tmp_path)
    assert sparse_names(fresh) == []


def test_a_wrong_prefix_is_named(tmp_path):
    model = sparsify(pruned(Sequential(Linear(6, 4))))
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"such as 'model.0.indptr'.*prefix=''"):
        resize_for_checkpoint(model, tmp_path)


def test_a_dense_checkpoint_of_the_same_pattern_keeps_the_order_of_values():
    layer = nn.SparseLinear(SparseMatrix.coo([1, 0, 0], [0, 2, 1], torch.ones(3), (2, 3)), False)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 1, 2], [3, 0, 0]])})
    assert layer.values.tolist() == [3, 2, 1]
    layer.load_state_dict({"weight": torch.tensor([[4.0, 0, 5], [6, 0, 0]])})
    assert layer.weight.to_dense().tolist() == [[4, 0, 5], [6, 0, 0]]


def test_a_sparse_layer_loads_a_dense_one_that_still_has_its_masks():
    source, x = pruned(Sequential(Linear(6, 6)), 0.9, keeps_masks=True), torch.randn(2, 6)
    prune.l1_unstructured(source[0], "bias", 0.5)
    model = sparsify(pruned(Sequential(Linear(6, 6))))
    model.load_state_dict(source.state_dict())
    assert_close(model(x), source(x))


def test_tied_layers_load_from_safetensors_which_stores_them_once(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, x, path = sparsify(pruned(tied_pair())), torch.randn(2, 6), tmp_path / "model"
    safetensors.save_model(source, path)
    model = load_sparsified(tied_pair(), safetensors.load_file(path), strict=False)
    assert model[0].values is model[2].values
    assert_close(model(x), source(x))
    model = sparsify(pruned(tied_pair()))
    safetensors.load_model(model, path)
    assert_close(model(x), source(x))
