import operator
from functools import partial, reduce
from itertools import product

import pytest
import torch

from paddle_ops import SelectedRows
from tests import reference
from tests.sequence.compare import (
    BROADCASTS,
    LAYOUTS,
    WIDTHS,
    assert_golden,
    assert_gradcheck,
    assert_matches,
    assert_reproducible,
    every_other,
)
from tests.support import (
    CHUNK,
    DTYPES,
    EMULATED,
    assert_near,
    assert_rounded_once,
    exact,
    golden_cases,
    raises_in_kernel,
    thinned,
)

ROWS = torch.tensor([4, 1, 4, 0, 4, 1])


def _selected(case, device, prefix=""):
    return SelectedRows(case[f"{prefix}rows"], case[f"{prefix}values"], case["height"]).to(device)


def _terms(case, device):
    return [_selected(case, device, f"x{i}_") for i in range(case["count"])]


def assert_golden_merge(merged, case):
    rows, order = case["out_rows"].sort()
    assert_golden(merged.rows, rows)
    assert_golden(merged.values, case["out_values"][order])


@pytest.mark.parametrize("case", golden_cases("merge_selected_rows"))
def test_golden_merge(case, device):
    assert_golden_merge(_selected(case, device).merge(), case)


@pytest.mark.parametrize("case", golden_cases("sum_selected_rows"))
def test_golden_sum(case, device):
    assert_golden_merge(reduce(operator.add, _terms(case, device)).merge(), case)


@pytest.mark.parametrize("case", golden_cases("sum_dense_selected_rows"))
def test_golden_sum_with_dense(case, device):
    copied, in_place = case["dense"].to(device), case["dense"].to(device, copy=True)
    for term in _terms(case, device):
        copied = term + copied
        term.add_to_(in_place)
    assert_golden(copied, case["out"])
    assert_golden(in_place, case["out"])


@pytest.mark.wiring
@pytest.mark.parametrize("case", golden_cases("scale"))
def test_golden_scale(case, device):
    scaled = _selected(case, device) * case["scale"]
    bias = case["bias"] * (1 if case["bias_after_scale"] else case["scale"])
    assert_golden(scaled.rows, case["out_rows"])
    assert_golden(scaled.values + bias, case["out_values"], rounded=True)


@pytest.mark.wiring
@pytest.mark.parametrize("case", golden_cases("get_tensor_from_selected_rows"))
def test_golden_values_stay_unmerged_through_torch(case, device):
    assert_golden(SelectedRows.from_torch(_selected(case, device).to_torch()).values, case["out"])


def assert_merges_and_adds(rows, values, height=6, **options):
    rows = rows.to(values.device)
    for kind, compare in [("sum", assert_rounded_once), ("mean", assert_near)]:
        assert_matches(
            lambda v, kind=kind: SelectedRows(rows, v, height).merge(kind).values,
            lambda v, kind=kind: reference.merge(rows, v, kind)[1],
            values,
            compare=compare,
            **options,
        )
    assert_matches(
        lambda v, dense: SelectedRows(rows, v, height) + dense,
        lambda v, dense: reference.rows_to_dense(rows, v, height) + dense,
        values,
        exact(height, *values.shape[1:], dtype=values.dtype, device=values.device),
        **options,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_runs_of_one_row(dtype, device):
    rows = torch.cat([ROWS, torch.full((2 * CHUNK + 80,), 2), torch.full((CHUNK + 1,), 5)])
    rows = rows[torch.randperm(len(rows))]
    for shape in [(), (5,), (16,), (2, 3)]:
        assert_merges_and_adds(rows, exact(len(rows), *shape, dtype=dtype, device=device))


def test_widths(device):
    for width in [0, *WIDTHS]:
        assert_merges_and_adds(ROWS, exact(6, width, device=device))


def test_any_strides_and_alignment(device):
    for layout, shape in product(LAYOUTS + BROADCASTS, [(), (8,), (2, 4)]):
        assert_merges_and_adds(ROWS, exact(6, *shape, device=device), layout=layout)
    for rows in (ROWS.int(), every_other(ROWS.to(device))):
        assert_merges_and_adds(rows, exact(6, 3, device=device))


@pytest.mark.parametrize("height", [0, 3])
def test_no_rows(height, device):
    assert_merges_and_adds(ROWS[:0], exact(0, 3, device=device), height)


@pytest.mark.parametrize("height", [1, 2, 257, 2**16, 2**31 + 5, 2**32, 2**32 + 1, 2**63 - 1])
def test_merge_sorts_rows_of_any_height(height, device):
    for count in thinned([1, 40, 3000], 2):
        choices = torch.cat([torch.randint(height, (count,)), torch.tensor([0, height - 1])])
        rows, values = choices[torch.randint(len(choices), (2 * count,))], exact(2 * count)
        for ordered in (rows, rows.sort().values, *([rows.int()] if height <= 2**31 else [])):
            distinct, inverse = ordered.long().unique(return_inverse=True)
            merged = SelectedRows(ordered, values, height).to(device).merge()
            assert merged.height == height and torch.equal(merged.rows.cpu(), distinct)
            expected = reference.rows_to_dense(inverse, values, len(distinct))
            assert_rounded_once(merged.values, expected)


@pytest.mark.parametrize("start", [0, 450_000, 900_000])
def test_merge_sorts_rows_that_crowd_into_a_part_of_the_height(start, device):
    """Most of the sort's buckets stay empty, and one holds over half of the rows."""
    count = 303 if EMULATED else 60_003
    rows, values = start + (torch.rand(count) ** 8 * 99_000).long(), exact(count)
    distinct, inverse = rows.unique(return_inverse=True)
    merged = SelectedRows(rows, values, 1_000_000).to(device).merge()
    assert torch.equal(merged.rows.cpu(), distinct)
    assert_rounded_once(merged.values, reference.rows_to_dense(inverse, values, len(distinct)))


@pytest.mark.parametrize("step", [1, 0, -1], ids=["rising", "repeated", "falling"])
def test_merge_notices_one_flaw_in_rows_that_are_otherwise_merged(step, device):
    count = 600 if EMULATED else 60_000
    for position in (1, count // 2, count - 1):  # Two threads meet in the middle.
        rows, values = 2 * torch.arange(1, count + 1), exact(count)
        rows[position] = rows[position - 1] + step
        distinct, inverse = rows.unique(return_inverse=True)
        merged = SelectedRows(rows, values, 2 * count + 1).to(device).merge()
        assert torch.equal(merged.rows.cpu(), distinct)
        assert_rounded_once(merged.values, reference.rows_to_dense(inverse, values, len(distinct)))


def test_100_000_bfloat16_ones_round_once(device):
    ones = torch.ones(100_000, 1, dtype=torch.bfloat16, device=device)
    s = SelectedRows(torch.zeros(100_000, dtype=torch.int64, device=device), ones, 1)
    assert s.merge().values.item() == s.to_dense().item() == 99_840


def test_add_to_changes_only_its_rows_in_any_layout(device):
    for layout, shape in product(LAYOUTS, [(), (8,), (2, 4)]):
        s = SelectedRows(ROWS, exact(6, *shape), 6).to(device)
        dense = layout(exact(6, *shape, device=device))
        dense[2], dense[3] = torch.inf, torch.nan
        expected = dense.cpu() - 0.5 * reference.rows_to_dense(ROWS, s.values, 6)
        version = dense._version
        assert s.add_to_(dense, alpha=-0.5) is dense and dense._version > version
        assert_rounded_once(dense, expected)


def test_add_to_its_own_values(device):
    values = exact(6, 4, device=device)
    expected = values.cpu() + reference.rows_to_dense(ROWS, values, 6)
    assert_rounded_once(SelectedRows(ROWS.to(device), values, 6).add_to_(values), expected)


@pytest.mark.skipif(EMULATED, reason="the emulator runs one thread at a time")
def test_merge_does_not_depend_on_the_thread_count(device):
    rows = (torch.rand(40_000, device=device) ** 8 * 100_000).long()
    values = torch.randn(40_000, 5, device=device)
    assert_reproducible(lambda v: SelectedRows(rows, v, 100_001).merge().values, values)


def test_gradcheck(device):
    def everything(values, dense):
        s = SelectedRows(ROWS.to(device), values, 5)
        return s.merge().values, s.merge("mean").values, (s + s * 2).to_dense(), s + dense

    assert_gradcheck(everything, exact(6, 2, device=device), exact(5, 2, device=device))


@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
def test_a_row_out_of_range_is_named_and_nothing_is_written(bad):
    s, dense = SelectedRows(torch.tensor([1, bad]), torch.ones(2, 3), 4), torch.zeros(4, 3)
    match = rf"rows\[1\] is {bad}, expected a value in \[0, 4\)"
    with pytest.raises(IndexError, match=match):
        s.merge()
    for use in (s.to_dense, s.to_torch, partial(s.add_to_, dense), lambda: s + dense):
        with raises_in_kernel(IndexError, match):
            use()
    assert not dense.any()


@pytest.mark.wiring
class TestContainer:
    def test_adding_concatenates(self):
        s, t = SelectedRows(ROWS, exact(6, 2), 5), SelectedRows(ROWS[:2].int(), exact(2, 2), 5)
        assert (s + t).rows.tolist() == [4, 1, 4, 0, 4, 1, 4, 1]
        assert torch.equal((s + t).values, torch.cat([s.values, t.values]))

    def test_scaling(self):
        s = SelectedRows(ROWS, exact(6, 2), 5)
        for scaled in (s * 2, 2 * s, s * torch.tensor(2.0)):
            assert torch.equal(scaled.to_dense(), 2 * s.to_dense())

    def test_an_embeddings_gradient_converts_both_ways_without_a_copy(self, device):
        table = torch.nn.Embedding(5, 2, sparse=True, device=device)
        table(ROWS.to(device)).mul(exact(6, 2, device=device)).sum().backward()
        grad = table.weight.grad
        s = SelectedRows.from_torch(grad)
        assert torch.equal(s.to_dense(), grad.to_dense())
        back = s.to_torch()
        assert back._values().data_ptr() == s.values.data_ptr() == grad._values().data_ptr()
        assert back._indices().data_ptr() == s.rows.data_ptr() == grad._indices().data_ptr()

    def test_conversion_keeps_gradients(self):
        assert_matches(
            lambda v: SelectedRows.from_torch(SelectedRows(ROWS, v, 5).to_torch()).to_dense(),
            lambda v: reference.rows_to_dense(ROWS, v, 5),
            exact(6, 2),
        )

    def test_bad_arguments(self):
        values, dense = exact(6, 2), torch.zeros(5, 2)
        s = SelectedRows(ROWS, values, 5)
        for f, arguments, error, match in [
            (SelectedRows, (ROWS.float(), values, 5), TypeError, "rows has dtype"),
            (SelectedRows, (ROWS, values.long(), 5), TypeError, "values has dtype"),
            (SelectedRows, (ROWS, values[:5], 5), ValueError, "each of the 6 entries"),
            (SelectedRows, (ROWS, values, -1), ValueError, "height is -1"),
            (SelectedRows, (ROWS, values, 2**63), ValueError, "fit in int64"),
            (SelectedRows.from_torch, (dense,), TypeError, "got torch.strided"),
            (SelectedRows.from_torch, (dense.to_sparse(),), ValueError, "2 sparse dimensions"),
            (s.merge, ("max",), ValueError, "'max', expected one of sum, mean"),
            (s.add_to_, (dense[:4],), ValueError, r"shape \[4, 2\], expected \[5, 2\]"),
            (s.add_to_, (dense.double(),), TypeError, "dense has dtype torch.float64"),
            (s.add_to_, (torch.nn.Parameter(dense),), RuntimeError, "requires grad"),
            (operator.add, (s, SelectedRows(ROWS, values, 6)), ValueError, r"\[6, 2\], expected"),
            (operator.add, (s, s.to(torch.float64)), TypeError, "has dtype torch.float64"),
            (operator.add, (dense, s), TypeError, "unsupported operand"),
            (operator.iadd, (dense, s), TypeError, "unsupported operand"),
            (operator.mul, (s, values), ValueError, "expected a scalar"),
        ]:
            with pytest.raises(error, match=match):
                f(*arguments)
        assert not dense.any()
