"""Makes an operator's autograd.Function from its `gradients` and `tangent`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from paddle_ops._core.schema import fields_getter
from paddle_ops._core.torch_private import call_backward_directly, has_dual_level, set_forward_mode

_new = object.__new__


@dataclass(slots=True)
class Saved:
    """What `gradients` knows of the forward call, beside its fields."""

    needs: frozenset[str]  # The operands whose gradients are wanted.
    results: Sequence[Tensor]  # Those that `keeps` names.
    rows: int  # The first operand's length, which is known even if the operand was not saved.


def function_of(cls: Any, base: type) -> Any:
    """Its `apply` takes the operands, then a pair of the call and what to run that with.

    torch spends time on every argument of a Function, which is why the rest come as one.
    """
    operands, keeps = cls.operands, cls.keeps
    differentiable, count = cls.differentiable_results, cls.result_count
    blanks = dict.fromkeys(operands)
    # The other tensors stay in the call, and are saved only so that torch notices a change to them.
    others = [path for path in cls.schema.tensor_paths if path not in operands]

    plans: dict[tuple[bool, ...], tuple[Any, ...]] = {}

    def plan(flags: tuple[bool, ...]) -> tuple[Any, ...]:
        needs = frozenset(name for name, flag in zip(operands, flags) if flag)
        names = [name for name in operands if name not in set(cls.forgotten(needs))]
        # One gradient for each argument of `apply`; None is no name, and finds none.
        answers = [name if name in needs else None for name in (*operands, None)]
        return plans.setdefault(flags, (fields_getter([*names, *others]), needs, names, answers))

    def forward(ctx: Any, *given: Any) -> Any:
        call, run = given[-1]
        result = run(call)
        flags = ctx.needs_input_grad
        layout = plans.get(flags) or plan(flags)
        kept = ((result,) if count == 1 else tuple([result[i] for i in keeps])) if keeps else ()
        ctx.to_save = layout[0](call) + kept  # As `save_for_backward` does.
        ctx.materialize_grads = False
        if count > differentiable:
            ctx.mark_non_differentiable(*result[differentiable:])
        if has_dual_level():
            ctx.save_for_forward(*given[:-1], *kept)
        first = given[1] if given[0] is None else given[0]
        ctx.call = {**call.__dict__, **blanks}, layout, first.shape[0]
        return result

    def restore(fields: dict[str, Any], names: Sequence[str], tensors: Sequence[Any]) -> Any:
        call = _new(cls)
        call.__dict__ = fields = fields.copy()
        for i, name in enumerate(names):
            fields[name] = tensors[i]
        return call

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (fields, (_, needs, names, answers), rows), tensors = ctx.call, ctx.saved_tensors
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(answers)
        saved = Saved(needs, tensors[-len(keeps) :] if keeps else (), rows)
        grad = grads[0] if differentiable == 1 else grads[:differentiable]
        return tuple(map(restore(fields, names, tensors).gradients(grad, saved).get, answers))

    def jvp(ctx: Any, *tangents: Any) -> Any:
        # torch turns forward mode off here, which would silently drop the outer tangents of
        # jvp(jvp(f)). Like built-in formulas, work on primals with it turned on.
        with set_forward_mode(True):
            primals = [
                forward_ad.unpack_dual(x).primal if x is not None and x.is_floating_point() else x
                for x in ctx.saved_tensors
            ]
            call, kept = restore(ctx.call[0], operands, primals), primals[len(operands) :]
            given = {name: x for name, x in zip(operands, tangents) if x is not None}
            tangent = call.tangent(given, kept)
        found = (tangent,) if differentiable == 1 else tangent
        return tangent if count == 1 else (*found, *(None,) * (count - differentiable))

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    function = type(cls.__name__, (base,), {rule.__name__: staticmethod(rule) for rule in rules})
    call_backward_directly(function)
    return function


def linear_tangent(call: Any, tangents: dict[str, Tensor]) -> Any:
    """The sum, over the groups of `linear_in`, of the call with tangents in that group's place."""
    total = None
    for group in call.linear_in:
        if not any(name in tangents for name in group):
            continue
        changes = dict(call.constants)
        for name in group:
            given = getattr(call, name)
            is_zero = name not in tangents and given is not None
            changes[name] = torch.zeros_like(given) if is_zero else tangents.get(name)
        term = call.but(**changes).apply()
        total = term if total is None else total + term
    return total
