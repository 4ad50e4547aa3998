"""Random shapes, dtypes and layouts against the references; more with --hypothesis-profile=long."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.contract.case import Case, assert_identical
from tests.contract.sample import LARGE, Sample
from tests.contract.table import each_row
from tests.support import CHUNK, DEVICES, DTYPES, EMULATED


def _surrounded(x, shape):
    """Memory that spoils the result if a kernel reads between the elements of x."""
    return x.new_full(shape, torch.nan if x.is_floating_point() else -1)


# Each keeps the values, except "expanded", which repeats the first row without memory.
LAYOUTS = {
    "contiguous": lambda x: x,
    "misaligned": lambda x: _surrounded(x, [x.numel() + 1])[1:].view(x.shape).copy_(x),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "wider rows": lambda x: _surrounded(x, [*x.shape[:-1], x.shape[-1] + 3])[..., 3:].copy_(x),
    "every other row": lambda x: _surrounded(x, [2 * len(x), *x.shape[1:]])[::2].copy_(x),
    "every other element": lambda x: _surrounded(x, [*x.shape, 2])[..., 0].copy_(x),
    "expanded": lambda x: x[:1].expand(x.shape) if x.is_floating_point() else x,
}
layouts = st.sampled_from(list(LAYOUTS))

# Around the chunk sizes of both devices, so that one segment can dwarf the others.
lengths = (
    st.integers(0, 9)
    | st.integers(0, 2)
    | st.sampled_from([129, 128, CHUNK + 1, CHUNK, 2 * CHUNK + 80])
)
samples = st.builds(
    Sample,
    sizes=st.lists(lengths, max_size=7).map(tuple),
    width=st.sampled_from([3, 8, 0, 1, 2, 16, 17, 40, 64, 65, 136]),
    height=st.integers(1, 20),
    dtype=st.sampled_from(DTYPES),
    device=st.sampled_from(DEVICES),
    exact=st.just(True),
    seed=st.integers(0, 99),
)


def lay_out(case, draw):
    for name in case.index_names:
        case.inputs[name] = case.inputs[name].to(draw(st.sampled_from([torch.int64, torch.int32])))
    for name in case.index_names + case.operand_names:
        case.inputs[name] = LAYOUTS[draw(layouts, label=name)](case.inputs[name])


@each_row()
@given(sample=samples, data=st.data())
def test_matches_the_reference(row, sample, data):
    case = Case(row, sample)
    lay_out(case, data.draw)
    result = case()
    assert result.dtype == sample.dtype
    gradient = LAYOUTS[data.draw(layouts, label="gradient")](case.gradient_for(result))
    case.assert_matches(case.results(gradient=gradient), case.expected(gradient.cpu().double()))

    first = case.operands[0].contiguous().clone()
    if first.numel():
        places = st.integers(0, first.numel() - 1)
        specials = st.sampled_from([torch.nan, torch.inf, -torch.inf])
        for place, value in data.draw(st.dictionaries(places, specials, min_size=1)).items():
            first.view(-1)[place] = value
        case.inputs[case.operand_names[0]] = first
        case.assert_matches([case()], [case.reference()])


@each_row()
def test_empty_parts(row, device):
    for empty in ({"sizes": ()}, {"sizes": (0, 0)}, {"width": 0}, {"sizes": (0, 0), "height": 0}):
        if empty.get("height") == 0 and row.name in ("embedding_bag", "embedding_bag-max"):
            continue  # Its padding_idx needs a row to name.
        case = Case(row, device=device, dtype=torch.float32, exact=True, **empty)
        case.assert_matches(case.results(), case.expected())


@each_row(lambda row: row.takes_out)
def test_out_may_overlap_an_operand(row, device):
    case = Case(row, device=device, exact=True)
    expected = case.reference()
    for name, operand in zip(case.operand_names, case.operands):
        for shift, accumulate in ((0, False), (0, True), (5, False), (5, True)):
            memory = operand.new_ones(operand.numel() + expected.numel() + shift)
            case.inputs[name] = memory[: operand.numel()].view(operand.shape).copy_(operand)
            out = memory[shift : shift + expected.numel()].view(expected.shape)
            before = out.cpu() * accumulate
            case(out=out, accumulate=accumulate)
            case.assert_matches([out], [before + expected])
        case.inputs[name] = operand


@pytest.mark.skipif(EMULATED, reason="the emulator runs one thread at a time")
@each_row(lambda row: "cpu" not in row.library_on)
def test_bits_do_not_depend_on_the_run_or_the_thread_count(row, device, set_threads):
    runs = []
    for threads in (1, 2, 3):
        set_threads(threads)
        runs.append(Case(row, LARGE, device=device).results())
    for results in runs[1:]:
        assert_identical(results, runs[0])
