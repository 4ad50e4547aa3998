"""Writes what a release stores into an archive, which every later release must open.

    python -m tests.stored.record tests/stored/release_<name>.zip

Run it on the release itself. A new release adds an archive and replaces none.
"""

import io
import sys
import zipfile
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from paddle_ops import SelectedRows, SparseMatrix, nn, optim
from tests.contract.case import Case
from tests.contract.table import ROWS

X, OFFSETS = torch.arange(12.0).view(4, 3) / 8, torch.tensor([0, 1, 4])
IDS = torch.tensor([[0, 4, 4], [1, 0, 3]])


def containers():
    values = torch.tensor([1.0, 2.0, 4.0])
    return {
        "csr": SparseMatrix.csr([0, 2, 3], [2, 0, 1], values, (2, 3)),
        "csc_pattern": SparseMatrix.csc([0, 1, 1, 3], [1, 1, 0], None, (2, 3)),
        "coo": SparseMatrix.coo([1, 0, 1], [0, 2, 0], values, (2, 3)),
        "rows": SelectedRows(torch.tensor([3, 0, 3]), values[:, None], 5),
    }


def new_layers():
    """Each layer, with its arguments."""
    return {
        "projection": (nn.ContextProjection(3, 3, trainable_padding=True), (X, OFFSETS)),
        "encoding": (nn.AddPositionEncoding(0.5, 2.0, interleaved=True), (X[:, :2], OFFSETS)),
        "pool": (nn.SequencePool("sqrt", 1.5), (X, OFFSETS)),
        "conv": (nn.SequenceConv(3, 2, 3, trainable_padding=True), (X, OFFSETS)),
        "row_conv": (nn.RowConv(3, 2, -1), (X, OFFSETS)),
        "linear": (nn.SparseLinear(containers()["csr"]), (X,)),
        "ordered_linear": (nn.SparseLinear(containers()["coo"], bias=False), (X,)),
        "bag": (nn.EmbeddingBag(5, 2, padding_idx=1), (IDS,)),
    }


def trained_once(layer, arguments):
    """The layer's result, and the gradients of its parameters and of a floating-point input."""
    first, *others = arguments
    first = first.clone().requires_grad_(first.is_floating_point())
    result = layer(first, *others)
    leaves = [x for x in (first, *layer.parameters()) if x.requires_grad]
    return [result.detach(), *torch.autograd.grad(result.sin().sum(), leaves)]


OPTIMIZERS = {
    "sgd": (partial(optim.SGD, lr=0.1), torch.float32),
    "momentum": (partial(optim.SGD, lr=0.1, momentum=0.9, lazy=True), torch.float32),
    "rounded_sgd": (partial(optim.SGD, lr=0.1, stochastic_rounding=True), torch.bfloat16),
    "adagrad": (partial(optim.Adagrad, lr=0.1), torch.float32),
    "rowwise": (partial(optim.Adagrad, lr=0.1, rowwise=True), torch.float32),
    "adam": (partial(optim.Adam, lr=0.1), torch.float16),
    "adamw": (partial(optim.AdamW, lr=0.1, stochastic_rounding=True, seed=3), torch.bfloat16),
}


def new_model(dtype):
    bag = nn.EmbeddingBag(5, 3, mode="sum", sparse=True)
    return torch.nn.Sequential(bag, nn.SparseLinear(containers()["coo"])).to(dtype)


def take_steps(model, optimizer):
    for ids in (IDS, IDS[:, :1]):
        optimizer.zero_grad()
        model(ids).sum().backward()
        optimizer.step()


def _copied(model):
    return {key: x.clone() for key, x in model.state_dict().items()}


def _saved(x, save=torch.save):
    file = io.BytesIO()
    save(x, file)
    return file.getvalue()


def _layer_files():
    for name, (layer, arguments) in new_layers().items():
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter)
        results = trained_once(layer, arguments)
        yield f"layers/{name}.pt", _saved({"state": layer.state_dict(), "results": results})
        yield f"modules/{name}.pt", _saved(layer)


def _optimizer_files():
    for name, (make, dtype) in OPTIMIZERS.items():
        model = new_model(dtype)
        optimizer = make(model.parameters())
        take_steps(model, optimizer)
        yield f"checkpoints/{name}.pt", _saved([model.state_dict(), optimizer.state_dict()])
        yield f"optimizers/{name}.pt", _saved([model, optimizer])
        take_steps(model, optimizer)
        yield f"resumed/{name}.pt", _saved(_copied(model))


class _Forward(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        layers = {n: x for n, x in case.inputs.items() if isinstance(x, torch.nn.Module)}
        self.run, self.layers = case.run, torch.nn.ModuleDict(layers)

    def forward(self, inputs):
        return self.run(**inputs, **self.layers)


def _program_files():
    """Each row of the contract table, and its backward pass, which has operators of its own."""
    for row in ROWS:
        case = Case(row)
        model = _Forward(case)
        inputs = {name: x for name, x in case.inputs.items() if name not in model.layers}
        programs = {row.name: (model, (inputs,))}
        if "compile" not in row.refuses and not row.waits:
            traced = make_fx(lambda *xs, case=case: case.results(leaves=xs), pre_dispatch=False)
            gradient = case.gradient_for(case())
            case.gradient_for = lambda _, gradient=gradient: gradient
            programs[f"{row.name}-backward"] = traced(*case.leaves()), case.operands
        for name, (module, arguments) in programs.items():
            program = torch.export.export(module, arguments)
            program.example_inputs = None
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It names the recording machine's folders.
            results = program.module()(*arguments)
            results = list(results) if isinstance(results, list) else results
            yield f"programs/{name}.pt2", _saved(program, torch.export.save)
            yield f"programs/{name}.pt", _saved([arguments, results])


def main(path):
    torch.manual_seed(0)
    files = [("containers.pt", _saved(containers()))]
    files += [*_layer_files(), *_optimizer_files(), *_program_files()]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files:
            archive.writestr(name, data)


if __name__ == "__main__":
    main(sys.argv[1])
