"""EmbeddingBagCollection, against one of torch's bags for each feature."""

import copy
import pickle
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from paddle_ops import nn, optim
from tests.nn.batches import ALIKE, MIXED, MODES, batch_for, by_torch, collection, wide
from tests.support import CHUNK, DTYPES, EMULATED, assert_near, exact, raises_in_kernel


def assert_like_torch(layer, batch):
    params, weights = {n: wide(p) for n, p in layer.named_parameters()}, wide(batch[2])
    out, expected = layer(*batch), by_torch(layer, params, *batch[:2], weights)
    grad = exact(*out.shape)
    layer.zero_grad()
    out.backward(grad.to(out))
    expected.backward(grad.double())
    assert_near(out, expected)
    for name, param in layer.named_parameters():
        assert param.grad.is_sparse and param.grad.dtype == param.dtype
        assert_near(param.grad.double().to_dense().to(param.dtype), params[name].grad)
    if weights is not None:
        assert_near(batch[2].grad, weights.grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_output_and_gradients(mode, dtype, device):
    for sizes, longest in product([MIXED, ALIKE], [None, 4]):
        layer = collection(sizes, mode, dtype=dtype, device=device)
        assert_like_torch(layer, batch_for(layer, mode, longest=longest))


@pytest.mark.parametrize("mode", MODES)
def test_long_bags_many_samples_and_many_features(mode, device):
    many = {"num_embeddings": [3, 9], "embedding_dim": [1, 2], "features": [0, 1, 0] * 150}
    for sizes, samples, longest in [(MIXED, 2, 3 * CHUNK), (MIXED, 4 * CHUNK, 1), (many, 2, 2)]:
        layer = collection(sizes, mode, dtype=torch.float64, device=device)
        assert_like_torch(layer, batch_for(layer, mode, samples, longest))


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_look_up(mode, device):
    layer = collection(MIXED, mode, device=device)
    for samples, longest in [(0, None), (0, 3), (2, 0)]:
        out = layer(*batch_for(layer, mode, samples, longest))
        out.sum().backward()
        assert out.shape == (samples, 51) and not out.any()
        assert all(param.grad._nnz() == 0 for param in layer.parameters())


def test_only_the_rows_that_were_read_get_a_gradient(device):
    layer = nn.EmbeddingBagCollection([4, 4, 4], [2, 3, 2], device=device)
    ids, offsets = torch.tensor([3, 2, 2, 2, 1]), torch.tensor([0, 1, 4, 5])
    layer(ids.to(device), offsets).sum().backward()
    assert [p.grad._indices().tolist() for p in layer.parameters()] == [[[3, 5]], [[2]]]


def test_other_forms_of_input(device):
    layer = collection(MIXED, device=device)
    ids, offsets, weights = batch_for(layer, "weighted")
    expected, weights = layer(ids, offsets, weights), weights.detach()
    keyed = SimpleNamespace(values=lambda: ids, offsets=offsets.int)
    jagged = [torch.nested.nested_tensor_from_jagged(x, offsets) for x in (ids, weights)]
    for given in [
        (ids.int(), offsets.cpu(), weights),
        (ids.repeat_interleave(2)[::2], offsets.repeat_interleave(2)[::2], weights),
        (keyed, None, weights),
        (jagged[0], None, jagged[1]),
    ]:
        assert torch.equal(layer(*given), expected)
    columns = batch_for(layer, longest=None).input
    assert torch.equal(layer(columns.T.contiguous().T), layer(columns))


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_an_id_never_reads_another_table(bad):
    layer = nn.EmbeddingBagCollection([9, 3, 9], 4)
    message = rf"an id of feature 1, is {bad}, expected a value in \[0, 3\)"
    with raises_in_kernel(IndexError, r"input\[1, 1\], " + message):
        layer(torch.tensor([[8, 2, 8], [8, bad, 8]]))
    with raises_in_kernel(IndexError, r"input\[3\], " + message):
        layer(torch.tensor([8, 8, 2, bad, 8]), torch.tensor([0, 2, 4, 5]))


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 4, 3], [0, 1, 2], [0, -1, 3]], ids=str)
def test_bad_offsets_are_named(offsets):
    with raises_in_kernel(ValueError, r"offsets\[\d\] is"):
        nn.EmbeddingBagCollection([9, 3], 4)(torch.tensor([0, 1, 2]), torch.tensor(offsets))


@pytest.mark.wiring
def test_bad_arguments():
    make, ids, offsets = nn.EmbeddingBagCollection, torch.tensor([0, 1]), torch.tensor([0, 1, 2])
    layer, bag = make([5, 5], 2), torch.nn.EmbeddingBag(3, 2)
    for call, error, match in [
        (lambda: make(5, 2), TypeError, "num_embeddings must be a list"),
        (lambda: make({5, 3}, 2), TypeError, "num_embeddings must be a list, got set"),
        (lambda: make({5: 3}, 2), TypeError, "num_embeddings must be a list, got dict"),
        (lambda: make([5, 3], {4, 2}), TypeError, "embedding_dim must be a list, got set"),
        (lambda: make([5, 3], 2, features=frozenset([1, 0])), TypeError, "features must be a list"),
        (lambda: make.from_bags({bag}), TypeError, "bags must be a list, got set"),
        (lambda: make([], 2), ValueError, "num_embeddings is empty"),
        (lambda: make([5, -1], 2), ValueError, r"num_embeddings\[1\] is -1"),
        (lambda: make([5], [2, 2]), ValueError, "2 widths"),
        (lambda: make([5], 2.0), TypeError, "embedding_dim must be an int"),
        (lambda: make([5], 2, "min"), ValueError, "mode is 'min'"),
        (lambda: make([5], 2, features=[0, 1]), ValueError, r"features\[1\] is 1"),
        (lambda: make([5], 2, dtype=torch.int32), TypeError, "has dtype"),
        (lambda: layer(ids), ValueError, "needs offsets"),
        (lambda: layer(ids.float(), offsets), TypeError, "input has dtype"),
        (lambda: layer({"a": ids}), TypeError, "input must be a tensor"),
        (lambda: layer(ids[None], offsets), ValueError, "offsets must be None"),
        (lambda: layer(ids[:, None]), ValueError, "each of the 2 features"),
        (lambda: layer(ids, offsets[:-1]), ValueError, r"expected 2 \* B \+ 1"),
        (lambda: layer(ids, offsets, exact(3)), ValueError, "per_sample_weights has shape"),
        (lambda: make([5], 2, "max")(ids, offsets, exact(2)), NotImplementedError, "mode 'sum'"),
        (lambda: make.from_bags([]), ValueError, "bags is empty"),
        (lambda: make.from_bags([torch.nn.Embedding(3, 2)]), TypeError, "is a Embedding"),
        (lambda: make.from_bags([bag, bag]), ValueError, "share their table"),
        (lambda: make.from_bags([bag, *layer.to_bags()]), ValueError, "has mode sum"),
        (lambda: make.from_bags([bag, copy.deepcopy(bag).double()]), ValueError, "has dtype"),
        (
            lambda: make.from_bags([nn.EmbeddingBag(3, 2, padding_idx=0)]),
            NotImplementedError,
            "idx",
        ),
    ]:
        with pytest.raises(error, match=match):
            call()


@pytest.mark.wiring
@pytest.mark.parametrize("is_frozen", [False, True])
def test_conversions_copy_the_tables(is_frozen, device):
    options = {"mode": "max", "dtype": torch.float64, "device": device}
    bags = [torch.nn.EmbeddingBag(5, 2, **options), nn.EmbeddingBag(3, 4, **options)]
    bags = [bag.requires_grad_(not is_frozen) for bag in (*bags, copy.deepcopy(bags[0]))]
    state, ids = torch.get_rng_state(), torch.tensor([[4, 2, 0, 1]], device=device)
    layer = nn.EmbeddingBagCollection.from_bags(bags, features=[2, 1, 0, 1])
    assert torch.equal(torch.get_rng_state(), state)
    expected = torch.cat([bags[t](ids[:, [f]]) for f, t in enumerate(layer.features)], 1)
    assert torch.equal(layer(ids), expected) and layer(ids).requires_grad != is_frozen
    back = layer.to_bags()
    layer.reset_parameters()
    for bag, returned in zip(bags, back, strict=True):
        assert type(returned) is torch.nn.EmbeddingBag and returned.mode == "max"
        assert torch.equal(returned.weight, bag.weight)
        assert returned.weight.requires_grad != is_frozen


@pytest.mark.wiring
def test_it_is_stored_and_built_without_memory():
    layer = collection(MIXED)
    batch, empty = batch_for(layer), nn.EmbeddingBagCollection(**MIXED, device="meta")
    assert {k: x.shape for k, x in layer.state_dict().items()} == {
        "weight_16": (8, 16),
        "weight_3": (41, 3),
        "_extra_state": (0, 920356579),
    }
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for twin in (empty, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(*batch), layer(*batch))


@pytest.mark.wiring
@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize(
    "sizes", [([5, 3, 2], [2, 2, 4]), ([8, 2], [2, 4]), ([2, 3, 5], [4, 2, 2])], ids=str
)
def test_a_checkpoint_of_other_tables_is_refused_and_changes_nothing(sizes, tmp_path):
    model = torch.nn.Sequential(nn.EmbeddingBagCollection([3, 5, 2], [2, 2, 4]))
    saved = torch.nn.Sequential(nn.EmbeddingBagCollection(*sizes)).state_dict()
    before = copy.deepcopy(model.state_dict())
    for options in ({}, {"strict": False}, {"assign": True}):
        with pytest.raises(ValueError, match=r"have the heights \[3, 5, 2\]"):
            model.load_state_dict(saved, **options)
    dcp.save(saved, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .* for 0\._extra_state"):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.wiring
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_loads_into_a_collection_with_other_features(use_buffers):
    layer = collection(MIXED)
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    for value in (1, 3):
        layer.table(1).fill_(value)
        average.update_parameters(layer)
    for state in (average.module.state_dict(), dict(average.module.named_parameters())):
        other = nn.EmbeddingBagCollection(**MIXED | {"features": [1]}, device="meta")
        other.load_state_dict(state, assign=True)
        assert other(torch.tensor([[39]])).tolist() == [[2, 2, 2]]


@pytest.mark.wiring
def test_keys_must_be_as_many_as_the_features():
    ids, offsets = torch.arange(12) % 5, torch.arange(13)
    keyed = SimpleNamespace(values=lambda: ids, offsets=lambda: offsets, keys=lambda: list("abcd"))
    layer = nn.EmbeddingBagCollection([5] * 4, 2)
    assert torch.equal(layer(keyed), layer(ids, offsets))
    with pytest.raises(ValueError, match="4 keys, expected one for each of the 2 features"):
        nn.EmbeddingBagCollection([5] * 2, 2)(keyed)


@pytest.mark.skipif(not EMULATED, reason="only the emulator counts launches")
@pytest.mark.parametrize("mode", MODES)
def test_launches_do_not_grow_with_the_tables(mode):
    from tools.cuda_on_cpu import launch_counts

    def launches(tables):
        layer = collection({"num_embeddings": [9] * tables, "embedding_dim": 8}, mode)
        optimizer = optim.Adagrad(layer.parameters(), rowwise=True)
        optim.update_in_backward(layer, optimizer)
        batch, before = batch_for(layer, mode, samples=CHUNK, longest=3), launch_counts()
        layer(*batch).sum().backward()
        optimizer.step()
        return launch_counts() - before

    few, many = launches(2), launches(26)
    assert few == many and 0 < many.total() <= 14
