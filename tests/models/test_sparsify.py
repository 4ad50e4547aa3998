import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.nn import Linear, Sequential
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from paddle_ops import load_sparsified, nn, sparsify, to_stock
from tests.models.pruning import encoder_layer, pruned, sparse_names, tied_pair

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


@pytest.mark.parametrize("keeps_masks", [False, True])
def test_layers_with_enough_zeros_are_swapped(keeps_masks, device):
    layers = [pruned(Linear(7, 7), amount, keeps_masks) for amount in (0.9, 0.7, 0.6)]
    model, x = Sequential(*layers).to(device).eval(), torch.randn(3, 7, device=device)
    model[0].requires_grad_(False)
    expected = model(x)
    assert sparsify(model) is model and sparse_names(model) == ["0", "1"]
    assert_close(model(x), expected)
    assert [layer.values.requires_grad for layer in model[:2]] == [False, True]
    assert not any(layer.training for layer in model.modules())
    assert sparse_names(sparsify(model, min_zeros=0.5)) == ["0", "1", "2"]


def test_a_lone_layer_is_returned_and_stays_as_it_was():
    dense, x = pruned(Linear(7, 7), keeps_masks=True), torch.randn(3, 7)
    sparse = sparsify(dense)
    assert isinstance(sparse, nn.SparseLinear) and prune.is_pruned(dense)
    assert_close(sparse(x), dense(x))


def test_a_parametrized_layer_is_swapped():
    model, x = Sequential(parametrizations.spectral_norm(pruned(Linear(7, 7)))), torch.randn(3, 7)
    expected = model.eval()(x)
    assert sparse_names(sparsify(model)) == ["0"]
    assert_close(model(x), expected)


def test_tied_weights_stay_tied_and_train_alike(device):
    dense, x = pruned(tied_pair(), keeps_masks=True).to(device), torch.randn(3, 6, device=device)
    model = sparsify(to_stock(pruned(tied_pair())).to(device))
    assert sparse_names(model) == ["0", "2"] and model[0].values is model[2].values
    stock = to_stock(model)
    assert stock[0].weight is stock[2].weight
    for each in (model, stock):
        each(x).sum().backward()
    assert_close(model[0].values.grad, stock[0].weight.grad[stock[0].weight != 0])
    sparsify(dense)
    assert dense[0].values is dense[2].values


def test_a_layer_under_two_names_stays_one_and_a_tied_bias_stays_tied():
    layer = pruned(Linear(6, 6))
    model = Sequential(layer, layer, Linear(6, 6))
    model[2].bias = layer.bias
    sparsify(model)
    assert sparse_names(model) == ["0", "1"] and model[0] is model[1]
    assert model[0].bias is model[2].bias


@pytest.mark.parametrize("tie", ["embedding", "transposed", "other mask", "excluded"])
def test_a_tie_that_a_sparse_layer_cannot_keep_stays_dense(tie):
    model = pruned(tied_pair())
    if tie == "embedding":
        model[2] = torch.nn.Embedding(6, 6)
        model[2].weight = model[0].weight
    elif tie == "transposed":
        model[2].weight = torch.nn.Parameter(model[0].weight.detach().T)
    elif tie == "other mask":
        prune.l1_unstructured(model[2], "weight", 0.95)
    assert sparse_names(sparsify(model, exclude=["2"] if tie == "excluded" else [])) == []


class Doubling(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.own = Linear(6, 6), Linear(6, 6), Doubling(6, 6)
        self.inner = torch.nn.ModuleDict({"read": Linear(6, 6), "called": Linear(6, 6)})
        torch.nn.init.normal_(self.called.weight)

    def forward(self, x):
        x = self.called(x.to(self.called.weight.dtype))
        return self.own(self.inner.called(self.by_hand(x)))

    @torch.no_grad()
    def by_hand(self, x):
        return F.linear(x, self.read.weight) @ self.inner.read.weight.t()


def test_layers_that_are_read_or_compute_something_else_stay_dense():
    model, x = pruned(Reader()), torch.randn(3, 6)
    expected = model(x)
    assert sparse_names(sparsify(model)) == ["called", "inner.called"]
    assert_close(model(x), expected)


def test_hooks_move_to_the_sparse_layer():
    model, x = Sequential(pruned(Linear(6, 6), keeps_masks=True)), torch.randn(3, 6)
    model[0].register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True)
    handle = model[0].register_forward_hook(lambda _, __, y: y + 1)
    expected = model(x)
    assert_close(sparsify(model)(x), expected)
    assert_close(to_stock(model)(x), expected)
    handle.remove()
    assert_close(model(x), expected - 1)


@pytest.mark.parametrize("swap", ["sparsify", "by hand"])
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_transformer_encoder_trains_and_evaluates(swap, is_stacked, is_masked, device):
    dense = torch.nn.TransformerEncoder(encoder_layer(), 2) if is_stacked else encoder_layer()
    model = copy.deepcopy(pruned(dense).to(device))
    if swap == "sparsify":
        names = {name.rpartition(".")[2] for name in sparse_names(sparsify(model))}
        assert names == {"linear1", "linear2"}
    else:
        layer = model.layers[1] if is_stacked else model
        layer.linear2 = nn.SparseLinear.from_linear(layer.linear2)
    x = torch.randn(2, 5, 8, device=device)
    mask = (torch.arange(5) >= torch.tensor([[3], [5]])).to(device) if is_masked else None
    for is_training in (True, False):
        with torch.set_grad_enabled(is_training):
            expected = dense.train(is_training)(x, src_key_padding_mask=mask)
            for each in (model, copy.deepcopy(model), to_stock(model)):
                assert_close(each.train(is_training)(x, src_key_padding_mask=mask), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"min_zeros": 70}, "between 0 and 1"), ({"exclude": ["3"]}, "'3'"), ({}, "weight of 1 is")],
)
def test_bad_input_changes_nothing(arguments, message):
    model = Sequential(pruned(Linear(6, 6)), Linear(6, 6, device="meta"))
    with pytest.raises(ValueError, match=message):
        sparsify(model, **arguments)
    assert sparse_names(model) == []


def test_an_encoder_layer_that_was_pickled_with_its_fused_path_on_evaluates():
    layer, x = sparsify(pruned(encoder_layer())).eval(), torch.randn(2, 3, 8)
    expected = layer(x)
    layer.activation_relu_or_gelu = 1  # As version 0.1.0 left it.
    with torch.no_grad():
        assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    assert pickle.loads(pickle.dumps(encoder_layer())).activation_relu_or_gelu == 1


def test_a_layer_with_other_state_stays_dense():
    model = pruned(Sequential(*(Linear(6, 6) for _ in range(4))))
    model[0].register_buffer("weight_scale", torch.ones(1))
    model[1].gain = torch.nn.Parameter(torch.ones(1))
    model[2].observer = torch.nn.Identity()
    assert sparse_names(sparsify(model)) == ["3"]


@pytest.mark.parametrize("keeps_masks", [False, True])
@pytest.mark.parametrize("loads", [False, True])
def test_an_optimizer_from_before_the_swap_raises(keeps_masks, loads):
    model = Sequential(pruned(Linear(6, 6), keeps_masks=keeps_masks))
    stale = torch.optim.SGD(model.parameters())
    saved = sparsify(pruned(Sequential(Linear(6, 6)))).state_dict()
    load_sparsified(model, saved) if loads else sparsify(model)
    model(torch.ones(6)).sum().backward()
    with pytest.raises(RuntimeError, match="make the optimizer after"):
        stale.step()
    stale.add_param_group({"params": model[0].values})
    stale.step()


def test_a_dense_layer_can_go_on_training_beside_its_sparse_copy():
    dense = pruned(Linear(6, 6))
    optimizer, before = torch.optim.SGD(dense.parameters(), lr=1), dense.weight.detach().clone()
    (dense(torch.ones(6)) + sparsify(dense)(torch.ones(6))).sum().backward()
    optimizer.step()
    assert_close(dense.weight, before - 1)


def test_a_layer_that_starts_at_zero_can_still_train():
    model = Sequential(Linear(3, 3), Linear(3, 3).requires_grad_(False), Linear(3, 3))
    for layer in model[:2]:
        torch.nn.init.zeros_(layer.weight)
    prune.l1_unstructured(model[2], "weight", amount=1.0)
    assert sparse_names(sparsify(model)) == ["1", "2"]
