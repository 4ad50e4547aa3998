import inspect
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn import functional

from paddle_ops import SelectedRows, embedding_bag, nn
from tests.counting import entries_of
from tests.sequence.compare import (
    LAYOUTS,
    assert_golden,
    assert_gradcheck,
    assert_matches,
    largest_allocation,
    with_gradients,
)
from tests.support import (
    CHUNK,
    DTYPES,
    assert_near,
    exact,
    golden_cases,
    offsets_of,
    raises_in_kernel,
    thinned,
)

MODES = ["sum", "mean", "max"]
# With padding_idx=3, one bag holds nothing else, and the first and last are empty anyway.
IDS, OFFSETS = torch.tensor([5, 3, 1, 5, 3, 3, 0, 5]), offsets_of([0, 4, 2, 2, 0])


def assert_merged(grad, ids, padding_idx=None):
    assert grad.is_sparse
    assert grad._indices()[0].tolist() == sorted(set(ids.flatten().tolist()) - {padding_idx})


@pytest.mark.parametrize("case", golden_cases("lookup_table"))
@pytest.mark.parametrize("sparse", [False, True])
def test_golden_lookup_table(case, sparse, device):
    ids, padding_idx = case["ids"], None if case["padding_idx"] == -1 else case["padding_idx"]
    look_up = partial(
        embedding_bag, ids[:, None].to(device), sparse=sparse, padding_idx=padding_idx
    )
    out, grad = with_gradients(look_up, [case["weight"].to(device)], case["grad_out"].to(device))
    assert_golden(out, case["out"])
    assert_golden(grad.to_dense(), case["grad_weight"])
    if sparse:
        assert_merged(grad, ids, padding_idx)
    if sparse and "grad_rows" in case:
        paddles = SelectedRows(case["grad_rows"], case["grad_values"], len(case["weight"]))
        assert_golden(grad._values(), paddles.merge().values)


def assert_like_torch(ids, offsets, table, weights, sparse, **options):
    def ours(table, weights):
        on_device = ids.to(table.device), table, offsets.to(table.device)
        return embedding_bag(*on_device, per_sample_weights=weights, sparse=sparse, **options)

    def theirs(table, weights):
        return functional.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options)

    def compare(actual, expected):
        if actual.is_sparse:
            assert_merged(actual, ids, options.get("padding_idx"))
        assert_near(actual.to_dense(), expected)

    assert_matches(ours, theirs, table, weights, compare=compare)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", [*MODES, "weighted"])
@pytest.mark.parametrize("lengths", [[0, 1100, 300, 0, 300, 2], [4 * CHUNK, 2]], ids=str)
def test_long_bags_and_frequent_ids(lengths, mode, dtype, device):
    offsets = offsets_of(lengths)[:-1]
    ids = (torch.rand(sum(lengths)) ** 4 * 30).long()
    draw = partial(exact, dtype=dtype, device=device)
    for sparse, padding_idx, width in thinned(product([False, True], [None, 1], [5, 16]), 7):
        weights = draw(len(ids)) if mode == "weighted" else None
        options = {"mode": mode.replace("weighted", "sum"), "padding_idx": padding_idx}
        assert_like_torch(ids, offsets, draw(40, width), weights, sparse, **options)


@pytest.mark.wiring
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_layer_replaces_torchs(mode, sparse, device):
    for padding_idx, last, flat in product([None, 3, -2], [False, True], [False, True]):
        options = {"padding_idx": padding_idx, "include_last_offset": last, "device": device}
        theirs = torch.nn.EmbeddingBag(7, 4, mode=mode, **options)
        ours = nn.EmbeddingBag(7, 4, mode=mode, sparse=sparse, **options)
        ours.load_state_dict(theirs.state_dict())
        inputs = (IDS.int(), OFFSETS[: None if last else -1].int()) if flat else (IDS.view(4, 2),)
        outs = [layer(*(x.to(device) for x in inputs)) for layer in (ours, theirs)]
        torch.autograd.backward(outs, [torch.randn_like(outs[0])] * 2)
        assert_near(*outs)
        assert_near(ours.weight.grad.to_dense(), theirs.weight.grad)
        if sparse:
            assert_merged(ours.weight.grad, IDS, ours.padding_idx)


@pytest.mark.parametrize("mode", [*MODES, "weighted"])
@pytest.mark.parametrize("sparse", [False, True])
def test_nan_in_the_padding_row_goes_nowhere(mode, sparse, device):
    def run(table, weights):
        options = {"mode": mode.replace("weighted", "sum"), "sparse": sparse, "padding_idx": 3}
        inputs = IDS.to(device), table, OFFSETS[:-1].to(device)
        return embedding_bag(*inputs, per_sample_weights=weights, **options)

    table, weights = exact(7, 5, device=device), exact(8, device=device)
    inputs, grad = [table, weights if mode == "weighted" else None], exact(5, 5, device=device)
    clean = [x.to_dense() for x in with_gradients(run, inputs, grad)]
    table[3], table[6], weights[IDS == 3] = torch.nan, torch.inf, torch.nan
    grad[[0, 2, 4]] = torch.nan
    poisoned = [x.to_dense() for x in with_gradients(run, inputs, grad)]
    torch.testing.assert_close(poisoned, clean, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sparse", [False, True])
def test_nothing_to_look_up(mode, sparse, device):
    for shape in [(0, 2), (2, 0), (2, 2)]:
        ids = torch.full(shape, 3, device=device)
        look_up = partial(embedding_bag, ids, mode=mode, sparse=sparse, padding_idx=3)
        out, grad = with_gradients(look_up, [exact(7, 4, device=device)], torch.ones_like)
        assert out.shape == (shape[0], 4) and not out.any()
        assert grad.shape == (7, 4) and not grad.to_dense().any()


def test_any_strides_and_alignment(device):
    for layout, sparse in product(LAYOUTS, [False, True]):
        table, weights = layout(exact(7, 8, device=device)), layout(exact(8, device=device))
        assert_like_torch(layout(IDS), layout(OFFSETS[:-1]), table, weights, sparse, mode="sum")


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck(mode, device):
    def look_up(table, weights=None):
        inputs = IDS.to(device), table, OFFSETS[:-1].to(device)
        return embedding_bag(*inputs, mode=mode, per_sample_weights=weights, padding_idx=3)

    weights = [exact(8, device=device)] if mode == "sum" else []
    assert_gradcheck(look_up, exact(6, 2, device=device), *weights)


@pytest.mark.wiring
@pytest.mark.parametrize("mode", MODES)
def test_a_sparse_gradient_never_has_a_row_per_lookup_or_per_table_row(mode):
    layer, ids = nn.EmbeddingBag(5000, 64, mode=mode, sparse=True), torch.randint(20, (10, 500))
    largest = largest_allocation(lambda: layer(ids).sum().backward())
    assert ids.nbytes // 2 <= largest <= 2 * ids.nbytes
    assert_merged(layer.weight.grad, ids)


@pytest.mark.wiring
def test_a_table_used_twice_trains_with_torchs_optimizer():
    ours, theirs = nn.EmbeddingBag(7, 4, sparse=True), torch.nn.EmbeddingBag(7, 4)
    theirs.load_state_dict(ours.state_dict())
    for layer in (ours, theirs):
        (layer(IDS[None]) * layer(IDS.view(4, 2))).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.5).step()
    assert_near(ours.weight, theirs.weight)


@pytest.mark.wiring
def test_jagged_ids_and_weights():
    layer = nn.EmbeddingBag.from_pretrained(exact(7, 4), mode="sum")
    jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=OFFSETS)
    assert_matches(
        lambda weights: layer(jagged(IDS), per_sample_weights=jagged(weights)),
        lambda weights: layer(IDS, OFFSETS[:-1], weights.float()).double(),
        exact(8),
    )


@pytest.mark.parametrize("bad", [7, -1, 2**32 + 1])
def test_an_id_out_of_range_is_named(bad):
    with raises_in_kernel(IndexError, rf"input\[1\] is {bad}, expected a value in \[0, 7\)"):
        embedding_bag(torch.tensor([[0, bad]]), exact(7, 4))


@pytest.mark.parametrize(("offsets", "position"), [([1, 2], 0), ([0, 3, 2], 2), ([0, 9], 1)])
def test_bad_offsets_are_named(offsets, position):
    with raises_in_kernel(ValueError, rf"offsets\[{position}\] is {offsets[position]}"):
        embedding_bag(IDS, exact(7, 4), torch.tensor(offsets))


@pytest.mark.wiring
def test_bad_arguments():
    layer, summed = nn.EmbeddingBag(7, 4), nn.EmbeddingBag(7, 4, mode="sum")
    for call, error, match in [
        (lambda: nn.EmbeddingBag(7, 4, max_norm=1.0), NotImplementedError, "max_norm"),
        (lambda: nn.EmbeddingBag(7, 4, scale_grad_by_freq=True), NotImplementedError, "by_freq"),
        (lambda: nn.EmbeddingBag(7, 4, mode="min"), ValueError, "mode is 'min'"),
        (lambda: layer(IDS), ValueError, "needs offsets"),
        (lambda: layer(IDS[None], OFFSETS), ValueError, "offsets must be None"),
        (lambda: layer(IDS.float(), OFFSETS), TypeError, "input has dtype"),
        (lambda: layer(IDS, OFFSETS, exact(8)), NotImplementedError, "needs mode 'sum'"),
        (lambda: summed(IDS, OFFSETS, exact(7)), ValueError, r"per_sample_weights has shape \[7\]"),
        (lambda: embedding_bag(IDS[None], layer.weight, padding_idx=7), IndexError, "idx is 7"),
    ]:
        with pytest.raises(error, match=match):
            call()


def test_it_has_torchs_signature_and_can_skip_initialisation():
    ours, stock = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (nn.EmbeddingBag, torch.nn.EmbeddingBag)
    )
    assert ours == stock
    assert torch.nn.utils.skip_init(nn.EmbeddingBag, 10, 4).weight.device.type == "cpu"


@pytest.mark.wiring
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_a_lookup_is_one_entry(mode, padding_idx):
    bag = nn.EmbeddingBag(6, 4, mode=mode, padding_idx=padding_idx)
    for given in [(IDS, OFFSETS[:-1]), (IDS.view(2, 4),)]:
        assert entries_of(partial(bag, *given)).total() == 1
