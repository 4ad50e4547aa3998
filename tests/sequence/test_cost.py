"""Time and memory follow the size of the job, not that of a window, a width or a count."""

import pytest
import torch

from paddle_ops import add_position_encoding, context_projection, lengths_to_offsets, nn
from tests import reference
from tests.sequence.compare import largest_allocation
from tests.support import EMULATED, assert_near, assert_rounded_once, exact, offsets_of

pytestmark = [pytest.mark.wiring, pytest.mark.skipif(EMULATED, reason="measures the CPU")]


def test_position_encoding_of_a_few_very_wide_rows():
    x, results = torch.zeros(1, 4, 100_000), []
    assert largest_allocation(lambda: results.append(add_position_encoding(x))) <= x.nbytes
    assert_near(results[0][0], reference.position_encoding(x[0], offsets_of([4])))


def test_trainable_padding_under_a_window_far_longer_than_the_batch():
    layer = nn.SequenceConv(8, 8, 10_000, trainable_padding=True)
    layer.weight.data, x = exact(80_000, 8), exact(1, 4, 8).requires_grad_()
    assert largest_allocation(lambda: layer(x).sum().backward()) <= 2 * layer.weight.nbytes
    padding = layer.padding_weight.detach().double().requires_grad_()
    rows = torch.cat([padding[:5000], x[0].double(), padding[5000:]])
    (rows.unfold(0, 10_000, 1).mT.flatten(1) @ layer.weight.double()).sum().backward()
    assert_rounded_once(layer.padding_weight.grad, padding.grad)


def test_empty_sequences_do_not_multiply_the_window():
    """A loop over every tap of every sequence would take 10^12 steps, and never finish."""
    size = 10**6
    padding, offsets = torch.ones(size - 1, 1, requires_grad=True), offsets_of([0] * size + [1])
    y = context_projection(torch.ones(1, 1), offsets, context_length=size, padding_weight=padding)
    y.sum().backward()
    assert padding.grad.eq(1).all()


def test_a_window_beyond_the_limit_is_refused_before_its_padding_is_allocated():
    for make in (nn.ContextProjection, lambda *a: nn.SequenceConv(1, *a[:3], True, True)):
        with pytest.raises(ValueError, match=f"context_start is {2**40}"):
            make(1, 3, 2**40, True)


def test_lengths_whose_sum_overflows_are_refused():
    for count in (2, 3, 4):  # Four wrap all the way round to zero.
        with pytest.raises(ValueError, match=rf"lengths\[1\] is {2**62}, .* total below 2\^63"):
            lengths_to_offsets(torch.tensor([2**62] * count))


def test_empty_sequences_get_no_copies_of_their_edges():
    layer = nn.PackedConv1d(1, 1, 301, padding="same", padding_mode="replicate")
    x, offsets = torch.ones(1, 1), offsets_of([0] * 10_000 + [1, 0])
    assert largest_allocation(lambda: layer(x, offsets)) <= 4 * offsets.nbytes
    torch.testing.assert_close(layer(x, offsets)[0][0], layer.weight.sum() + layer.bias)
