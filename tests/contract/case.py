"""What a row of the table declares, and a row bound to a sample."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import pytest
import torch

from tests.contract.sample import OPERAND_SHAPES, Sample
from tests.support import assert_rounded_once

BOTH = ("cpu", "cuda")


def input_names(function):
    return function.__code__.co_varnames[: function.__code__.co_argcount]


@dataclass(frozen=True)
class Row:
    """One use of an operator. The functions' parameter names pick their inputs from a `Sample`."""

    name: str  # The public name, then any variant after a dash.
    run: Callable  # Returns one tensor. With `**out`, it also takes out= and accumulate=.
    reference: Callable
    flops: Callable = lambda: 0
    lowered: bool = False  # Whether autocast runs it in low precision.
    rounds: bool = False  # Whether steps before the last one round, even on exact samples.
    library_on: tuple[str, ...] = ()  # The devices on which torch does some of its sums.
    waits: bool = False  # Whether it syncs with the host on CUDA, and so cannot be captured.
    only_moves: bool = False  # Whether its operands may have any dtype and trailing shape.
    least_width: int = 0
    refuses: Mapping[str, str] = field(default_factory=dict)  # For each exemption, the message.

    def takes(self, *names):
        return any(name in input_names(self.run) for name in names)

    @property
    def is_layer(self):
        return any(name.endswith("_layer") for name in input_names(self.run))

    @property
    def takes_out(self):
        return inspect.getfullargspec(self.run).varkw is not None

    def expecting(self, check):
        """Wraps a check. An exempt row must fail it, with the declared message."""
        if check not in self.refuses:
            return nullcontext()
        return pytest.raises((RuntimeError, TypeError, ValueError), match=self.refuses[check])


class Case:
    """A row as a function of its floating-point operands."""

    def __init__(self, row, sample=None, **changes):
        sample = replace(sample or Sample(), **changes) if changes else sample or Sample()
        if sample.width < row.least_width:
            sample = replace(sample, width=row.least_width)
        self.row, self.sample, self.run = row, sample, row.run
        self.inputs = {name: sample[name] for name in input_names(row.run)}
        self.operand_names = [name for name in self.inputs if name in OPERAND_SHAPES]
        self.index_names = [
            name
            for name, x in self.inputs.items()
            if isinstance(x, torch.Tensor) and name not in OPERAND_SHAPES
        ]

    @property
    def operands(self):
        return tuple(self.inputs[name] for name in self.operand_names)

    def leaves(self):
        return tuple(x.detach().requires_grad_() for x in self.operands)

    def arguments(self, *operands):
        return self.inputs | dict(zip(self.operand_names, operands))

    def __call__(self, *operands, **out):
        return self.run(**self.arguments(*operands), **out)

    def evaluate(self, function, *operands):
        """Calls one of the row's other functions, with indices on the CPU."""
        given = dict(zip(self.operand_names, operands))
        names = input_names(function)
        return function(*(given[n] if n in given else getattr(self.sample, n) for n in names))

    def wide_operands(self):
        return tuple(x.detach().cpu().double() for x in self.operands)

    def reference(self, *operands):
        return self.evaluate(self.row.reference, *(operands or self.wide_operands()))

    def gradient_for(self, result):
        return self.sample.floats("gradient", result.shape).to(result)

    def results(self, function=None, gradient=None, leaves=None):
        """The result, then each operand's gradient. `gradient` is the result's."""
        leaves = leaves or self.leaves()
        result = (function or self)(*leaves)
        gradient = self.gradient_for(result) if gradient is None else gradient
        return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]

    def expected(self, gradient=None):
        leaves = [x.requires_grad_() for x in self.wide_operands()]
        return self.results(self.reference, gradient, leaves)

    def assert_matches(self, actual, expected, precision=None):
        """Compares lists of results with the reference's: exactly, wherever that is promised."""
        rounds = self.row.rounds or self.sample.device in self.row.library_on
        for got, wanted in zip(actual, expected, strict=True):
            got, wanted = got.detach().to_dense().cpu(), wanted.detach()
            if self.sample.exact and not rounds and precision is None:
                assert_rounded_once(got, wanted)
                continue
            dtype = precision or got.dtype
            tolerance = 4 * torch.finfo(dtype).eps + (1e-11 if dtype == torch.float64 else 5e-6)
            scale = max(1.0, wanted.nan_to_num(0, 0, 0).abs().max().item()) if wanted.numel() else 1
            torch.testing.assert_close(
                got.double(), wanted, rtol=0, atol=tolerance * scale, equal_nan=True
            )


def assert_identical(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
