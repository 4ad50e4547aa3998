"""Records the calls to torch.ops.paddle_ops that the table makes."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paddle_ops._core.operator import OPERATORS
from tests.contract.case import Case
from tests.contract.table import ROWS


def copied(args):
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in args]


class Recorder(TorchDispatchMode):
    """Keeps one call for each operator and set of optional tensors that it is given."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "paddle_ops":
            name = func.overloadpacket.__name__
            self.calls.setdefault((name, tuple(x is None for x in args)), copied(args))
            if name in OPERATORS:
                with self:  # Also sees the entries that the operator calls.
                    return OPERATORS[name].schema.unflatten(args).run()
        return func(*args, **(kwargs or {}))

    def by_name(self):
        calls = {}
        for (name, _), args in self.calls.items():
            calls.setdefault(name, []).append(args)
        return calls


@cache
def recorded_calls():
    """For each name, the lists of arguments that it got, forward and backward."""
    cases = [Case(row) for row in ROWS]
    with Recorder() as recorder:
        for case in cases:
            case.results()
            leaves = case.leaves()  # A graph of the gradients has operators of its own.
            torch.autograd.grad(case(*leaves).sum(), leaves, create_graph=True)
    return recorder.by_name()
