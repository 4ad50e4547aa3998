import copy

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from paddle_ops import nn
from tests.support import assert_near

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated"),
]

WRAPS = {
    "plain": lambda layer: layer,
    "prune": lambda layer: prune.l1_unstructured(prune.identity(layer, "bias"), "weight", 0.5),
    "weight_norm": torch.nn.utils.weight_norm,
    "spectral_norm": torch.nn.utils.spectral_norm,
    "parametrized_weight_norm": parametrizations.weight_norm,
    "parametrized_spectral_norm": parametrizations.spectral_norm,
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("frozen", ["weight", "bias", "neither"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_what_is_frozen_stays_frozen(wrap, frozen, mode):
    linear = WRAPS[wrap](torch.nn.Linear(4, 5))
    for name, parameter in linear.named_parameters():
        parameter.requires_grad_(frozen not in name)
    with mode():
        layer = nn.SparseLinear.from_linear(linear)
    assert layer.values.requires_grad == (frozen != "weight")
    assert layer.bias.requires_grad == (frozen != "bias")


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_source_does_not_change(wrap):
    linear, x = WRAPS[wrap](torch.nn.Linear(4, 5)), torch.randn(3, 4)
    for parameter in linear.parameters():
        torch.nn.init.normal_(parameter)  # A spectral norm's vectors are now far from settled.
    before = copy.deepcopy(linear.state_dict())
    layer = nn.SparseLinear.from_linear(linear)
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in linear.modules())
    assert_near(layer(x), linear.eval()(x))


@pytest.mark.parametrize(
    ("convert", "base", "method"),
    [
        (nn.SparseLinear.from_linear, torch.nn.Linear, "forward"),
        (nn.PackedConv1d.from_conv1d, torch.nn.Conv1d, "forward"),
        (nn.SequenceConv.from_conv1d, torch.nn.Conv1d, "_conv_forward"),
        (nn.RowConv.from_conv1d, torch.nn.Conv1d, "forward"),
    ],
)
def test_a_layer_that_computes_something_else_is_refused(convert, base, method):
    renamed, patched = type("Renamed", (base,), {})(1, 1, 1), base(1, 1, 1)
    assert len(list(convert(renamed).parameters())) == 2
    setattr(patched, method, lambda *arguments: None)
    for layer in (type("Other", (base,), {method: lambda *arguments: None})(1, 1, 1), patched):
        with pytest.raises(TypeError, match="with its own forward"):
            convert(layer)
