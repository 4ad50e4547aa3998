"""The autograd.Function that every operator derives from."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad


class Saved(NamedTuple):
    """What `gradients` knows of the forward call."""

    args: list[Any]  # Operands that no wanted gradient depends on are None.
    needs: tuple[bool, ...]
    kept: Any  # The output that `keeps_output` names.
    rows: int  # The first operand's length, which is known even if the operand was not saved.


class Function(torch.autograd.Function):
    """Describes one operator: its schema, result, kernel call and derivatives.

    `Operator` turns a subclass into a registered operator and a callable.
    """

    schema: ClassVar[str]
    # The differentiable arguments, which come first, in groups. With the others fixed, the result
    # is linear in each group: that gives `tangent`, and tells which operands backward can forget.
    linear_in: ClassVar[tuple[tuple[int, ...], ...]] = ()
    # Arguments that add a constant to the result, and the value that removes it.
    constants: ClassVar[dict[int, Any]] = {}
    # The count of differentiable arguments, for an operator that is not linear in them.
    operands: ClassVar[int] = 1
    # Which output the derivatives need, if any. If it is the result, it replaces the operands.
    keeps_output: ClassVar[int | None] = None

    # Set by Operator.
    call: ClassVar[Callable[..., Any]]
    tensor_positions: ClassVar[tuple[int, ...]]

    def __init_subclass__(cls) -> None:
        # Compiled autograd refuses a class method here.
        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return cls._backward(ctx, *grads)

        cls.backward = staticmethod(backward)  # type: ignore[method-assign]

    @staticmethod
    def allocate(*args: Any, **kwargs: Any) -> Any:
        """The uninitialised result. Also serves as the fake kernel."""
        raise NotImplementedError

    @staticmethod
    def compute(*args: Any, **kwargs: Any) -> None:
        """Takes the result and the arguments, then `accumulate` if the operator supports out=."""
        raise NotImplementedError

    @staticmethod
    def gradients(saved: Saved, grad: Tensor) -> Sequence[Tensor | None]:
        """The gradients of the leading arguments, computed by differentiable operators."""
        raise NotImplementedError

    @classmethod
    def tangent(cls, args: list[Any], tangents: Sequence[Tensor | None], kept: Any) -> Any:
        total = None
        for group in cls.linear_in:
            if all(tangents[i] is None for i in group):
                continue
            term = [cls.constants.get(i, arg) for i, arg in enumerate(args)]
            for i in group:
                is_zero = tangents[i] is None and args[i] is not None
                term[i] = torch.zeros_like(args[i]) if is_zero else tangents[i]
            total = cls.call(*term) if total is None else total + cls.call(*term)
        return total

    @classmethod
    def run(cls, *args: Any) -> Any:
        out = cls.allocate(*args)
        cls.compute(out, *args)
        return out

    @classmethod
    def fake(cls, *args: Any) -> Any:
        return cls.allocate(*args)

    # torch calls the next three through the class. It spends time on every argument, so all but the
    # operands come as one. `run` is the kernel itself, or the rest of the dispatcher.
    @classmethod
    def forward(cls, ctx: Any, *given: Any) -> Any:
        *args, (others, run) = given
        args += others
        result = run(*args)
        outputs = result if isinstance(result, tuple) else (result,)
        kept = None if cls.keeps_output is None else outputs[cls.keeps_output]
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*[args[i] for i in cls.tensor_positions], kept)
        rows = (args[0] if args[0] is not None else args[1]).shape[0]
        for i in cls._unneeded(ctx.needs_input_grad):
            args[i] = None
        tensors = []
        for i in cls.tensor_positions:
            tensors.append(args[i])
            args[i] = None
        ctx.save_for_backward(*tensors, kept)
        ctx.args, ctx.rows, ctx.extra_outputs = args, rows, len(outputs) - 1
        ctx.set_materialize_grads(False)
        return result

    @classmethod
    def _backward(cls, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        if grads[0] is None:
            return (None,) * len(needs)
        args, kept = cls._restore(ctx, ctx.saved_tensors)
        leading = cls.gradients(Saved(args, needs, kept, ctx.rows), grads[0])
        return (*leading, *(None,) * (len(needs) - len(leading)))

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Any:
        # torch turns forward mode off here, which would silently drop the outer tangents of
        # jvp(jvp(f)). Like built-in formulas, work on primals with it turned on.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                forward_ad.unpack_dual(x).primal if x is not None and x.is_floating_point() else x
                for x in ctx.saved_tensors
            ]
            args, kept = cls._restore(ctx, primals)
            tangent = cls.tangent(args, tangents, kept)
        return (tangent, *(None,) * ctx.extra_outputs) if ctx.extra_outputs else tangent

    @classmethod
    @cache
    def _unneeded(cls, needs: tuple[bool, ...]) -> Sequence[int]:
        """A group's operands matter only to the other groups' gradients, and not to a bias's."""
        if cls.keeps_output == 0:
            return range(cls.operands)
        wanted = {i for i, need in enumerate(needs) if need and i not in cls.constants}
        return [i for group in cls.linear_in if wanted <= set(group) for i in group]

    @classmethod
    def _restore(cls, ctx: Any, saved: Sequence[Any]) -> tuple[list[Any], Any]:
        args = list(ctx.args)
        for i, tensor in zip(cls.tensor_positions, saved):
            args[i] = tensor
        return args, saved[-1]
