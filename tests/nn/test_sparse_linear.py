import copy

import pytest
import torch
from torch.nn.utils import prune

from paddle_ops import SparseMatrix, nn, optim
from tests.sequence.compare import assert_matches
from tests.sparse.graphs import FORMATS, graph_of, small_graph
from tests.support import assert_near, exact, offsets_of

pytestmark = pytest.mark.wiring


def random_layer(nnz, form="coo"):
    graph = graph_of(torch.randint(5, (nnz,)), torch.randint(7, (nnz,)), (5, 7), form, "cpu")
    layer = nn.SparseLinear(graph.pattern.with_values(exact(nnz)))
    layer.bias.data = exact(5)
    return layer


def assert_same_layer(layer, other):
    x = exact(3, 7)
    outs = [each(x) for each in (layer, other)]
    assert torch.equal(*outs)
    layer.zero_grad(), other.zero_grad()
    torch.autograd.backward(outs, [exact(3, 5)] * 2)
    assert torch.equal(layer.values.grad, other.values.grad)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_it_is_a_linear_layer_whose_values_keep_their_order(form, batch, device):
    rows, cols, pattern = small_graph(form, device)
    layer = nn.SparseLinear(pattern)

    def dense(x, values, bias):
        weight = values.new_zeros(5, 7).index_put((rows, cols), values, accumulate=True)
        return torch.nn.functional.linear(x, weight, bias)

    assert_matches(
        lambda x, v, b: torch.func.functional_call(layer, {"values": v, "bias": b}, x),
        dense,
        *(exact(*shape, device=device) for shape in [(*batch, 7), (10,), (5,)]),
    )


def test_the_bias_is_added_before_rounding(device):
    layer = nn.SparseLinear(SparseMatrix.from_dense(torch.ones(1, 2))).to(device, torch.bfloat16)
    layer.bias.data.fill_(-256)
    assert layer(layer.bias.new_tensor([256, 1])).item() == 1


@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_jagged_input(heads):
    layer = random_layer(9)
    x = torch.nested.nested_tensor_from_jagged(exact(4, *heads, 7), offsets_of([1, 3]))
    with pytest.raises(ValueError, match="expected a last dimension of 7"):
        layer(torch.nested.nested_tensor_from_jagged(exact(7), offsets_of([4, 3])))
    assert layer(x).shape == (*x.shape[:-1], 5)
    assert torch.equal(layer(x).values(), layer(x.values()))


def test_it_owns_its_values():
    weight = SparseMatrix.from_dense(torch.eye(3))
    layer = nn.SparseLinear(weight, bias=False)
    weight.values.zero_()
    assert [p.tolist() for p in layer.parameters()] == [[1, 1, 1]]


def test_from_linear_sees_a_step_taken_after_pruning():
    linear, x = torch.nn.Linear(10, 6), torch.randn(3, 10)
    prune.l1_unstructured(linear, "weight", 0.8)
    linear(x).sum().backward()
    torch.optim.SGD(linear.parameters(), lr=0.1).step()
    layer = nn.SparseLinear.from_linear(linear)
    assert layer.weight.nnz == 12
    assert_near(layer(x), linear(x))


@pytest.mark.parametrize("nnz", [0, 4, 9, 20])
@pytest.mark.parametrize("form", FORMATS)
def test_a_checkpoint_replaces_the_pattern_and_keeps_the_parameter(nnz, form):
    layer, source = random_layer(9), random_layer(nnz, form)
    values, old_graph = layer.values, layer(exact(3, 7).requires_grad_())
    old_graph.sum().backward(retain_graph=True)
    state = copy.deepcopy(torch.nn.Sequential(source).state_dict())
    torch.nn.Sequential(layer).load_state_dict(state)
    for tensor in state.values():
        tensor.zero_()
    assert layer.values is values and (values.grad is None or values.grad.shape == values.shape)
    assert_same_layer(layer, source)


@pytest.mark.parametrize("nnz", [9, 20])
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_a_graph_from_before_a_load_cannot_reach_the_new_values(nnz, input_needs_grad):
    layer = random_layer(9)
    loss = layer(exact(3, 7).requires_grad_(input_needs_grad)).sum()
    layer.load_state_dict(random_layer(nnz).state_dict())
    with pytest.raises(RuntimeError):
        loss.backward()
    assert layer.values.grad is None


def test_assigning_a_checkpoint_to_a_meta_layer():
    layer, source = random_layer(9).to("meta"), random_layer(4)
    layer.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    assert_same_layer(layer, source)


def test_building_and_loading_where_meta_is_the_default_device():
    source = random_layer(4)
    with torch.device("meta"):
        built, loaded = nn.SparseLinear(source.weight), nn.SparseLinear(source.weight.to("meta"))
        loaded.load_state_dict(loaded.state_dict())
        loaded.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    assert torch.equal(built.weight.to_dense(), source.weight.to_dense())
    assert_same_layer(loaded, source)


@pytest.mark.parametrize("nnz", [9, 20])
def test_it_trains_after_loading_under_inference_mode(nnz):
    layer, source = random_layer(9), random_layer(nnz)
    with torch.inference_mode():
        layer.load_state_dict(source.state_dict())
    assert_same_layer(layer, source)


def test_loading_the_same_pattern_leaves_its_buffers_untouched(device):
    source = random_layer(9).to(device)
    layer = copy.deepcopy(source)
    layer.values.data.zero_()
    before = [(buffer, buffer._version) for buffer in layer.buffers()]
    layer.load_state_dict(source.state_dict())
    for buffer, (old, version) in zip(layer.buffers(), before, strict=True):
        assert buffer is old and buffer._version == version
    assert torch.equal(layer.values, source.values)


def test_a_checkpoint_without_the_layer_reports_its_pattern_as_missing():
    layer = random_layer(9)
    assert set(layer.load_state_dict({}, strict=False).missing_keys) == set(layer.state_dict())


def test_pruned_values_load_unless_their_number_differs():
    layer, source, larger = (
        prune.l1_unstructured(random_layer(nnz), "values", 0.5) for nnz in (9, 9, 20)
    )
    layer.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=r"values_orig has shape \[20\], expected \[9\]"):
        layer.load_state_dict(larger.state_dict())
    x = exact(3, 7)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize(
    ("key", "value", "error", "match"),
    [
        ("indices", [0, 7, 1], IndexError, r"indices\[1\] is 7"),
        ("indptr", [0, 2, 1, 3, 3, 3], ValueError, r"indptr\[2\] is 1"),
        ("indptr", [0, 3], ValueError, r"indptr has shape \[2\]"),
        ("order", [0, 0, 1], ValueError, "expected a permutation"),
        ("order", [0, 3, 1], IndexError, r"order\[1\] is 3"),
        ("shape", [5, 8], ValueError, r"shape is \[5, 8\], expected \[5, 7\]"),
        ("values", [1.0], ValueError, r"values has shape \[1\], expected \[3\]"),
        ("bias", [1.0], ValueError, r"bias has shape \[1\], expected \[5\]"),
        ("checksum", -1, ValueError, "does not match its checksum.* leave out checksum"),
        ("checksum", [1], ValueError, r"checksum has shape \[1\]"),
        ("values", None, ValueError, r"lacks \['values'\]"),
        ("indices", None, ValueError, r"lacks \['indices'\]"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(key, value, error, match):
    layer, state = random_layer(9), random_layer(3).state_dict()
    before = copy.deepcopy(layer)
    del state[key]
    if value is not None:
        state[key] = torch.tensor(value)
    with pytest.raises(error, match=match):
        layer.load_state_dict(state, strict=False)
    assert_same_layer(layer, before)


def test_a_whole_pattern_may_be_copied_into_the_buffers_or_stand_in_for_them():
    """As DDP's broadcast and torch.distributed.checkpoint do, and functional_call."""
    layer, source, larger, x = random_layer(9), random_layer(9), random_layer(20), exact(3, 7)
    assert torch.equal(torch.func.functional_call(layer, larger.state_dict(), x), larger(x))
    layer(x)
    for key, tensor in layer.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    assert_same_layer(layer, source)


def test_an_edited_pattern_loads_without_its_checksum():
    layer = nn.SparseLinear(SparseMatrix.from_dense(torch.tensor([[2.0, 0.0]])))
    state = layer.state_dict() | {"indices": torch.tensor([1])}
    del state["checksum"]
    layer.load_state_dict(state)
    assert layer(torch.tensor([1.0, 10.0])).tolist() == [20]


def test_the_checkpoint_of_a_pruned_dense_layer_loads():
    layer, linear, x = random_layer(9), torch.nn.Linear(7, 5), exact(3, 7)
    prune.remove(prune.l1_unstructured(linear, "weight", 20), "weight")
    layer.load_state_dict(linear.state_dict())
    assert layer.weight.nnz == 15
    assert_near(layer(x), linear(x))
    with pytest.raises(ValueError, match=r"weight has shape \[7, 5\], expected \[5, 7\]"):
        layer.load_state_dict(torch.nn.Linear(5, 7).state_dict())


def test_bad_weights():
    with pytest.raises(TypeError, match="weight must be a SparseMatrix"):
        nn.SparseLinear(torch.eye(2))
    with pytest.raises(ValueError, match=r"values has shape \[10, 2\]"):
        nn.SparseLinear(small_graph("csr", "cpu").pattern.with_values(exact(10, 2)))
    with pytest.raises(TypeError, match="got Conv1d"):
        nn.SparseLinear.from_linear(torch.nn.Conv1d(2, 2, 1))


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_refuses_state_from_before_a_resize(fused):
    layer = random_layer(4)
    optimizer = optim.Adam(layer.parameters(), fused=fused)
    layer(exact(3, 7)).sum().backward()
    optimizer.step()
    layer.load_state_dict(random_layer(3).state_dict())
    layer(exact(3, 7)).sum().backward()
    with pytest.raises(ValueError, match=r"exp_avg has shape \[4\], expected \[3\]"):
        optimizer.step()
