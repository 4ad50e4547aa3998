"""Corrupted arguments never make a kernel leave its memory. Most telling under `make sanitize`.

These use CPU tensors, since a failed assertion on a real GPU ends the process's use of it.
"""

import io
from functools import cache

import pytest
import torch

from paddle_ops import SelectedRows, SparseMatrix, sequence_conv
from paddle_ops._core.library import with_value_errors
from paddle_ops._core.operator import OPERATORS
from paddle_ops.segments.group import find_groups
from tests.contract.case import Case, assert_identical
from tests.contract.recording import copied, recorded_calls
from tests.contract.sample import Sample
from tests.contract.table import each_row
from tests.support import EMULATED

REFUSALS = (ValueError, IndexError, RuntimeError) if EMULATED else (ValueError, IndexError)
KERNELS = sorted(
    name.removeprefix("paddle_ops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("paddle_ops::") and name.removeprefix("paddle_ops::") not in OPERATORS
)
# The integer tensors that kernels copy or compare, but never use as addresses.
HARMLESS = ("winners", "minor", "labels")


@cache
def kernel_calls():
    """The table's calls, and those that only optimizers or an unobserved backward make."""
    s = Sample()
    groups = find_groups(s["ids"], s.height)
    step = [s["table"], s["x"], *groups, False, False, 7, 0.1, 0.01]
    state, pattern = s["table"].abs(), s.coo.pattern[:3]
    both = [s["values"], s["pooled"], s["pooled"], s["table"], *pattern, s["values"], 1]
    column = [s["table"][:, 0], s["values"], s["table"][:, 0], s["pooled"][:, 0]]
    more = {
        "sgd_out": [[*step, state, 0.9, 0.1, True]],
        "adagrad_out": [[*step, state, 1e-8, False], [*step, state[:, 0], 1e-8, True]],
        "adam_out": [[*step, state, state, 0.9, 0.99, 1e-8, 3.0, True]],
        "prefer_huge_pages": [[s["values"]]],
        "scatter_column_out": [
            [*column, *s.csr.pattern[:2], s["values"], None],
            [column[0], None, None, column[3], *s.csr.pattern[:2], None, True],
        ],
        "sparse_linear_out": [
            [s["pooled"][:, 0], s["table"][:, 0], False, *pattern, s["values"], None],
            [s["pooled"].T.contiguous(), s["table"], True, *pattern, s["values"], None],
        ],
        "segment_dot_out": [[*both, None, True, False]],
    }
    return {name: recorded_calls().get(name, []) + more.get(name, []) for name in KERNELS}


def with_element(x, position, value):
    x = x.clone()
    x.view(-1)[position] = value
    return x


def out_of_range(x):
    """Copies of integers with one element that no offsets, indices or order may hold."""
    limits = torch.iinfo(x.dtype)
    for position in (0, x.numel() // 2, -1):
        for value in (-1, 10**6, limits.min, limits.max):
            yield with_element(x, position, value)


def suspicious(x):
    """Replacements for an argument, some of which are legal."""
    if isinstance(x, bool):
        return [not x]
    if isinstance(x, int):
        return [x - 1, x + 1, 0, -1, 5, 2**31 - 1, 1 - 2**31, 2**32 + x, 2**63 - 1, -(2**63)]
    if isinstance(x, float):
        return [torch.nan, -torch.inf, 1e300]
    if not isinstance(x, torch.Tensor):
        return []
    resized = [x[1:], x[:0], x[..., 1:], x[..., :0], torch.cat([x, x]), torch.cat([x, x], -1), x[0]]
    retyped = [x.to(dtype) for dtype in (torch.int8, torch.int32, torch.int64, torch.float16)]
    changed = [x.flip(0), torch.zeros_like(x), x + 1]
    views = [x[:1].clone().expand(x.shape), x.clone().transpose(0, -1)]
    # Copies end where their memory does, so that AddressSanitizer sees the first bad access.
    return [*copied(resized), *retyped, *changed, *views]


def is_declared_fresh(kernel, args):
    return kernel._schema.arguments[-1].name == "accumulate" and args[-1] is None


def is_fresh(kernel, args):
    return kernel.overloadpacket.__name__ == "sparse_linear_out" or is_declared_fresh(kernel, args)


def is_refused(kernel, args, position, replacement):
    """Also checks that only the outputs change, and on the CPU not even they after a refusal.

    A fresh result is dropped after a refusal, so it may hold anything.
    """
    args = copied(args)
    args[position] = replacement
    before = copied(args)
    try:
        with_value_errors(kernel)(*args)
        refused = False
    except REFUSALS:
        refused = True
    for argument, now, old in zip(kernel._schema.arguments, args, before):
        may_change = argument.is_write and (EMULATED or not refused or is_fresh(kernel, args))
        if isinstance(now, torch.Tensor) and not may_change:
            assert now.numpy().tobytes() == old.numpy().tobytes(), argument.name
    return refused


def arguments_of(name):
    """Yields the kernel, a valid call, and each position in it with its schema."""
    kernel, calls = getattr(torch.ops.paddle_ops, name).default, kernel_calls()[name]
    assert calls, f"no row of the table reaches {name}"
    assigning = [[*args[:-1], False] for args in calls if is_declared_fresh(kernel, args)]
    for args in calls + assigning:
        kernel(*copied(args))
        for position, argument in enumerate(kernel._schema.arguments):
            yield kernel, args, position, argument


def steers_accesses(x, argument):
    is_integers = isinstance(x, torch.Tensor) and not x.is_floating_point()
    return is_integers and not argument.is_write and argument.name not in HARMLESS


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_survive_any_argument(name):
    refusals = 0
    for kernel, args, position, argument in arguments_of(name):
        x = args[position]
        for replacement in suspicious(x):
            refusals += is_refused(kernel, args, position, replacement)
        if isinstance(x, torch.Tensor) and not x.is_floating_point():
            must_refuse = steers_accesses(x, argument) and argument.name not in ("starts", "rows")
            for bad in out_of_range(x):
                assert is_refused(kernel, args, position, bad) or not must_refuse, (argument, bad)
            if steers_accesses(x, argument):  # Later `rows` may be padding, which is not read.
                assert is_refused(kernel, args, position, with_element(x, 0, -1)), argument
    assert refusals


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_refuse_an_output_that_overlaps_their_indices(name):
    for kernel, args, position, argument in arguments_of(name):
        x = args[position]
        writes_indices = argument.is_write and name in (
            "compress_out",
            "coordinates_out",
            "group_rows_out",
        )
        if not (steers_accesses(x, argument) or writes_indices):
            continue
        for target, (out, declared) in enumerate(zip(args, kernel._schema.arguments)):
            if declared.is_write and out is not None and target != position:
                memory, call = (
                    torch.zeros(max(out.nbytes, x.nbytes), dtype=torch.uint8),
                    copied(args),
                )
                call[target] = memory[: out.nbytes].view(out.dtype).view(out.shape)
                call[position] = memory[: x.nbytes].view(x.dtype).copy_(x)
                with pytest.raises(ValueError, match="overlaps"):
                    with_value_errors(kernel)(*call)


@each_row(lambda row: row.takes("offsets", "lengths", "ids"))
def test_public_functions_refuse_bad_indices(row):
    case = Case(row)
    for name in set(case.index_names) - {"starts"}:
        good = case.inputs[name]
        for value in (-1, 10**6):
            case.inputs[name] = with_element(good, 1, value)
            with pytest.raises(REFUSALS):
                case()
        case.inputs[name] = good


def test_a_pattern_does_not_follow_the_tensors_it_was_built_from(device):
    s = Sample(device=device)
    for build, major in ((SparseMatrix.csr, s["offsets"]), (SparseMatrix.coo, s["shuffled"])):
        for dtype in (torch.int32, torch.int64):
            given = [x.to(dtype, copy=True) for x in (major, s["ids"])]
            matrix = build(*given, s["values"], (s.count, s.height))
            expected = matrix.to_dense()
            for x in given:
                x.fill_(10**9)
            torch.testing.assert_close(matrix @ s["table"], expected @ s["table"])
            torch.testing.assert_close(matrix.T @ s["pooled"], expected.T @ s["pooled"])


@each_row(lambda row: row.takes("csr", "coo"))
def test_a_pattern_changed_in_place_is_refused(row):
    for field in ("offsets", "indices", "order")[: 3 if row.takes("coo") else 2]:
        case = Case(row)
        case.results()  # Builds the transpose, which must not outlive the change.
        getattr(case.inputs["coo" if row.takes("coo") else "csr"].pattern, field)[1] = 10**6
        with pytest.raises(REFUSALS):
            case.results()


def _saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_tampered_matrices_and_rows_are_refused():
    s = Sample()
    uses = (SparseMatrix.to_dense, lambda m: m @ s["table"], lambda m: m.T @ s["pooled"])
    pattern = s.coo.pattern
    for field in ("offsets", "indices", "order"):
        good = getattr(pattern, field)
        for bad in (*out_of_range(good), good[1:]):
            tampered = SparseMatrix(pattern._replace(**{field: bad}), s["values"])
            for use in uses:
                with pytest.raises(REFUSALS):
                    use(_saved_and_loaded(tampered))
    short = pattern._replace(offsets=pattern.offsets.clamp(max=pattern.nnz - 1))
    with pytest.raises(ValueError, match="the last entry to be"):
        _saved_and_loaded(SparseMatrix(short, None))
    for bad in out_of_range(s["ids"]):
        for use in (SelectedRows.to_dense, SelectedRows.merge, SelectedRows.to_torch):
            with pytest.raises(REFUSALS):
                use(_saved_and_loaded(SelectedRows(bad, s["x"], s.height)))


def test_a_tampered_checkpoint_leaves_the_layer_as_it_was():
    layer = Sample().linear_layer
    state = {key: x.clone() for key, x in layer.state_dict().items()}
    for key in ("indptr", "indices", "order", "shape"):
        for bad in (*out_of_range(state[key]), state[key][1:]):
            with pytest.raises((ValueError, IndexError)):
                layer.load_state_dict(state | {key: bad})
    assert_identical(layer.state_dict().values(), state.values())


@pytest.mark.wiring
def test_scratch_whose_size_overflows_is_refused():
    weight = torch.ones(1, 1).expand(2**58, 1)
    with pytest.raises(RuntimeError):
        sequence_conv(torch.empty(0, 2**28), torch.tensor([0]), weight)
