from functools import partial
from itertools import product

import pytest
import torch

from paddle_ops import nn, packed_conv1d
from paddle_ops.sequence import conv_routes
from paddle_ops.sequence.conv_routes import Direct, Gaps, Taps, Windows
from tests import reference
from tests.nn.test_from_linear import WRAPS
from tests.sequence.compare import LAYOUTS, assert_convolved, assert_matches
from tests.support import DTYPES, EMULATED, assert_near, exact, offsets_of, thinned

LENGTHS = [0, 1, 30, 2, 0, 4, 7, 0]
pytestmark = pytest.mark.filterwarnings(
    "ignore:(.*weight_norm. is deprecated|Using padding='same')"
)


def assert_convolves(lengths, shape, device, dtype=torch.float32, layout=torch.clone, **options):
    """`shape` is that of the weight."""
    offsets, mode = offsets_of(lengths, device), options.pop("padding_mode", "zeros")
    theirs = partial(reference.conv1d, mode=mode.replace("zeros", "constant"), **options)

    def ours(x, weight, bias):
        y, cut = packed_conv1d(x, offsets, weight, bias, padding_mode=mode, **options)
        assert cut.diff().tolist() == [len(s) for s in theirs(x, offsets, weight, bias)[:-1]]
        return y

    shapes = (sum(lengths), shape[1] * options.get("groups", 1)), shape, shape[:1]
    assert_matches(
        ours,
        lambda x, weight, bias: torch.cat(theirs(x, offsets, weight, bias)),
        *(exact(*shape, dtype=dtype, device=device) for shape in shapes),
        compare=assert_convolved,
        layout=layout,
    )


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_steps_and_padding(stride, route, device):
    paddings = [(0, 0), (1, 1), (3, 3), (2, 0), (0, 6), (9, 1)]
    for length, dilation, padding in thinned(product([1, 2, 3], [1, 3], paddings), 5):
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        assert_convolves(LENGTHS, (5, 4, length), device, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_groups(dtype, route, device):
    for groups, shape in [(1, (16, 8, 3)), (2, (6, 4, 3)), (8, (8, 1, 3)), (3, (6, 1, 3))]:
        for stride in (1, 2):
            options = {"groups": groups, "stride": stride, "padding": (1, 1)}
            assert_convolves(LENGTHS, shape, device, dtype, **options)


def test_blocks_of_rows_end_inside_sequences(route, device):
    lengths = [239, 1, 300 if EMULATED else 4200, 2]
    assert_convolves(lengths, (20, 3, 3), device, stride=3, dilation=2, padding=(2, 1))


def test_strides_and_empty_batches(route, device):
    for layout in LAYOUTS:
        assert_convolves(LENGTHS, (8, 8, 3), device, layout=layout, stride=2)
    for lengths in ([], [0, 0], [2, 1]):
        assert_convolves(lengths, (3, 4, 3), device)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode, route, device):
    for stride, padding in [(1, (2, 0)), (1, (1, 1)), (2, (1, 2))]:
        options = {"padding_mode": mode, "stride": stride, "padding": padding}
        assert_convolves([0, 3, 9, 0, 4, 0], (5, 4, 3), device, **options)


@pytest.mark.wiring
def test_padding_that_is_longer_than_a_sequence_repeats_it_as_numpy_does(device):
    x, offsets = torch.tensor([[1.0], [2.0], [3.0]], device=device), offsets_of([2, 1], device)
    for mode, expected in [("reflect", [2, 1, 2, 1, 2]), ("replicate", [1, 1, 1, 1, 2])]:
        y, _ = packed_conv1d(x, offsets, x.new_ones(1, 1, 1), padding=(3, 0), padding_mode=mode)
        assert y.flatten().tolist() == [*expected, 3, 3, 3, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_processor_with_matrix_units_gets_half_precision_as_it_is(dtype, monkeypatch):
    monkeypatch.setattr(conv_routes, "cpu_multiplies", lambda given: given is dtype)
    monkeypatch.setattr(conv_routes, "SMALL_JOB", 0)
    seen, convolution = [], torch.convolution
    monkeypatch.setattr(
        torch, "convolution", lambda x, *rest: seen.append(x.dtype) or convolution(x, *rest)
    )
    assert_convolves(LENGTHS, (8, 8, 3), "cpu", dtype, stride=2, padding=(1, 1))
    assert seen == [dtype]


@pytest.mark.wiring
@pytest.mark.skipif(EMULATED, reason="the emulator takes CUDA's routes")
def test_the_route_follows_the_processor_and_the_job(monkeypatch):
    def route(dtype, rows=4000, count=200, groups=1, length=3):
        taps = Taps(torch.zeros(count + 1), -(length // 2), length, groups=groups)
        like, shape = torch.empty(0, dtype=dtype), (rows, 256)
        return type(conv_routes.choose_route(like, taps, shape, shape))

    monkeypatch.setattr(conv_routes, "cpu_multiplies", lambda dtype: False)
    assert {route(dtype) for dtype in DTYPES} == {Direct}
    monkeypatch.setattr(conv_routes, "cpu_multiplies", lambda dtype: dtype is torch.bfloat16)
    assert [route(dtype) for dtype in DTYPES] == [Direct, Direct, Direct, Gaps]
    assert route(torch.bfloat16, rows=10, count=2) is Direct
    assert route(torch.bfloat16, count=10**6) is Direct  # The gaps would dwarf the batch.
    assert route(torch.float32, groups=4) is Gaps
    assert route(torch.float32, groups=4, length=999) is Windows


def test_nan_stays_in_its_sequence(route, device):
    x, weight = exact(12, 8, device=device).requires_grad_(), exact(8, 8, 3, device=device)
    x.data[4:7] = torch.nan
    y, cut = packed_conv1d(x, offsets_of([4, 3, 5], device), weight, stride=2, padding=1)
    y.backward(y.detach())
    assert cut.tolist() == [0, 2, 4, 7]
    assert y.isnan().any(1).tolist() == [2 <= t < 4 for t in range(7)]
    assert x.grad.isnan().any(1).tolist() == [4 <= t < 7 for t in range(12)]


@pytest.mark.wiring
@pytest.mark.parametrize("stride", [1, 2])
def test_each_form_of_batch_comes_back_as_it_went_in(stride, device):
    x, offsets = exact(15, 4, device=device), offsets_of([5, 5, 5], device)
    convolve = partial(
        packed_conv1d, weight=exact(2, 4, 3, device=device), stride=stride, padding=1
    )
    y, cut = convolve(x, offsets)
    assert stride > 1 or cut is offsets
    same = partial(torch.testing.assert_close, rtol=0, atol=0)
    same(convolve(x[None], offsets), (y[None], cut))
    same(convolve(x, offsets.cpu()), (y, cut.cpu()))
    same(convolve(x, offsets, total=len(y)), (y, cut))
    same(convolve(x.view(3, 5, 4), None), (y.view(3, -1, 2), None))
    jagged, nothing = convolve(torch.nested.nested_tensor_from_jagged(x, offsets), None)
    same((jagged.values(), jagged.offsets(), nothing), (y, cut, None))


@pytest.mark.wiring
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1, "groups": 2},
        {"padding": "same", "dilation": 3, "bias": False},
        {"padding": "valid", "groups": 4},
        {"padding": 2, "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_the_layer_is_a_conv1d_on_each_sequence(options, device):
    options = options | {"device": device, "dtype": torch.float64}
    conv, loaded = torch.nn.Conv1d(4, 8, 4, **options), nn.PackedConv1d(4, 8, 4, **options)
    loaded.load_state_dict(conv.state_dict())
    x = torch.randn(15, 4, dtype=torch.float64, device=device, requires_grad=True)

    def results(y, layer):
        return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    expected = results(torch.cat([conv(s.T).T for s in x.split([4, 11])]), conv)
    for layer in (loaded, nn.PackedConv1d.from_conv1d(conv)):
        torch.testing.assert_close(results(layer(x, offsets_of([4, 11]))[0], layer), expected)


@pytest.mark.wiring
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("kind", [nn.PackedConv1d, nn.SequenceConv, nn.RowConv])
def test_from_conv1d_keeps_what_is_frozen_and_leaves_the_source_alone(kind, wrap):
    conv = WRAPS[wrap](torch.nn.Conv1d(4, 4, 3, padding=1, groups=4 if kind is nn.RowConv else 1))
    for name, parameter in conv.named_parameters():
        torch.nn.init.normal_(parameter).requires_grad_("weight" not in name)
    before = {name: x.clone() for name, x in conv.state_dict().items()}
    layer, x = kind.from_conv1d(conv), torch.randn(2, 6, 4)
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)
    torch.testing.assert_close(conv.state_dict(), before, rtol=0, atol=0)
    assert_near(layer(x)[0] if kind is nn.PackedConv1d else layer(x), conv.eval()(x.mT).mT)


@pytest.mark.wiring
@pytest.mark.parametrize("kind", [nn.SequenceConv, nn.RowConv])
def test_layers_that_keep_lengths_refuse_a_conv1d_that_shortens(kind):
    for length, padding in [(3, 0), (2, "valid"), (4, 1)]:
        with pytest.raises(ValueError, match=r"shortens its input.*PackedConv1d"):
            kind.from_conv1d(torch.nn.Conv1d(1, 1, length, padding=padding))
    conv = torch.nn.Conv1d(1, 1, 3, bias=False)
    torch.nn.init.constant_(conv.weight, -1)
    x = torch.ones(1, 5, 1)
    assert nn.PackedConv1d.from_conv1d(conv)(x)[0].flatten().tolist() == [-3, -3, -3]
    assert kind.from_conv1d(conv, context_start=-2)(x).flatten().tolist() == [-1, -2, -3, -3, -3]


@pytest.mark.wiring
def test_bad_arguments():
    convolve = partial(packed_conv1d, exact(4, 2), offsets=offsets_of([4]), weight=exact(6, 2, 3))
    for options, error, match in [
        ({"weight": exact(6, 3, 2)}, ValueError, r"weight has shape \[6, 3, 2\].* C = 2"),
        ({"weight": exact(3, 1, 3), "groups": 2}, ValueError, "M a multiple of groups"),
        ({"bias": exact(2)}, ValueError, r"bias has shape \[2\], expected \[6\]"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"dilation": 2**30}, ValueError, "dilated kernel size is 2147483649"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": (1, 2, 3)}, TypeError, "padding must be an int"),
        ({"padding": "full"}, ValueError, "padding is 'full', expected one of same"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"padding_mode": "edge"}, ValueError, "padding_mode is 'edge'"),
        ({"padding": 1, "total": 3}, ValueError, "total is 3, expected 4"),
        ({"offsets": torch.tensor([0, 10**12, 4])}, ValueError, r"offsets\[1\] is 1000000000000"),
    ]:
        with pytest.raises(error, match=match):
            convolve(**options)
    with pytest.raises(ValueError, match="groups is 2, expected a divisor"):
        nn.PackedConv1d(4, 3, 1, groups=2)
    with pytest.raises(ValueError, match=r"conv\.out_channels is 8, expected 4"):
        nn.RowConv.from_conv1d(torch.nn.Conv1d(4, 8, 1, groups=4))


def test_a_wrong_total_for_a_dense_batch():
    with pytest.raises(ValueError, match="total is 5, expected 6"):
        packed_conv1d(exact(2, 5, 1), None, exact(1, 1, 3), total=5)
