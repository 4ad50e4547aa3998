"""Makes an operator's autograd.Function from its `gradients` and `tangent`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from paddle_ops._core.schema import fields_getter
from paddle_ops._core.torch_private import has_dual_level, set_forward_mode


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
    blanks, answers = dict.fromkeys(operands), (*operands, None)
    # The other tensors stay in the call, and are saved only so that torch notices a change to them.
    others = [path for path in cls.schema.tensor_paths if path not in operands]

    @cache
    def plan(flags: tuple[bool, ...]) -> tuple[Any, ...]:
        needs = frozenset(name for name, flag in zip(operands, flags) if flag)
        names = [name for name in operands if name not in set(cls.forgotten(needs))]
        return needs, names, fields_getter([*names, *others])

    def forward(ctx: Any, *given: Any) -> Any:
        call, run = given[-1]
        result = run(call)
        kept = ((result,) if count == 1 else [result[i] for i in keeps]) if keeps else ()
        if count > differentiable:
            ctx.mark_non_differentiable(*result[differentiable:])
        if has_dual_level():
            ctx.save_for_forward(*given[:-1], *kept)
        needs, names, saved_of = plan(ctx.needs_input_grad)
        ctx.save_for_backward(*saved_of(call), *kept)
        rows = (given[1] if given[0] is None else given[0]).shape[0]
        ctx.call = call.__dict__ | blanks, names, needs, rows
        ctx.set_materialize_grads(False)
        return result

    def restore(fields: dict[str, Any], names: Sequence[str], tensors: Sequence[Any]) -> Any:
        call = object.__new__(cls)
        call.__dict__ = fields | dict(zip(names, tensors)) if names else fields
        return call

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(answers)
        (fields, names, needs, rows), tensors = ctx.call, ctx.saved_tensors
        saved = Saved(needs, tensors[-len(keeps) :] if keeps else (), rows)
        grad = grads[0] if differentiable == 1 else grads[:differentiable]
        found = restore(fields, names, tensors).gradients(grad, saved)
        return tuple([found[name] if name in needs else None for name in answers])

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
    return type(cls.__name__, (base,), {rule.__name__: staticmethod(rule) for rule in rules})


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
