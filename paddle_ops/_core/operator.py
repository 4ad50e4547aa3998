"""One declaration gives an operator's eager call, its derivatives and its place in torch.ops."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula
from typing_extensions import Self, dataclass_transform

from paddle_ops._core import torch_private
from paddle_ops._core.batching import Samples, vmap_rule
from paddle_ops._core.checks import check_all_or_none_meta, shares_memory
from paddle_ops._core.derivatives import Saved, function_of, linear_tangent
from paddle_ops._core.library import LIBRARY
from paddle_ops._core.modes import PLAIN_TYPES, is_plain, needs_derivative, refuse_derivatives
from paddle_ops._core.schema import Schema, SymInt, fields_getter
from paddle_ops._core.torch_private import UNUSUAL_KEYS, has_dual_level, is_wrapped, thread_keys

__all__ = ["OPERATORS", "Gradients", "Operator", "Samples", "Saved", "SymInt", "operator"]

Gradients = dict[str, Any]
OPERATORS: dict[str, type["Operator"]] = {}


class Operator:
    """A call, with its arguments as named fields. Subclasses are declared with `@operator`.

    `Reverse(x, offsets).apply()` behaves like a built-in operator under every transform.
    """

    # The differentiable fields, in groups. With the others fixed, the result is linear in each
    # group: that gives `tangent`, and tells which operands backward can forget.
    linear_in: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # The differentiable fields of an operator that is not linear in them.
    operands: ClassVar[tuple[str, ...]] = ()
    # Fields that add a constant to the result, and the value that removes it.
    constants: ClassVar[dict[str, Any]] = {}
    # The results that the derivatives need, by position.
    keeps: ClassVar[tuple[int, ...]] = ()
    # With more than one, `gradients` gets a tuple that may hold None, and `tangent` returns one.
    differentiable_results: ClassVar[int] = 1

    # Set by `operator`.
    op: ClassVar[Any]
    schema: ClassVar[Schema]
    result_count: ClassVar[int]
    _watched: ClassVar[Callable[[Any], tuple[Any, ...]]]
    _record: ClassVar[Callable[..., Any]]

    def run(self) -> Any:
        """The result for tensors that hold real data, as a rule from one entry."""
        raise NotImplementedError

    def run_into(self, out: Tensor, accumulate: bool) -> None:
        """Assigns or adds the result to a contiguous `out` that overlaps no argument."""
        raise NotImplementedError

    def fake(self) -> Any:
        """An uninitialised, contiguous result."""
        raise NotImplementedError

    def gradients(self, grad: Any, saved: Saved) -> Gradients:
        """The gradients of `saved.needs` by name, computed by differentiable operators.

        The operands that `forgotten` names are None by now.
        """
        raise NotImplementedError

    def tangent(self, tangents: dict[str, Tensor], kept: Sequence[Tensor]) -> Any:
        """The result's tangent, from those of the operands that have one."""
        return linear_tangent(self, tangents)

    def fold(self, samples: Samples) -> Any:
        """The results of all vmap samples from one call, batch first. None asks for a loop."""
        return None

    def flops(self) -> int:
        return 0

    @classmethod
    def forgotten(cls, needs: frozenset[str]) -> Iterable[str]:
        """A group's operands matter only to the other groups' gradients, and not to a bias's."""
        wanted = needs - cls.constants.keys()
        return [name for group in cls.linear_in if wanted <= set(group) for name in group]

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def apply(self) -> Any:
        """An ordinary eager call skips the Python layers of torch.ops, which outlast a kernel."""
        if is_dynamo_compiling() or thread_keys().raw_repr() & UNUSUAL_KEYS:
            return self.op(*self.schema.flatten(self))
        # `is_plain` and `needs_derivative`, in half the time.
        watched, requires_grad = self._watched(self), False  # type: ignore[call-arg]
        for x in watched:
            if x is not None:
                if type(x) not in PLAIN_TYPES or x.is_meta or is_wrapped(x):
                    return self.op(*self.schema.flatten(self))
                requires_grad = requires_grad or x.requires_grad
        is_recorded = (requires_grad and is_grad_enabled()) or (
            has_dual_level() and needs_derivative(*watched)
        )
        if is_recorded and self.operands:
            return self._record(*watched, (self, type(self).run))
        return self.run()

    def into(self, out: Tensor, shape: Sequence[int], accumulate: bool) -> None:
        """Assigns or adds the result, of `shape`, to an `out` with as many elements."""
        tensors = [x for x in self.schema.flatten(self) if isinstance(x, Tensor)]
        refuse_derivatives("out=", out, *tensors)
        if not is_plain(out, *tensors):
            result = self.apply().reshape(out.shape)
            out.copy_(out + result if accumulate else result)
        elif out.is_contiguous() and not (
            out.is_neg() or any(shares_memory(out, x) for x in tensors)
        ):
            self.run_into(out.view(shape), accumulate)
            torch.autograd.graph.increment_version(out)
        else:
            copy = out.clone(memory_format=torch.contiguous_format)
            self.run_into(copy.view(shape), accumulate)
            out.copy_(copy)


def _autograd_kernel(cls: type[Operator]) -> Callable[..., Any]:
    # An ordinary Function would hand a call back to functorch, which has just dispatched it.
    single_level = function_of(cls, torch_private.SingleLevelFunction)

    def kernel(keys: Any, *arguments: Any) -> Any:
        modes = torch.is_grad_enabled(), torch_private.is_forward_mode_enabled()

        def redispatch(_: Operator) -> Any:
            # A Function's forward turns both modes off, but outer transforms still need them.
            with torch.set_grad_enabled(modes[0]), torch_private.set_forward_mode(modes[1]):
                return torch_private.call_below_autograd(cls.op, keys, *arguments)

        call = cls.schema.unflatten(arguments)
        operands = [getattr(call, name) for name in cls.operands]
        if not operands or not (has_dual_level() or needs_derivative(*operands)):
            return redispatch(call)
        if not torch_private.are_transforms_active():
            return cls._record(*operands, (call, redispatch))
        with torch_private.enable_single_level_autograd_function():
            return single_level.apply(*operands, (call, redispatch))

    return kernel


def _register(cls: type[Operator], name: str, is_graph_safe: bool) -> None:
    def fake(*arguments: Any) -> Any:
        check_all_or_none_meta(*arguments)
        return call_of(arguments).fake()

    call_of = cls.schema.unflatten
    tags = [torch.Tag.pt2_compliant_tag, *([] if is_graph_safe else [torch.Tag.cudagraph_unsafe])]
    LIBRARY.define(cls.schema.text(name, cls.result_count), tags=tags)
    cls.op = getattr(torch.ops.paddle_ops, name).default
    LIBRARY.impl(name, lambda *arguments: call_of(arguments).run(), "CompositeExplicitAutograd")
    LIBRARY.impl(name, _autograd_kernel(cls), "Autograd", with_keyset=True)
    torch.library.register_fake(cls.op, fake, lib=LIBRARY)
    torch.library.register_vmap(cls.op, partial(vmap_rule, cls), lib=LIBRARY)
    if cls.flops is not Operator.flops:
        register_flop_formula(cls.op.overloadpacket, get_raw=True)(
            lambda *arguments, out_val: call_of(arguments).flops()
        )


Declared = TypeVar("Declared", bound=type[Operator])


@dataclass_transform(eq_default=False)
def operator(
    name: str, *, results: int = 1, is_graph_safe: bool = True
) -> Callable[[Declared], Declared]:
    """Makes the class a dataclass, and registers it as `torch.ops.paddle_ops.<name>`.

    Saved programs hold the name and the fields, so those may only gain last fields with defaults.

    Args:
        results: how many tensors it returns.
        is_graph_safe: false if Inductor must leave it out of CUDA graphs, as it may wait.
    """

    def declare(cls: Declared) -> Declared:
        dataclasses.dataclass(eq=False, repr=False)(cls)
        cls.schema, cls.result_count = Schema(cls), results
        cls.operands = cls.operands or tuple(name for group in cls.linear_in for name in group)
        cls._watched = staticmethod(fields_getter(cls.operands or cls.schema.tensor_paths[:1]))
        cls._record = staticmethod(
            torch_private.bare_apply(function_of(cls, torch.autograd.Function))
        )
        _register(cls, name, is_graph_safe)
        OPERATORS[name] = cls
        return cls

    return declare
