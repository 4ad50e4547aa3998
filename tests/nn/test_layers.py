import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.nn.utils import prune

from paddle_ops import SparseMatrix, nn
from tests import reference
from tests.support import assert_near, exact, offsets_of

pytestmark = pytest.mark.wiring

OFFSETS = offsets_of([2, 0, 4, 1])

# How to build each layer, and what it must compute from x and its parameters.
SEQUENCE_LAYERS = {
    "ContextProjection": (
        partial(nn.ContextProjection, 4, 2, -3, trainable_padding=True),
        lambda x, padding: reference.context_projection(x, OFFSETS, -3, 2, padding),
    ),
    "ContextProjection-defaults": (
        partial(nn.ContextProjection, 4, 4),
        lambda x: reference.context_projection(x, OFFSETS, -2, 4),
    ),
    "AddPositionEncoding": (
        partial(nn.AddPositionEncoding, 2.0, 0.5, base=50.0, interleaved=True),
        lambda x: reference.position_encoding(x, OFFSETS, 2.0, 0.5, 0, 50.0, True),
    ),
    "SequenceConv": (
        partial(nn.SequenceConv, 4, 4, 3, -2, trainable_padding=True),
        lambda x, weight, bias, pad: reference.sequence_conv(x, OFFSETS, weight, bias, -2, pad),
    ),
    "SequenceConv-defaults": (
        partial(nn.SequenceConv, 4, 5, 3, bias=False),
        lambda x, weight: reference.sequence_conv(x, OFFSETS, weight, None, -1),
    ),
    "RowConv": (
        partial(nn.RowConv, 4, 3, -2),
        lambda x, weight, bias: reference.row_conv(x, OFFSETS, weight, bias, -2),
    ),
    "SequencePool": (
        partial(nn.SequencePool, "sqrt", -1.0),
        lambda x: reference.sequence_pool(x, OFFSETS, "sqrt", -1.0),
    ),
}
BUILDERS = {name: build for name, (build, _) in SEQUENCE_LAYERS.items()} | {
    "SparseLinear": lambda: nn.SparseLinear(SparseMatrix.from_dense(exact(3, 4).relu())),
    "EmbeddingBag": partial(nn.EmbeddingBag, 7, 4),
}


def trained(name):
    layer = BUILDERS[name]()
    for parameter in layer.parameters():
        parameter.data = exact(*parameter.shape)
    return layer


def run(layer, x):
    if isinstance(layer, nn.EmbeddingBag):
        return layer(torch.arange(7, device=x.device), OFFSETS[:-1])
    return layer(x) if isinstance(layer, nn.SparseLinear) else layer(x, OFFSETS)


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_results_and_gradients(name, device):
    layer, x = trained(name).to(device), exact(7, 4, device=device).requires_grad_()
    leaves = [x, *layer.parameters()]
    actual, expected = run(layer, x), SEQUENCE_LAYERS[name][1](*leaves)
    assert_near(actual, expected)
    grad = exact(*actual.shape)
    gradients = [torch.autograd.grad(out, leaves, grad.to(out)) for out in (actual, expected)]
    for ours, theirs in zip(*gradients):
        assert_near(ours, theirs)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_layer_survives_saving_copying_and_moving(name, device):
    layer, x, file = trained(name), exact(7, 4), io.BytesIO()
    expected = run(layer, x)
    torch.save(layer.state_dict(), file)
    loaded = BUILDERS[name]()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    moved = copy.deepcopy(layer).to(device, torch.float64)
    for parameter in layer.parameters():
        parameter.data.fill_(torch.nan)
    for other in copies:
        assert torch.equal(run(other, x), expected) and repr(other) == repr(layer)
    out = run(moved, x.to(device, torch.float64))
    assert out.dtype == torch.float64
    assert_near(expected, out)


@pytest.mark.parametrize("name", ["AddPositionEncoding", "SequenceConv", "RowConv"])
def test_a_residual_connection_on_jagged_input(name, device):
    layer, rows = trained(name).to(device), exact(7, 4, device=device).requires_grad_()
    x = torch.nested.nested_tensor_from_jagged(rows, OFFSETS.to(device))
    outs = (x + layer(x)).values(), rows + layer(rows, OFFSETS)
    assert torch.equal(*outs)
    assert_near(*(torch.autograd.grad(out.square().sum(), rows)[0] for out in outs))


def test_initial_parameters():
    conv, row = nn.SequenceConv(20, 30, 5, trainable_padding=True), nn.RowConv(200, 4)
    for parameter, bound in [(conv.weight, 0.1), (conv.bias, 0.1), (row.weight, 0.5)]:
        assert 0.8 * bound < parameter.abs().max() <= bound
    for layer in (conv, nn.ContextProjection(20, 5, trainable_padding=True)):
        assert torch.equal(layer.padding_weight, torch.zeros(4, 20))


def test_position_encoding_takes_a_start():
    layer, x = nn.AddPositionEncoding(), exact(2, 5, 4)
    assert torch.equal(layer(x[:, 3:], start=3), layer(x)[:, 3:])


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(("length", "padding"), [(3, 1), (3, 2), (1, 0), (3, "same"), (4, "same")])
def test_from_conv1d(length, padding, device):
    conv = torch.nn.Conv1d(4, 5, length, padding=padding, bias=length == 3).double()
    x = torch.randn(2, 6, 4, dtype=torch.float64)
    expected = conv(x.mT).mT[:, :6]
    actual = nn.SequenceConv.from_conv1d(conv.to(device))(x.to(device))
    assert_near(actual, expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(prune.identity(layer, "bias"), "weight", 0.5),
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
    ids=["prune", "weight_norm", "spectral_norm", "parametrized"],
)
@pytest.mark.parametrize("kind", ["Conv1d", "Linear"])
def test_converters_see_weights_that_changed_since_the_last_call(kind, wrap):
    is_conv, x = kind == "Conv1d", torch.randn(2, 6, 4, dtype=torch.float64)
    trained, loaded = (
        wrap((torch.nn.Conv1d(4, 5, 1) if is_conv else torch.nn.Linear(4, 5)).double())
        for _ in range(2)
    )
    loaded.load_state_dict(trained.state_dict())
    layer = (nn.SequenceConv.from_conv1d if is_conv else nn.SparseLinear.from_linear)(loaded)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert_near(layer(x), trained.eval()(x.mT).mT if is_conv else trained.eval()(x))


@pytest.mark.parametrize(
    "option", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}], ids=str
)
def test_from_conv1d_refuses_what_it_cannot_reproduce(option):
    with pytest.raises(ValueError, match=f"conv.{next(iter(option))} is"):
        nn.SequenceConv.from_conv1d(torch.nn.Conv1d(4, 4, 3, **option))


@pytest.mark.parametrize("name", ["ContextProjection", "SequenceConv", "RowConv", "SparseLinear"])
def test_input_of_another_width_is_refused(name):
    with pytest.raises(ValueError, match=r"\[7, 6\], expected a last dimension of 4"):
        run(trained(name), exact(7, 6))


def test_bad_options_are_refused_at_construction():
    for build, match in [
        (lambda: nn.ContextProjection(4, 0), "context_length is 0"),
        (lambda: nn.AddPositionEncoding(alpha=-1), "alpha is -1"),
        (lambda: nn.SequenceConv(0, 4, 3), "in_features is 0"),
        (lambda: nn.RowConv(-1, 3), "dim is -1"),
        (lambda: nn.SequencePool("median"), "reduce is 'median'"),
    ]:
        with pytest.raises(ValueError, match=match):
            build()


@pytest.mark.parametrize(
    ("make", "offsets"),
    [
        (lambda: nn.SequenceConv(4, 4, 3), [offsets_of([2, 3])]),
        (lambda: nn.RowConv(4, 3, bias=True), [offsets_of([2, 3])]),
        (lambda: nn.SparseLinear(torch.eye(4).to_sparse()), []),
    ],
    ids=["SequenceConv", "RowConv", "SparseLinear"],
)
def test_training_only_the_bias_does_not_keep_the_input(make, offsets):
    layer, x = make().requires_grad_(False), exact(5, 4).requires_grad_()
    wanted = [x, layer.bias.requires_grad_()]
    expected = torch.autograd.grad((x + layer(x, *offsets)).sum(), wanted)
    hidden = x.clone()
    hidden += layer(hidden, *offsets)
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), wanted), expected)
