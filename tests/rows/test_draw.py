import pytest
import torch

from paddle_ops.rows.draw import fill_normal_

pytestmark = pytest.mark.wiring


def drawn(rows, device, runs=None):
    torch.manual_seed(3)
    table = torch.empty(rows, 1000, device=device)
    fill_normal_(table, runs)
    return table


def test_any_runs_of_rows_are_those_of_the_whole_table(device):
    whole, runs = drawn(900, device), [range(3, 5), range(7, 600), range(899, 900)]
    assert torch.equal(drawn(596, device, runs), whole[[row for run in runs for row in run]])
    assert abs(whole.mean()) < 0.005 and abs(whole.std() - 1) < 0.005
    assert len(whole.unique(dim=0)) == 900
