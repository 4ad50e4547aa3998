"""What all sequence operators promise alike."""

from functools import partial

import pytest
import torch

from tests.sequence.compare import (
    BROADCASTS,
    LAYOUTS,
    assert_gradcheck,
    assert_matches,
    assert_reproducible,
    every_other,
    with_gradients,
)
from tests.sequence.operators import CASES
from tests.support import CHUNK, DTYPES, EMULATED, assert_near, exact, offsets_of, raises_in_kernel

SHORT = [0, 3, 1, 0, 0, 5, 2, 0]
AROUND_TILES = [0, 63, 64, 65, 0, 0, 1, 127, 128, 129, 2, 0]

every_operator = pytest.mark.parametrize("name", CASES)


# test_softmax.py has the half-precision softmax, whose gradient starts from a rounded result.
@pytest.mark.parametrize("name", [name for name in CASES if name != "softmax"])
def test_every_dtype_matches_the_reference(name, device):
    case, lengths = (
        CASES[name],
        [2, 0, 300, 1] if EMULATED else [*AROUND_TILES, CHUNK + 1, 2 * CHUNK + 80],
    )
    for dtype in DTYPES:
        for width in (6, 24):
            inputs = case.inputs(sum(lengths), width, dtype=dtype, device=device)
            assert_matches(*case.on(offsets_of(lengths, device)), *inputs, compare=case.compare)


@pytest.mark.skipif(EMULATED, reason="only the CPU streams its stores")
@pytest.mark.parametrize("name", [name for name in CASES if name != "softmax"])
def test_results_large_enough_to_be_streamed(name, device):
    case, lengths = CASES[name], [300] * 28 + SHORT
    for dtype, width in ((torch.float32, 128), (torch.bfloat16, 256)):
        inputs = case.inputs(sum(lengths), width, dtype=dtype, device=device)
        assert_matches(*case.on(offsets_of(lengths, device)), *inputs, compare=case.compare)


@every_operator
def test_any_strides_and_alignment(name, device):
    case, offsets = CASES[name], offsets_of(SHORT, device)
    inputs = case.inputs(sum(SHORT), 8, device=device)
    for layout in LAYOUTS + BROADCASTS:
        assert_matches(*case.on(offsets), *inputs, compare=case.compare, layout=layout)
    for other in (offsets.int(), every_other(offsets), offsets.cpu()):
        assert_matches(*case.on(other), *inputs, compare=case.compare)


@every_operator
@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0]], ids=str)
def test_no_rows(name, lengths, device):
    case = CASES[name]
    inputs = case.inputs(0, 4, device=device)
    assert_matches(*case.on(offsets_of(lengths, device)), *inputs, compare=case.compare)


@pytest.mark.parametrize("name", [name for name in CASES if name != "sequence_conv"])
def test_no_columns(name, device):
    case = CASES[name]
    assert_matches(*case.on(offsets_of(SHORT, device)), *case.inputs(sum(SHORT), 0, device=device))


@every_operator
def test_a_batch_gives_what_its_sequences_give_alone(name, device):
    case = CASES[name]
    lengths = [AROUND_TILES[i] for i in torch.randperm(len(AROUND_TILES))]

    def alone(s, *parameters):
        out = case.call(s.to(device), offsets_of([len(s)], device), *parameters)
        missing = max(lengths) - len(s)
        return torch.nn.functional.pad(out, (0, 0, 0, missing), value=-3) if name == "pad" else out

    def one_at_a_time(x, *parameters):
        parameters = [p.to(device) for p in parameters]
        return torch.cat([alone(s, *parameters) for s in x.split(lengths)]).cpu()

    inputs = case.inputs(sum(lengths), 6, dtype=torch.float64, device=device)
    packed, _ = case.on(offsets_of(lengths, device))
    assert_matches(packed, one_at_a_time, *inputs, compare=assert_near)


@every_operator
def test_a_million_rows_among_short_sequences(name, device):
    case, lengths = CASES[name], [2, 5_000 if EMULATED else 1_000_000, 3]
    width = 2 if name == "position_encoding" else 1
    inputs = case.inputs(sum(lengths), width, dtype=torch.float64, device=device)
    assert_matches(*case.on(offsets_of(lengths, device)), *inputs, compare=assert_near)


@every_operator
def test_nan_stays_in_its_sequence(name, device):
    case, offsets = CASES[name], offsets_of([3, 2, 4], device)
    x, *parameters = case.inputs(9, 6, device=device)
    f, _ = case.on(offsets)
    grad = torch.randn_like(f(x, *parameters))
    middle = slice(3, 5) if len(grad) == 9 else slice(1, 2)
    clean = with_gradients(f, [x, *parameters], grad)
    x[3], x[4], grad[middle] = torch.nan, torch.inf, torch.nan
    poisoned = with_gradients(f, [x, *parameters], grad)
    for before, after, rows in zip(clean, poisoned, [middle, slice(3, 5)]):
        assert not after[rows].isfinite().all()
        assert torch.equal(before[: rows.start], after[: rows.start])
        assert torch.equal(before[rows.stop :], after[rows.stop :])


@every_operator
@pytest.mark.skipif(EMULATED, reason="the emulator runs one thread at a time")
def test_results_do_not_depend_on_the_thread_count(name, device):
    case, lengths = (
        CASES[name],
        [5000, *torch.randint(0, 40, (4 if name.endswith("pad") else 100,))],
    )
    inputs = [torch.randn_like(x) for x in case.inputs(sum(lengths), 18, device=device)]
    assert_reproducible(case.on(offsets_of(lengths, device))[0], *inputs)


@every_operator
def test_gradcheck(name, device):
    case = CASES[name]
    assert_gradcheck(case.on(offsets_of([1, 0, 3], device))[0], *case.inputs(4, 2, device=device))


@pytest.mark.wiring
@every_operator
def test_dense_input(name, device):
    case = CASES[name]
    _, expected = case.on(offsets_of([4, 4, 4]))

    def dense(x, *parameters):
        out = case.call(x.view(3, 4, 6), None, *parameters)
        if not case.keeps_rows:
            return out
        assert out.shape[:2] == (3, 4)
        return out.flatten(0, 1)

    assert_matches(dense, expected, *case.inputs(12, 6, device=device), compare=case.compare)


@pytest.mark.wiring
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.only_moves])
def test_a_packed_batch_with_a_leading_one(name, device):
    case, offsets = CASES[name], offsets_of(SHORT, device)

    def with_leading_one(x, *parameters):
        out = case.call(x[None], offsets, *parameters)
        assert out.dim() == 2 + case.keeps_rows
        return out.squeeze(0)

    inputs = case.inputs(sum(SHORT), 6, device=device)
    assert_matches(with_leading_one, case.on(offsets)[1], *inputs, compare=case.compare)


@pytest.mark.wiring
@every_operator
def test_jagged_input(name, device):
    case, offsets = CASES[name], offsets_of(SHORT, device)

    def jagged(x, *parameters):
        x = torch.nested.nested_tensor_from_jagged(x, offsets)
        out = case.call(x, None, *parameters)
        assert out.is_nested == case.keeps_rows
        if not out.is_nested:
            return out
        assert out.shape[:2] == x.shape[:2]
        return out.values()

    inputs = case.inputs(sum(SHORT), 6, device=device)
    assert_matches(jagged, case.on(offsets)[1], *inputs, compare=case.compare)


@every_operator
@pytest.mark.parametrize(
    ("offsets", "match"),
    [
        ([0, 2, 3], r"offsets\[2\] is 3, expected the last entry to be 4"),
        ([1, 2, 4], r"offsets\[0\] is 1, expected 0"),
        ([0, 3, 2, 4], r"offsets\[2\] is 2, expected at least .* 3"),
        ([0, 2**32 + 2, 4], r"offsets\[1\] is 4294967298, expected at most 4"),
    ],
    ids=["short", "late", "falling", "huge"],
)
def test_bad_offsets_name_the_entry(name, offsets, match):
    case = CASES[name]
    # Finding the padded length waits for the device, so it raises on both.
    raises = pytest.raises if name.endswith("pad") else raises_in_kernel
    with raises(ValueError, match=match):
        case.on(torch.tensor(offsets))[0](*case.inputs(4, 2))


@pytest.mark.wiring
@every_operator
def test_bad_offsets_are_refused_without_rows(name):
    case = CASES[name]
    refusal = partial(pytest.raises if name in ("pad", "unpad") else raises_in_kernel, ValueError)
    with refusal(match=r"offsets\[1\] is 2"):
        case.on(torch.tensor([0, 2, 5]))[0](*case.inputs(0, 4))


@every_operator
def test_malformed_batches(name):
    (x, *parameters), offsets = CASES[name].inputs(4, 2), offsets_of([1, 3])
    jagged = torch.nested.nested_tensor_from_jagged(x, offsets)
    holes = torch.nested.nested_tensor_from_jagged(x, offsets, torch.tensor([1, 2]))
    cannot_compute = [
        ((x.view(2, 2, 2), offsets), ValueError, r"expected \[T, D\] or \[1, T, D\]"),
        ((x.long(), offsets), TypeError, "x has dtype torch.int64"),
    ]
    for batch, error, match in [
        *([] if CASES[name].only_moves else cannot_compute),
        ((x, None), ValueError, r"\[4, 2\] and no offsets"),
        ((x.tolist(), offsets), TypeError, "x must be a tensor, got list"),
        ((x, offsets.float()), TypeError, "offsets has dtype torch.float32"),
        ((x, offsets[None]), ValueError, r"offsets has shape \[1, 3\]"),
        ((x, offsets[:0]), ValueError, "offsets is empty"),
        ((x, offsets.to("meta")), ValueError, "offsets is on meta"),
        ((jagged, offsets), ValueError, "offsets must be None"),
        ((holes, None), ValueError, "no holes"),
    ]:
        with pytest.raises(error, match=match):
            CASES[name].call(*batch, *parameters)


@pytest.mark.wiring
@pytest.mark.parametrize("name", ["pool_mean", "pool_max", "softmax", "reverse", "expand", "unpad"])
def test_one_number_per_row(name, device):
    case = CASES[name]
    x = exact(sum(SHORT), device=device)
    assert_matches(*case.on(offsets_of(SHORT, device)), x, compare=case.compare)
