"""Corrupted arguments never make a kernel leave its memory. Most telling under `make sanitize`.

These use CPU tensors, since a failed assertion on a real GPU ends the process's use of it.
"""

import io
import re
from functools import cache

import pytest
import torch

from paddle_ops import SelectedRows, SparseMatrix, sequence_conv
from paddle_ops._core.library import entry
from paddle_ops.segments.plans import as_stored, for_entry
from tests.contract.case import Case, assert_identical
from tests.contract.recording import copied, recorded_calls
from tests.contract.sample import ENTRY_CALLS, HARMLESS_INTEGERS, SIZE_ARGUMENTS, Sample
from tests.contract.table import each_row
from tests.support import EMULATED

ENTRIES = sorted(
    name.removeprefix("paddle_ops::_")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("paddle_ops::_") and name != "paddle_ops::_reread_config"
)


def is_refusal(error):
    is_assertion = EMULATED and re.search("device-side assertion.*paddle_ops", str(error), re.S)
    return isinstance(error, ValueError | IndexError) or bool(is_assertion)


def refused():
    return pytest.raises(Exception, check=is_refusal)


def arguments_in_schema(name):
    return getattr(torch.ops.paddle_ops, f"_{name}").default._schema.arguments


def _unrecorded_products(s):
    """With a kept transpose, with one column, and with rows wide enough for one pass."""
    wide, long = Sample(width=32), Sample(sizes=(30, 0, 40), width=1)
    planned = for_entry(s.coo.pattern, by_columns=True)
    return {
        "transpose_pattern": [list(as_stored(s.coo.pattern))],
        "reads_transpose": [[1, *as_stored(s.csr.pattern)]],
        "spmm": [
            [long["values"], long["pooled"], None, True, 0, *as_stored(long.csr.T.pattern)],
            [s["values"], s["pooled"], None, True, 0, *for_entry(s.coo.T.pattern)],
        ],
        "spmm_gradients": [
            [x["pooled"], x["values"], x["table"], None, True, pooling, True, *pattern]
            for x, pooling, pattern in (
                (s, 1, planned),
                (wide, 0, planned),
                (long, 0, as_stored(long.csr.pattern)),
            )
        ],
    }


@cache
def calls_of(name):
    if name.endswith("_into") and name not in ENTRY_CALLS:
        fresh = name.removesuffix("_into")
        return [[entry(fresh)(*args), True, *args] for args in calls_of(fresh)]
    more = ENTRY_CALLS[name](Sample()) if name in ENTRY_CALLS else []
    return (
        recorded_calls().get(f"_{name}", []) + more + _unrecorded_products(Sample()).get(name, [])
    )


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


def suspicious(x, name):
    """Replacements for an argument, some of which are legal."""
    if isinstance(x, bool):
        return [not x]
    if isinstance(x, int):
        huge = [] if name in SIZE_ARGUMENTS else [2**31 - 1, 1 - 2**31, 2**32 + x]
        return [x - 1, x + 1, 0, -1, 5, *huge, 2**63 - 1, -(2**63)]
    if isinstance(x, float):
        return [torch.nan, -torch.inf, 1e300]
    if not isinstance(x, torch.Tensor):
        return []
    x = torch.atleast_1d(x)
    resized = [x[1:], x[:0], x[..., 1:], x[..., :0], torch.cat([x, x]), torch.cat([x, x], -1), x[0]]
    retyped = [x.to(dtype) for dtype in (torch.int8, torch.int32, torch.int64, torch.float16)]
    changed = [x.flip(0), torch.zeros_like(x), x + 1]
    views = [x[:1].clone().expand(x.shape), x.clone().transpose(0, -1)]
    # Copies end where their memory does, so that AddressSanitizer sees the first bad access.
    return [*copied(resized), *retyped, *changed, *views]


def is_refused(name, args, position, replacement):
    """Also checks that only the outputs change, and on the CPU not even they after a refusal."""
    args = copied(args)
    args[position] = replacement
    before = copied(args)
    try:
        entry(name)(*args)
        was_refused = False
    except Exception as error:
        if not is_refusal(error):
            raise
        was_refused = True
    for argument, now, old in zip(arguments_in_schema(name), args, before):
        may_change = argument.is_write and (EMULATED or not was_refused)
        if isinstance(now, torch.Tensor) and not may_change:
            assert now.numpy().tobytes() == old.numpy().tobytes(), argument.name
    return was_refused


def arguments_of(name):
    """Yields a valid call, and each position in it with its schema."""
    assert calls_of(name), f"no row of the table reaches {name}"
    for args in calls_of(name):
        entry(name)(*copied(args))
        args = [
            *args,
            *(left_out.default_value for left_out in arguments_in_schema(name)[len(args) :]),
        ]
        for position, argument in enumerate(arguments_in_schema(name)):
            yield args, position, argument


def steers_accesses(name, args, position):
    """An entry leaves some lists of a pattern unread, as a softmax does the indices."""
    x, argument = args[position], arguments_in_schema(name)[position]
    if not isinstance(x, torch.Tensor) or x.is_floating_point() or x.dtype == torch.bool:
        return False
    if argument.is_write or argument.name in HARMLESS_INTEGERS or x.numel() == 0:
        return False
    given = dict(zip((a.name for a in arguments_in_schema(name)), args))
    if name == "tiled_linear_gradients" and (EMULATED or len(given["grad"]) < 128):
        return False  # It declines these.
    if given.get("transpose") is not None and argument.name in ("offsets", "indices", "order"):
        return False
    only_cuts = name in ("segment_softmax", "segment_reduce", "segment_expand", "row_lengths")
    is_unread = only_cuts and given.get("added") is None and argument.name == "indices"
    return name != "reads_transpose" and not (is_unread and not given["transposed"])


@pytest.mark.parametrize("name", ENTRIES)
def test_entries_survive_any_argument(name):
    refusals = 0
    for args, position, argument in arguments_of(name):
        x = args[position]
        for replacement in suspicious(x, argument.name):
            refusals += is_refused(name, args, position, replacement)
        if isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64) and x.numel():
            steers = steers_accesses(name, args, position)
            # Of a transpose's three lists, only a product is sure to read all.
            is_read_whole = argument.name != "transpose" or name == "spmm"
            must_refuse = steers and is_read_whole and argument.name not in ("starts", "rows")
            for bad in out_of_range(x):
                assert is_refused(name, args, position, bad) or not must_refuse, (argument, bad)
            if steers:  # Later `rows` may be padding, which is not read.
                assert is_refused(name, args, position, with_element(x, 0, -1)), argument
    assert refusals or name == "reads_transpose"


def _writes_and_indexes(name):
    tensors = [a for a in arguments_in_schema(name) if "Tensor" in str(a.type)]
    return {a.is_write for a in tensors} == {False, True}


@pytest.mark.parametrize("name", list(filter(_writes_and_indexes, ENTRIES)))
def test_entries_refuse_an_output_that_overlaps_their_indices(name):
    tried = 0
    for args, position, _ in arguments_of(name):
        if not steers_accesses(name, args, position):
            continue
        x = args[position]
        for target, (out, declared) in enumerate(zip(args, arguments_in_schema(name))):
            if declared.is_write and isinstance(out, torch.Tensor):
                memory = torch.zeros(max(out.nbytes, x.nbytes), dtype=torch.uint8)
                call = copied(args)
                call[target] = memory[: out.nbytes].view(out.dtype).view(out.shape)
                call[position] = memory[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
                with pytest.raises(ValueError, match="overlaps"):
                    entry(name)(*call)
                tried += 1
    assert tried


@each_row(lambda row: row.takes("offsets", "lengths", "ids"))
def test_public_functions_refuse_bad_indices(row):
    case = Case(row)
    for name in set(case.index_names) - {"starts"}:
        good = case.inputs[name]
        for value in (-1, 10**6):
            case.inputs[name] = with_element(good, 1, value)
            with refused():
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
        with refused():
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
                with refused():
                    use(_saved_and_loaded(tampered))
    short = pattern._replace(offsets=pattern.offsets.clamp(max=pattern.nnz - 1))
    with pytest.raises(ValueError, match="the last entry to be"):
        _saved_and_loaded(SparseMatrix(short, None))
    for bad in out_of_range(s["ids"]):
        for use in (SelectedRows.to_dense, SelectedRows.merge, SelectedRows.to_torch):
            with refused():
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
    with pytest.raises(ValueError, match="scratch memory exceeds the limit"):
        sequence_conv(torch.empty(0, 2**28), torch.tensor([0]), weight)
