"""Stock twins agree with our layers: in eager mode, under ONNX Runtime, and once quantized."""

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from paddle_ops import SparseMatrix, nn, to_stock
from paddle_ops.sequence.pool import REDUCTIONS
from tests.support import offsets_of

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

WIDTH, HEIGHT = 4, 9
# Six sequences each, as the collections' three features need. The first is the export's example.
LENGTHS = [[3, 1, 0, 7, 2, 4], [0, 0, 12, 1, 5, 0], [1, 0, 0], [0, 0, 0]]


def randomized(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def graph(*heads):
    rows, columns = torch.randint(WIDTH, (2, 7))
    return SparseMatrix.coo(rows, columns, torch.randn(7, *heads), (WIDTH, WIDTH))


class Mixing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.graph = nn.SparseLinear(graph()), nn.SparseParameter(graph())

    def forward(self, x, offsets=None):
        return self.linear(x) if x.dim() == 3 else self.linear(x) @ self.graph().T


def on_sequences():
    layers = [
        Mixing(),
        nn.AddPositionEncoding(2.0, 0.5),
        nn.AddPositionEncoding(base=100.0, interleaved=True),
        nn.ContextProjection(WIDTH, 3),
        nn.ContextProjection(WIDTH, 2, 3, trainable_padding=True),
        nn.SequenceConv(WIDTH, 3, 5, trainable_padding=True),
        nn.RowConv(WIDTH, 3, bias=False),
        nn.RowConv(WIDTH, 3, -2, activation="silu"),
        nn.PackedConv1d(WIDTH, 6, 3, padding="causal", dilation=2, groups=2),
        nn.PackedConv1d(WIDTH, 2, 4, stride=2),
        nn.PackedConv1d(WIDTH, 2, 1, stride=3, padding=(2, 1), padding_mode="replicate"),
        nn.PackedConv1d(WIDTH, 2, 3, padding=1, padding_mode="reflect"),
        nn.PackedConv1d(WIDTH, 2, 3, padding=1, padding_mode="circular"),
        nn.SequencePool("var", correction=1),
        *(nn.SequencePool(reduce, 7.0) for reduce in REDUCTIONS),
    ]
    return torch.nn.ModuleList(map(randomized, layers))


def bags(kind=nn.EmbeddingBag, **options):
    layers = [
        kind(HEIGHT, WIDTH, mode=mode, padding_idx=padding, **options)
        for mode in ("sum", "mean", "max")
        for padding in (None, 1)
    ]
    return torch.nn.ModuleList(map(randomized, layers))


def collections():
    sizes = [HEIGHT, HEIGHT + 2, HEIGHT], [WIDTH, WIDTH, 2]
    return torch.nn.ModuleList(
        nn.EmbeddingBagCollection(*sizes, mode, features=[1, 2, 0])
        for mode in ("sum", "mean", "max")
    )


def packed(lengths):
    return torch.randn(sum(lengths), WIDTH), offsets_of(lengths)


def ids_of(lengths):
    return torch.randint(3, (sum(lengths),)) * torch.randint(1, 5, (sum(lengths),)), offsets_of(
        lengths
    )


class Each(torch.nn.Module):
    """Gives its input to every layer, and lists the results."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, offsets=None):
        results = [layer(x, offsets) for layer in self.layers]
        flat = [
            y for result in results for y in (result if isinstance(result, tuple) else [result])
        ]
        return [y.values() if y.is_nested else y for y in flat if y is not None]


def without_last(lengths):
    ids, offsets = ids_of(lengths)
    return ids, offsets[:-1]


# The layers, and their input for some lengths.
CASES = {
    "packed": (on_sequences, packed),
    "padded": (
        on_sequences,
        lambda lengths: (torch.randn(len(lengths), lengths[0], WIDTH),),
    ),
    "bags": (bags, without_last),
    "bags with the last offset": (lambda: bags(include_last_offset=True), ids_of),
    "rows of ids": (bags, lambda lengths: (torch.randint(3, (len(lengths), 2 + lengths[0])),)),
    "collections": (collections, ids_of),
    "one id each": (collections, lambda lengths: (torch.randint(HEIGHT, (len(lengths), 3)),)),
}


class OnlyAten(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.namespace != "paddle_ops"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", CASES)
def test_results_agree_without_our_operators(case, device):
    model = Each(CASES[case][0]()).to(device)
    stock = to_stock(model)
    assert not any(
        type(layer).__name__ in nn.__all__ and "paddle" in type(layer).__module__
        for layer in stock.modules()
    )
    assert not {x.data_ptr() for x in model.parameters()} & {
        x.data_ptr() for x in stock.parameters()
    }
    for lengths in LENGTHS:
        inputs = [x.to(device) for x in CASES[case][1](lengths)]
        with OnlyAten():
            results = stock(*inputs)
        assert_close(results, model(*inputs))


def test_other_forms_of_a_batch_and_gradients():
    model = Each(on_sequences()[1:]).double()
    stock, (x, offsets) = to_stock(model), packed(LENGTHS[0])
    x = x.double().requires_grad_()
    jagged = torch.nested.nested_tensor_from_jagged(x, offsets)
    assert_close(stock(jagged), model(jagged))
    grads = [
        torch.autograd.grad(sum(y.sin().sum() for y in each(x, offsets)), [x, *each.parameters()])
        for each in (stock, model)
    ]
    assert_close(*grads)


def test_keyword_arguments():
    (x, offsets), (ids, _) = packed(LENGTHS[0]), ids_of(LENGTHS[0])
    weights, state = torch.randn(len(ids)), torch.randn(6, 2, WIDTH)
    calls = [
        (nn.AddPositionEncoding(), x, {"start": 10**6}),
        (nn.AddPositionEncoding(), x, {"start": torch.arange(6) * 1000}),
        (nn.RowConv(WIDTH, 3, -2), x, {"return_final_state": True}),
        (nn.RowConv(WIDTH, 3, -2), x, {"initial_state": state, "return_final_state": True}),
        (nn.PackedConv1d(WIDTH, 2, 3), x, {"total": 8}),
        (bags(include_last_offset=True)[1], ids, {"per_sample_weights": weights}),
        (collections()[0], ids, {"per_sample_weights": weights}),
    ]
    for layer, first, options in calls:
        assert_close(to_stock(layer)(first, offsets, **options), layer(first, offsets, **options))


@pytest.mark.parametrize("heads", [None, (), (2,)], ids=str)
def test_products_of_a_held_matrix(heads):
    held = nn.SparseParameter(graph().with_values(None) if heads is None else graph(*heads))
    ours, stock, x = held(), to_stock(held)(), torch.randn(WIDTH, 2, WIDTH)
    for call in (lambda m: m @ x, lambda m: x @ m, lambda m: m.T.to_dense()):
        assert_close(call(stock), call(ours))


# Exports are slow, so a case that repeats another's layers takes a few of them.
EXPORTED = {
    "packed": slice(None),
    "padded": slice(9, 11),
    "bags": slice(None),
    "rows of ids": slice(0, 6, 3),
    "collections": slice(1, 3),
    "one id each": slice(1),
}


@pytest.mark.parametrize("case", EXPORTED)
def test_onnx_runtime_agrees_at_other_sizes(case):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, make_inputs = Each(CASES[case][0]()[EXPORTED[case]]).eval(), CASES[case][1]
    example = make_inputs(LENGTHS[0])
    dynamic = {"padded": 2, "rows of ids": 2}.get(case, 1)
    shapes = [dict.fromkeys(range(dynamic), torch.export.Dim.DYNAMIC) for _ in example]
    program = torch.onnx.export(to_stock(model), example, dynamic_shapes=shapes, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for inputs in map(make_inputs, LENGTHS):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs)}
        assert_close(list(map(torch.from_numpy, session.run(None, feed))), model(*inputs))


@pytest.mark.parametrize("case", [*list(CASES)[2:], "torch's own bags"])
def test_quantized_bags_are_right(case):
    from torch.ao.nn import quantized
    from torch.ao.quantization import quantize_dynamic

    layers, make_inputs = CASES.get(case, (lambda: bags(torch.nn.EmbeddingBag), without_last))
    model = Each(layers())
    small = quantize_dynamic(to_stock(model), {torch.nn.Linear})  # It forgets any `qconfig`.
    small = quantize_dynamic(small, {torch.nn.EmbeddingBag}, dtype=torch.quint8)
    for layer, twin in zip(model.layers, small.layers):
        is_converted = any(isinstance(x, quantized.EmbeddingBag) for x in twin.modules())
        assert is_converted == (layer.mode != "max")
    for lengths in LENGTHS:
        inputs, half_a_step = make_inputs(lengths), 8 / 255 / 2
        assert_close(small(*inputs), model(*inputs), rtol=0, atol=(max(lengths) + 2) * half_a_step)


def test_a_quantized_collection_takes_strided_inputs():
    from torch.ao.quantization import quantize_dynamic

    tables = nn.EmbeddingBagCollection([HEIGHT, HEIGHT], [8, 4])
    for weight in tables.parameters():
        torch.nn.init.uniform_(weight, 1, 2)
    small = quantize_dynamic(to_stock(tables), {torch.nn.EmbeddingBag}, dtype=torch.quint8)
    offsets = torch.tensor([0, 2, 2, 5, 6]).repeat_interleave(2)
    inputs = torch.randint(HEIGHT, (12,))[::2], offsets[::2], torch.rand(12)[::2]
    assert_close(small(*inputs), tables(*inputs), rtol=0, atol=3 / 255)


@pytest.mark.parametrize(
    ("mode", "include_last_offset"), [("sum", True), ("mean", True), ("mean", False)]
)
def test_quantized_bags_take_a_matrix_of_ids(mode, include_last_offset):
    from torch.ao.quantization import quantize_dynamic

    bag = nn.EmbeddingBag(HEIGHT, 8, mode=mode, include_last_offset=include_last_offset)
    torch.nn.init.uniform_(bag.weight, 1, 2)
    stock = to_stock(torch.nn.Sequential(bag))
    (small,) = quantize_dynamic(stock, {torch.nn.EmbeddingBag}, dtype=torch.quint8)
    ids, weights = torch.randint(HEIGHT, (4, 6)), torch.rand(4, 6)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:, :1]):
        inputs = view(ids), None, view(weights) if mode == "sum" else None
        for given in (inputs, inputs[:1]):
            assert_close(small(*given), bag(*given), rtol=0, atol=6 / 255)


@pytest.mark.parametrize("bad", [HEIGHT, -1])
def test_an_id_never_reads_the_next_table(bad):
    with pytest.raises((IndexError, RuntimeError)):
        to_stock(collections()[0])(torch.tensor([[0, 0, bad]]))


def test_masks_and_parametrizations_are_applied_and_the_source_stays():
    layers = [nn.RowConv(WIDTH, 3), nn.RowConv(WIDTH, 3), Mixing()]
    prune.l1_unstructured(layers[0], "weight", 0.5)
    parametrizations.weight_norm(layers[1])
    prune.l1_unstructured(layers[2].linear, "values", 0.5)
    model, inputs = Each(torch.nn.ModuleList(layers)), packed(LENGTHS[0])
    keys, expected = list(model.state_dict()), model(*inputs)
    assert_close(to_stock(model)(*inputs), expected)
    assert list(model.state_dict()) == keys
    assert_close(model(*inputs), expected)


def test_a_subclass_with_its_own_forward_is_refused():
    class Doubling(nn.SequencePool):
        def forward(self, x, offsets=None):
            return 2 * super().forward(x, offsets)

    with pytest.raises(TypeError, match="0 is a Doubling, whose forward"):
        to_stock(torch.nn.Sequential(Doubling()))


def test_accelerated_graph_layers_get_their_own_class_back():
    layers = pytest.importorskip("torch_geometric.nn")
    from paddle_ops import geometric

    model = geometric.accelerate(torch.nn.ModuleList([layers.GCNConv(WIDTH, 2)]))
    stock, inputs = to_stock(model), (torch.randn(3, WIDTH), torch.tensor([[0, 1], [1, 2]]))
    assert type(stock[0]) is layers.GCNConv is not type(model[0])
    assert_close(stock[0](*inputs), model[0](*inputs))
