import pytest
import torch
import torch.distributed as dist

from paddle_ops import SelectedRows
from paddle_ops.distributed import TableSync, all_reduce
from tests.optim.cases import assert_identical
from tests.support import DTYPES, assert_rounded_once, exact

pytestmark = pytest.mark.wiring


def part(rank, counts, dtype=torch.float32, make=exact):
    torch.manual_seed(rank)
    return SelectedRows(torch.randint(9, (counts[rank],)), make(counts[rank], 2, 3).to(dtype), 9)


def reduce_parts(rank, op, *args):
    total = all_reduce(part(rank, *args), getattr(dist.ReduceOp, op, op))
    return total.rows, total.values


@pytest.mark.parametrize("counts", [(300, 2, 40), (0, 5, 0), (0, 0, 0)], ids=str)
def test_sum_and_mean_round_once(world, counts):
    parts = [part(rank, counts) for rank in range(world.size)]
    rows = torch.cat([p.rows for p in parts])
    total = torch.zeros(9, 2, 3, dtype=torch.float64)
    total.index_add_(0, rows, torch.cat([p.values for p in parts]).double())
    for dtype in DTYPES:
        for op, divisor in {"sum": 1, "SUM": 1, "mean": world.size, "AVG": world.size}.items():
            for actual_rows, values in world.run(reduce_parts, op, counts, dtype):
                assert_identical(actual_rows, rows.unique())
                assert values.dtype == dtype
                assert_rounded_once(values, total[actual_rows] / divisor)


def test_every_rank_gets_the_same_bits(world):
    first, *others = world.run(reduce_parts, "mean", (50, 700, 9), torch.float32, torch.randn)
    assert_identical(others, [first] * len(others))


def reduce_without_first_rank(rank):
    group = dist.new_group(range(1, dist.get_world_size()))
    total = all_reduce(SelectedRows(torch.tensor([2**40]), torch.ones(1), 2**41), group=group)
    model = torch.nn.Embedding.from_pretrained(torch.full((1, 1), float(rank)), sparse=True)
    TableSync(model, group=group)
    return total.rows.item(), total.values.item(), model.weight.item()


def test_subgroup(world):
    outside, *inside = world.start(reduce_without_first_rank)
    assert "not a member" in str(outside.exception())
    assert {future.result() for future in inside} == {(2**40, world.size - 1, 1.0)}


def reduce_with_odd_rank(rank, change):
    given = {"row": 0, "width": 2, "height": 4, "dtype": torch.float32, "op": "sum", "grad": False}
    given |= change if rank == 1 else {}
    values = torch.ones(1, given["width"], dtype=given["dtype"], requires_grad=given["grad"])
    selected = SelectedRows(torch.tensor([given["row"]]), values, given["height"])
    return all_reduce(given.get("argument", selected), given["op"]).values


def test_ranks_that_differ_all_raise(world):
    for change, words in [
        ({"height": 5}, "height 5"),
        ({"width": 3}, "row shape [3]"),
        ({"dtype": torch.float16}, "torch.float16"),
        ({"op": "mean"}, "op mean"),
    ]:
        for error in world.errors(reduce_with_odd_rank, change):
            assert error.startswith("ValueError: the ranks differ: rank 0 has height 4")
            assert words in error.split("but rank 1")[1]


def test_bad_input_on_one_rank_raises_on_all(world):
    for change, start in [
        ({"row": 4}, "IndexError"),
        ({"op": "max"}, "ValueError: op is 'max'"),
        ({"argument": None}, "TypeError: selected_rows must be a SelectedRows"),
        ({"argument": part(0, [0]).to("meta")}, "ValueError: got a tensor on meta"),
        ({"grad": True}, "RuntimeError: all_reduce does not support automatic differentiation"),
    ]:
        errors = world.errors(reduce_with_odd_rank, change)
        cause = errors.pop(1)
        assert cause.startswith(start)
        assert set(errors) == {f"RuntimeError: another process failed: rank 1 has {cause}"}
    assert world.run(reduce_with_odd_rank, {})[0].tolist() == [[world.size] * 2]


def test_nccl(nccl):
    selected = part(0, [40], torch.bfloat16)
    total, expected = all_reduce(selected.to("cuda"), dist.ReduceOp.AVG), selected.merge()
    assert_identical([total.rows.cpu(), total.values.cpu()], [expected.rows, expected.values])
