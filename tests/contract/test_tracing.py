"""torch.compile, torch.export and meta tensors."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call

from paddle_ops import SparseMatrix, matmul, sequence_unpad
from paddle_ops.nn import RowConv, SequenceConv, SparseLinear
from tests.contract.case import Case
from tests.contract.table import FAMILIES, ROWS, each_row
from tests.support import exact

pytestmark = pytest.mark.wiring

# No size equals another or is below 2, since torch would specialise on that.
BATCHES = [(3, 0, 6, 1, 9), (2, 11, 0, 0, 4, 1, 3, 3, 2, 1), (9, 3, 1, 0, 6), (1100, 1, 2)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_row()
def test_one_graph_serves_every_batch(row, device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(row.run, backend=backend, fullgraph=True, dynamic=True)
    counts = []  # The first call may compile twice, when Dynamo restarts to specialise a float.
    with row.expecting("compile"):
        for seed, sizes in enumerate(BATCHES):
            case = Case(row, sizes=sizes, device=device, seed=seed)
            case.run = compiled
            case.assert_matches(case.results(), case.expected())
            counts.append(backend.frame_count)
        assert counts[0] > 0 and counts == counts[:1] * len(BATCHES)


@each_row(lambda row: "compile" in row.refuses)
def test_what_no_graph_can_hold_runs_after_a_graph_break(row, device):
    case = Case(row, device=device)
    case.run = torch.compile(row.run, backend="aot_eager")
    case.assert_matches(case.results(), case.expected())


@each_row()
def test_compiled_autograd(row, device):
    """The backward pass of an eager call, traced by itself."""
    case = Case(row, device=device)
    leaves = case.leaves()
    result = case(*leaves)
    backend = CompileCounterWithBackend("aot_eager")
    with compiled_autograd._enable(torch.compile(backend=backend)):
        result.backward(case.gradient_for(result))
    assert backend.frame_count > 0
    case.assert_matches([result, *(x.grad for x in leaves)], case.expected())


def run_together(rows, compiler, **sample):
    """Yields each case with its results, from one compiled function."""
    cases = [Case(row, **sample) for row in rows if "compile" not in row.refuses]
    runs, leaves = [case.run for case in cases], [case.leaves() for case in cases]
    together = compiler(lambda inputs: [run(**kwargs) for run, kwargs in zip(runs, inputs)])
    results = together([case.arguments(*xs) for case, xs in zip(cases, leaves)])
    torch.autograd.backward(results, [case.gradient_for(y) for case, y in zip(cases, results)])
    for case, result, xs in zip(cases, results, leaves):
        yield case, [result, *(x.grad for x in xs)]


@pytest.mark.parametrize("rows", [pytest.param(x, id=name) for name, x in FAMILIES.items() if x])
def test_inductor(rows, device):
    compiler = partial(torch.compile, backend="inductor", fullgraph=True)
    for case, results in run_together(rows, compiler, device=device, dtype=torch.float32):
        case.assert_matches(results, case.expected())


def test_compiled_autocast(device):
    def compiler(function):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        return torch.autocast(device, torch.bfloat16)(compiled)

    rows = [row for row in ROWS if row.is_layer and row.lowered]
    for case, results in run_together(rows, compiler, device=device, dtype=torch.float32):
        assert results[0].dtype == torch.bfloat16
        case.assert_matches(results, case.expected(), torch.bfloat16)


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.run = case.run
        self.layers = torch.nn.ModuleDict(
            {name: x for name, x in case.inputs.items() if isinstance(x, torch.nn.Module)}
        )

    def inputs_of(self, case):
        return {name: x for name, x in case.inputs.items() if name not in self.layers}

    def forward(self, inputs):
        return self.run(**inputs, **self.layers)


RUN_SAVED_PROGRAMS = """
import pathlib, sys, torch, paddle_ops
for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
    result = torch.export.load(path).module()(torch.load(path.with_suffix(".inputs")))
    torch.save(result.detach(), path.with_suffix(".result"))
"""


def test_exported_programs_run_other_batches_in_a_new_process(device, tmp_path):
    unseen = {}
    for row in ROWS:
        first, second, _, last = (Case(row, sizes=sizes, device=device) for sizes in BATCHES)
        model, shapes = Model(first), torch.export.AdditionalInputs()
        shapes.add((model.inputs_of(first),))
        shapes.add((model.inputs_of(second),))
        with row.expecting("export"):
            program = torch.export.export(model, (model.inputs_of(first),), dynamic_shapes=shapes)
            torch.export.save(program, tmp_path / f"{row.name}.pt2")
            torch.save(model.inputs_of(last), tmp_path / f"{row.name}.inputs")
            unseen[row.name] = last
    subprocess.run([sys.executable, "-c", RUN_SAVED_PROGRAMS, tmp_path], check=True, timeout=600)
    for name, case in unseen.items():
        case.assert_matches([torch.load(tmp_path / f"{name}.result")], [case.reference()])


@each_row()
def test_meta_tensors_give_shapes(row):
    expected = Case(row).results()
    with row.expecting("meta"):
        for got, wanted in zip(Case(row, device="meta").results(), expected, strict=True):
            assert got.is_meta and (got.shape, got.dtype) == (wanted.shape, wanted.dtype)


@each_row()
def test_meta_tensors_give_argument_errors(row):
    def message(device, name, spoil):
        case = Case(row, device=device)
        case.inputs[name] = spoil(case.inputs[name])
        with pytest.raises((TypeError, ValueError)) as error:
            case()
        return str(error.value)

    case = Case(row)
    operands = case.operand_names[:1] if row.is_layer else case.operand_names  # Not parameters.
    for name in ([] if row.only_moves else operands) + case.index_names:
        for spoil in (lambda x: x.to(torch.complex64), lambda x: x[None, None, ..., None]):
            assert message("meta", name, spoil) == message("cpu", name, spoil)


def test_a_layer_with_one_tensor_left_on_meta_is_refused():
    # A kernel does nothing on meta tensors, which would leave a real result uninitialised.
    x, offsets = torch.ones(3, 4), torch.tensor([0, 1, 3])
    weight = SparseMatrix.coo([1, 0], [3, 2], None, (2, 4))
    for layer, inputs, names in [
        (SparseLinear(weight), (x,), ["values", "bias", "indptr", "indices", "order"]),
        (RowConv(4, 3), (x, offsets), ["weight", "bias"]),
        (SequenceConv(4, 5, 3), (x, offsets), ["weight", "bias"]),
    ]:
        for name in names:
            with pytest.raises(ValueError, match="meta"):
                functional_call(layer, {name: getattr(layer, name).to("meta")}, inputs)


@pytest.mark.parametrize("make_layer", [partial(RowConv, 4, 3), partial(SequenceConv, 4, 5, 3)])
def test_a_bias_gradient_compiles_when_the_row_count_depends_on_data(make_layer, device):
    layer = make_layer(bias=True).to(device)
    padded, lengths = torch.randn(3, 5, 4, device=device), torch.tensor([2, 0, 5], device=device)

    def loss(padded, lengths):
        return layer(*sequence_unpad(padded, lengths)).sum()

    torch.compile(loss, backend="aot_eager", fullgraph=True)(padded, lengths).backward()
    assert layer.bias.grad.eq(7).all()


@pytest.mark.parametrize(
    "product", [lambda layer, x: layer(x), lambda layer, x: matmul(x, layer.weight)]
)
def test_dense_times_sparse_compiles_when_the_batch_depends_on_data(product, device):
    layer = SparseLinear(SparseMatrix.from_dense(exact(4, 4, device=device)))
    x = exact(6, 4, device=device).requires_grad_()

    def routed(x, chosen):
        return product(layer, x[chosen])

    compiled = torch.compile(routed, backend="aot_eager", fullgraph=True)
    for count in (0, 1, 5):
        chosen, results = torch.arange(6, device=device) < count, []
        for out in (compiled(x, chosen), routed(x, chosen)):
            results.append([out, *torch.autograd.grad(out.square().sum(), [x, layer.values])])
        torch.testing.assert_close(*results, rtol=0, atol=0)
