"""What only a real GPU can show: streams, graphs, host syncs, assertions and huge results."""

import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from paddle_ops import SelectedRows, sequence_pool
from tests.contract.case import Case, assert_identical
from tests.contract.sample import LARGE
from tests.contract.table import BY_NAME, each_row
from tests.optim.cases import SETTINGS, ours, parameter, set_rows

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

SAMPLE = replace(LARGE, device="cuda")
SAME_SHAPES = replace(SAMPLE, sizes=SAMPLE.sizes[::-1], seed=1)
HUGE_TOTAL = 2**23 + 2048  # At width 256, the last sequences lie beyond element 2^31.


@pytest.fixture(autouse=True)
def _stock_algorithms():
    """The deterministic variants of torch's own operators may sync, and are not under test."""
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def no_sync():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The mode announces that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def warmed_up(row):
    """A case whose pattern is new, with its gradient and results. Kernels are loaded by then."""
    case = Case(row, replace(SAMPLE))
    expected = Case(row, replace(SAMPLE)).results()
    gradient = case.gradient_for(expected[0])
    torch.cuda.synchronize()
    return case, gradient, expected


@each_row()
def test_work_goes_to_the_current_stream(row):
    """The stream fills the inputs after a delay, so a kernel on another one reads zeros."""
    case, gradient, expected = warmed_up(row)
    late = [*case.operands, gradient]
    contents = [x.clone() for x in late]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case.results(gradient=gradient)  # The allocator then needs no new memory, which can sync.
        for x in late:
            x.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        for x, content in zip(late, contents):
            x.copy_(content)
        results = case.results(gradient=gradient)
    stream.synchronize()
    assert_identical(results, expected)


@each_row(lambda row: row.takes("csr", "coo"))
def test_a_transpose_built_on_one_stream_serves_another(row):
    case, gradient, expected = warmed_up(row)
    results = []
    for delay in (100_000_000, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(case.results(gradient=gradient))
    torch.cuda.synchronize()
    for on_one_stream in results:
        assert_identical(on_one_stream, expected)


@each_row(lambda row: not row.waits)
@pytest.mark.parametrize("pattern", ["new", "used"])
def test_graph_replay_follows_new_values_and_offsets(row, pattern):
    case, gradient, expected = warmed_up(row)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):  # Libraries set up their workspaces per stream.
        (case if pattern == "used" else Case(row, replace(SAMPLE))).results(gradient=gradient)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        captured = case.results(gradient=gradient)
    assert_identical(case.results(gradient=gradient), expected)  # Capture cached nothing unbuilt.
    graph.replay()
    assert_identical(captured, expected)

    other = Case(row, SAME_SHAPES)
    for name in case.operand_names + case.index_names:
        case.inputs[name].copy_(other.inputs[name])
    graph.replay()
    assert_identical(captured, case.results(gradient=gradient))


@each_row(lambda row: not row.waits)
def test_no_host_sync(row):
    case, gradient, expected = warmed_up(row)
    with no_sync():
        results = case.results(gradient=gradient)
    assert_identical(results, expected)


def waits_for_the_gpu(prepare):
    """Whether the call that `prepare` returns outlasts earlier work on its stream.

    Unlike `no_sync`, this also sees the waits of our own library.
    """
    prepare()()  # Loading a kernel and growing the allocator's pool can both wait.
    for cycles in (100_000_000, 2_000_000_000):  # A busy host may need the longer delay.
        call = prepare()
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        # Not the stream itself, which is busy again if the call launches anything after a wait.
        delay = torch.cuda.current_stream().record_event()
        call()
        if not delay.query():
            return False
    return True


@each_row()
def test_only_the_declared_calls_wait(row):
    def prepare():
        case, gradient, _ = warmed_up(row)
        return lambda: case.results(gradient=gradient)

    assert waits_for_the_gpu(prepare) == row.waits


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize(
    ("setting", "dtype", "options"),
    [
        *((setting, torch.float32, {}) for setting in SETTINGS),
        ("adagrad", torch.float32, {"rowwise": True}),
        ("adam", torch.bfloat16, {"stochastic_rounding": True}),
    ],
)
def test_optimizer_steps_do_not_wait(setting, dtype, options, lazy):
    def prepare():
        table = parameter(50, 8, dtype=dtype, device="cuda")
        optimizer = ours(setting, [table], lazy=lazy, **options)
        set_rows(table, [7, 0, 49, *[3] * 300])
        return lambda: (optimizer.step(), optimizer.step())  # The first also creates the state.

    assert not waits_for_the_gpu(prepare)


@each_row(lambda row: row.takes("offsets", "lengths") and not row.name.startswith("SparseMatrix"))
def test_offsets_may_stay_on_the_cpu(row):
    case, gradient, expected = warmed_up(row)
    name = "offsets" if row.takes("offsets") else "lengths"
    case.inputs[name] = case.inputs[name].cpu()
    assert_identical(case.results(gradient=gradient), expected)
    if not row.waits or row.name.endswith("no_total"):
        with no_sync():
            case.results(gradient=gradient)
    case.inputs[name][1] = -1
    with pytest.raises(ValueError, match=rf"{name}\[1\] is -1"):
        case()
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_pinned", [False, True])
def test_offsets_on_the_cpu_cost_no_wait_and_may_change_after_the_call(is_pinned):
    x, offsets, results = torch.ones(6, 4, device="cuda"), torch.tensor([0, 2, 6]), []

    def prepare():
        given = offsets.pin_memory() if is_pinned else offsets.clone()
        return lambda: (results.append(sequence_pool(x, given)), given.zero_())

    assert not waits_for_the_gpu(prepare)
    assert results[-1][:, 0].tolist() == [2, 4]


def test_capture_refuses_offsets_on_the_cpu():
    x = torch.ones(6, 4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = 2 * x
        with pytest.raises(RuntimeError, match="offsets is on the CPU during CUDA graph capture"):
            sequence_pool(doubled, torch.tensor([0, 2, 6]))


def spoilt(row_name, name):
    case = Case(BY_NAME[row_name], device="cuda")
    case.inputs[name][1] = 10**6
    return case


@pytest.mark.parametrize(
    ("row_name", "name", "error"),
    [
        ("SparseMatrix-csc", "offsets", ValueError),
        ("SparseMatrix-csc", "ids", IndexError),
        ("SparseMatrix-coo", "shuffled", IndexError),
        ("SelectedRows-merge", "ids", IndexError),
        ("sequence_pad-no_length", "offsets", ValueError),
    ],
)
def test_bad_indices_raise_where_the_host_waits(row_name, name, error):
    with pytest.raises(error, match=r"\[1\] is 1000000"):
        spoilt(row_name, name)()
    torch.cuda.synchronize()  # The device is still usable.


def in_a_new_process(statement):
    """A failed assertion or capture can leave CUDA unusable."""
    script = f"from {__name__} import *\n{statement}\ntorch.cuda.synchronize()"
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=300
    )


def fails_in_a_new_process(statement):
    """Returns what it printed."""
    done = in_a_new_process(statement)
    assert done.returncode != 0
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("row_name", "name", "cause"),
    [
        ("context_projection", "offsets", "offsets must"),
        ("sequence_pool-sqrt", "offsets", "offsets must"),
        ("EmbeddingBag", "ids", "an index is out of range"),
        ("SelectedRows-arithmetic", "ids", "an index is out of range"),
    ],
)
def test_bad_indices_elsewhere_hit_an_assertion_that_names_the_cause(row_name, name, cause):
    output = fails_in_a_new_process(f"spoilt({row_name!r}, {name!r})()")
    assert f"paddle_ops: {cause}" in output and "illegal memory access" not in output


def multiply_with_a_bad_index(row_name):
    case = Case(BY_NAME[row_name], replace(SAMPLE))
    case.inputs["csr"].pattern.indices[13] = 2**31 - 1
    case()


@pytest.mark.parametrize("row_name", ["matmul-operator", "sampled_matmul"])
def test_no_lane_follows_the_bad_index_of_another(row_name):
    output = fails_in_a_new_process(f"multiply_with_a_bad_index({row_name!r})")
    assert "paddle_ops: an index is out of range" in output
    assert "illegal memory access" not in output


def capture(row_name):
    case, gradient, _ = warmed_up(BY_NAME[row_name])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.results(gradient=gradient)


@each_row(lambda row: row.waits)
def test_capture_refuses_what_waits(row):
    output = fails_in_a_new_process(f"capture({row.name!r})")
    assert "when stream is capturing" in output or "during CUDA graph capture" in output


def merge_after_a_refused_capture():
    rows = SelectedRows(torch.tensor([2, 0, 2]).cuda(), torch.ones(3, 1).cuda(), 3)
    rows.merge()
    # Ending the spoilt capture raises too.
    with (
        suppress(RuntimeError),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError) as refusal,
    ):
        rows.merge()
    assert "paddle_ops: CUDA error" in str(refusal.value)
    assert rows.merge().values.tolist() == [[1], [2]]


def test_a_cuda_error_is_not_reported_again_by_the_next_call():
    done = in_a_new_process("merge_after_a_refused_capture()")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "row_name",
    [
        "context_projection",
        "context_projection_backward_data",
        "AddPositionEncoding",
        "sequence_conv",
        "row_conv",
        "sequence_pool-max",
        "sequence_pool-sqrt",
        "sequence_softmax",
        "sequence_reverse",
        "sequence_pad-no_length",
    ],
)
def test_results_of_more_than_2_to_the_31_elements(row_name):
    """A batch that repeats a small one must repeat its result and its input's gradient."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    sizes = {"sizes": (1000, 1048), "width": 256, "height": 256}
    case = Case(BY_NAME[row_name], SAMPLE, dtype=torch.bfloat16, exact=True, **sizes)
    expected, copies = case.expected()[:2], HUGE_TOTAL // case.sample.total

    def repeated(x):
        return x.repeat(copies, *[1] * (x.dim() - 1))

    gradient = repeated(case.gradient_for(expected[0]).to(case.operands[0]))
    leaf = repeated(case.operands[0]).requires_grad_()
    case.inputs["offsets"] = replace(case.sample, sizes=case.sample.sizes * copies)["offsets"]
    results = case.results(gradient=gradient, leaves=[leaf])
    for part in (0, copies // 2, copies - 1):
        case.assert_matches([x.unflatten(0, (copies, -1))[part] for x in results], expected)
