from functools import partial
from itertools import cycle

import pytest
import torch

from paddle_ops import sequence_softmax
from tests import reference
from tests.sequence.compare import WIDTHS, assert_golden_case, assert_reproducible, assert_softmax
from tests.support import (
    CHUNK,
    DTYPES,
    EMULATED,
    assert_rounded_once,
    golden_cases,
    offsets_of,
    thinned,
)


def assert_normalises(x, lengths):
    offsets = offsets_of(lengths)
    assert_softmax(
        partial(sequence_softmax, offsets=offsets.to(x.device)),
        partial(reference.sequence_softmax, offsets=offsets),
        lambda y: reference.sequence_expand(reference.sequence_pool(y, offsets, "sum"), offsets),
        x,
    )


@pytest.mark.parametrize("case", golden_cases("sequence_softmax"))
def test_golden(case, device):
    softmax = partial(sequence_softmax, offsets=case["offsets"])
    assert_golden_case(softmax, case, ["x"], device, rounded=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths(dtype, device):
    for width in WIDTHS:
        assert_normalises(3 * torch.randn(9, width, dtype=dtype, device=device), [7, 0, 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lengths(dtype, device):
    lengths = [
        *thinned([*range(19), 63, 64, 65, 127, 128, 129, CHUNK, CHUNK + 1], 4),
        2 * CHUNK + 80,
        3,
    ]
    for width in (1, 3, 8):
        assert_normalises(3 * torch.randn(sum(lengths), width, dtype=dtype, device=device), lengths)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 8])
def test_extreme_scores(dtype, width, device):
    lengths = [3] * 4 + [CHUNK + 190] * 4
    x = torch.randn(sum(lengths), width, dtype=dtype, device=device)
    high, low, masked, limits, late_peak, masked_start, all_masked, late_nan = x.split(lengths)
    high += 1e4
    low -= 1e4
    limits[0], limits[1] = torch.finfo(dtype).max, torch.finfo(dtype).min
    late_peak[-50] = 1e4
    masked[:], masked_start[:-100], all_masked[:] = -torch.inf, -torch.inf, -torch.inf
    late_nan[-50, 0] = torch.nan
    assert_normalises(x, lengths)


def test_tiny_probabilities_keep_their_relative_accuracy(device):
    x = torch.linspace(0, -80, 200, device=device).view(1, 200, 1)
    torch.testing.assert_close(
        sequence_softmax(x).double(), x.double().softmax(1), rtol=2e-6, atol=0
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_short_sequences_do_not_affect_their_neighbours(dtype, device):
    """The CPU puts several into one register."""
    lengths = [
        n for top in (5, 18, 70) for n in torch.randint(top, (8 if EMULATED else 50,)).tolist()
    ]
    x = 3 * torch.randn(sum(lengths), 1, dtype=dtype, device=device)
    parts = x.split(lengths)
    for part, score in zip(parts[::3], cycle([torch.nan, 1e4, -torch.inf])):
        part.fill_(score)
    assert_normalises(x, lengths)
    if not EMULATED and device == "cpu":
        alone = torch.cat([sequence_softmax(part[None])[0] for part in parts])
        assert_rounded_once(sequence_softmax(x, offsets_of(lengths)), alone)


@pytest.mark.parametrize("top", [5, 70])
def test_threads_do_not_write_into_each_others_short_sequences(top, device):
    """Without masked stores, a short sequence's register reaches into the next sequences."""
    lengths = torch.randint(top, (30 if EMULATED else 20_000,)).tolist()
    softmax = partial(sequence_softmax, offsets=offsets_of(lengths).to(device))
    assert_reproducible(softmax, torch.randn(sum(lengths), 1, device=device))
