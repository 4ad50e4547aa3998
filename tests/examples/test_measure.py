import pytest
import torch

from examples.measure import median_seconds, peak_bytes

pytestmark = pytest.mark.wiring
BLOCK = 1 << 16


def block(device, count=1):
    return torch.empty(count * BLOCK, dtype=torch.uint8, device=device)


def test_peak_is_the_most_held_at_once(device):
    def call():
        kept = block(device)
        for count in (2, 4, 3):
            block(device, count)
        return kept

    assert peak_bytes(call, device) == 5 * BLOCK


def test_peak_sees_the_backward_pass(device):
    x = torch.ones(BLOCK, device=device, requires_grad=True)
    assert peak_bytes(lambda: x.sum().backward(), device) >= x.nbytes


def test_releasing_a_block_of_an_earlier_measurement_hides_nothing():
    kept = []
    assert peak_bytes(lambda: kept.append(block("cpu", 8)), "cpu") == 8 * BLOCK
    assert peak_bytes(lambda: (kept.clear(), block("cpu")), "cpu") == BLOCK


def test_calls_take_turns_after_a_warm_up(device):
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    assert list(median_seconds(calls, device, rounds=2)) == ["a", "b"]
    assert "".join(order) == "ababab"
