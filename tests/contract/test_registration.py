"""The table is complete, and every operator is registered as torch expects."""

import inspect

import pytest
import torch

import paddle_ops
from paddle_ops._core.operator import OPERATORS
from paddle_ops.nn import models
from tests.contract.case import Case
from tests.contract.recording import Recorder, recorded_calls
from tests.contract.table import BY_NAME, ROWS

pytestmark = pytest.mark.wiring


def test_every_public_name_has_a_row():
    functions = {n for n in paddle_ops.__all__ if not inspect.ismodule(getattr(paddle_ops, n))}
    # Those that convert whole models are no operators, and tests/models covers them.
    public = functions - {"describe_build", *models.__all__} | set(paddle_ops.nn.__all__)
    assert {name.partition("-")[0] for name in BY_NAME} == public
    assert len(BY_NAME) == len(ROWS)


def test_every_registered_operator_is_reached_by_a_row():
    assert set(OPERATORS) - set(recorded_calls()) == set()


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, device):
    def prepared(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.to(device, copy=True).requires_grad_(x.is_floating_point())

    first, *others = (tuple(map(prepared, args)) for args in recorded_calls()[name])
    torch.library.opcheck(OPERATORS[name].op, first)
    without_tracing = ("test_schema", "test_autograd_registration", "test_faketensor")
    for args in others:
        torch.library.opcheck(OPERATORS[name].op, args, test_utils=without_tracing)


def test_a_call_that_never_waits_can_stay_in_inductors_cuda_graphs():
    """A tag holds for all calls of an operator, so one that can be told to wait must have it."""
    for row in ROWS:
        if not row.waits:
            case = Case(row)
            with Recorder() as recorder:
                case()
            for name in recorder.by_name().keys() & OPERATORS.keys():
                is_tagged = torch.Tag.cudagraph_unsafe in OPERATORS[name].op.tags
                assert is_tagged == ("waits" in OPERATORS[name].schema.fields), (row.name, name)
