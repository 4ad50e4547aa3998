"""Wires a Function into torch: dispatcher, autograd, transforms, fake tensors and out=."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import register_flop_formula

from paddle_ops._core.checks import check_all_or_none_meta
from paddle_ops._core.function import Function
from paddle_ops._core.library import LIBRARY
from paddle_ops._core.strides import shares_memory

# Any other key in the thread's set means a transform, a tracer or a dispatch mode.
_UNUSUAL_KEYS = ~(
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()
_thread_keys = torch._C._dispatch_tls_local_include_set
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Inductor's own CUDA graphs allow no kept transposes or tables in their memory pool, and no syncs.
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]

OPERATORS: dict[str, "Operator"] = {}


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these hold real data and nothing is watching, so kernels may be called directly."""
    if is_compiling() or _thread_keys().raw_repr() & _UNUSUAL_KEYS:
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or x.is_meta or _is_wrapped(x) or x._is_zerotensor()
        ):
            return False
    return True


def needs_derivative(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return forward_ad._current_level >= 0 and any(
        x is not None and x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None
        for x in tensors
    )


def refuse_derivatives(what: str, *tensors: Tensor | None) -> None:
    if needs_derivative(*tensors):
        raise RuntimeError(
            f"{what} does not support automatic differentiation, but an argument requires grad. "
            "Use the form that returns a new tensor, or torch.no_grad()."
        )


def _single_level_twin(function: type[Function]) -> Any:
    """An ordinary Function would hand a call back to functorch, which has just dispatched it."""
    rules = {name: staticmethod(getattr(function, name)) for name in ("forward", "backward", "jvp")}
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), rules)


class Operator:
    """A class decorator that registers a Function as torch.ops.paddle_ops.<name>, and calls it.

    The registered operator behaves like a built-in one under every transform. An ordinary eager
    call skips its Python dispatch layers, which cost more than a small kernel.
    """

    def __init__(self, function: type[Function]) -> None:
        name = function.schema.partition("(")[0]
        LIBRARY.define(function.schema, tags=_TAGS)
        self.function = function
        self.op = getattr(torch.ops.paddle_ops, name).default
        arguments = enumerate(self.op._schema.arguments)
        self._tensors = tuple(i for i, argument in arguments if "Tensor" in str(argument.type))
        self._operands = max(
            [function.operands, *(i + 1 for group in function.linear_in for i in group)]
        )
        self._run = function.run
        # Runs a call under autograd. It takes the operands, then a pair of the other arguments and
        # what to call with them all. It skips the Python half of Function.apply, whose checks
        # `is_plain` has made.
        self._record = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self._single_level = _single_level_twin(function)
        function.call, function.tensor_positions = self, self._tensors

        LIBRARY.impl(name, function.run, "CompositeExplicitAutograd")
        LIBRARY.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._fake_kernel, lib=LIBRARY)
        torch.library.register_vmap(self.op, self._vmap_rule, lib=LIBRARY)
        OPERATORS[name] = self

    def __call__(self, *args: Any) -> Any:
        operands = args[: self._operands]
        if not is_plain(*operands):
            return self.op(*args)
        if needs_derivative(*operands):
            return self._record(*operands, (args[self._operands :], self._run))
        return self._run(*args)

    def into(self, out: Tensor, shape: tuple[int, ...], accumulate: bool, *args: Any) -> None:
        """Assigns or adds the result, of `shape`, to an `out` with as many elements."""
        tensors = [args[i] for i in self._tensors if args[i] is not None]
        refuse_derivatives("out=", out, *tensors)
        if not is_plain(out, *tensors):
            result = self.op(*args).reshape(out.shape)
            out.copy_(out + result if accumulate else result)
        elif out.is_contiguous() and not (
            out.is_neg() or any(shares_memory(out, x) for x in tensors)
        ):
            self.function.compute(out.view(shape), *args, accumulate=accumulate)
            torch.autograd.graph.increment_version(out)
        else:
            copy = out.clone(memory_format=torch.contiguous_format)
            self.function.compute(copy.view(shape), *args, accumulate=accumulate)
            out.copy_(copy)

    def counts_flops(self, formula: Callable[..., int]) -> None:
        """`formula` gets the arguments, with shapes in place of tensors."""
        register_flop_formula(self.op.overloadpacket)(lambda *args, out_shape: formula(*args))

    def _fake_kernel(self, *args: Any) -> Any:
        check_all_or_none_meta(*args)
        return self.function.fake(*args)

    def _autograd_kernel(self, keys: DispatchKeySet, *args: Any) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def redispatch(*args: Any) -> Any:
            # A Function's forward turns both modes off, but outer transforms still need them.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *args)

        operands = args[: self._operands]
        if forward_ad._current_level < 0 and not needs_derivative(*operands):
            return redispatch(*args)
        others = args[self._operands :], redispatch
        if not torch._C._are_functorch_transforms_active():
            return self._record(*operands, others)
        with enable_single_level_autograd_function():
            return self._single_level.apply(*operands, others)

    def _vmap_rule(self, info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        """One call per sample, since each may have its own segments."""

        def sample(i: int) -> Any:
            def pick(x: Any, dim: int) -> Tensor:
                return x.select(dim, i) if info.batch_size else x.sum(dim, dtype=x.dtype)

            return self.op(
                *(x if d is None else pick(x, d).contiguous() for x, d in zip(args, in_dims))
            )

        def stack(*parts: Tensor) -> Tensor:
            if any(part.shape != parts[0].shape for part in parts):
                raise RuntimeError(
                    f"vmap cannot batch {self.op}: the size of its result depends on the data, "
                    "and differs between samples"
                )
            return torch.stack(parts)[: info.batch_size]

        # An empty batch still runs once, for the shape of the result.
        results = [sample(i) for i in range(max(info.batch_size, 1))]
        stacked = tree_map(stack, *results)
        return stacked, tree_map(lambda _: 0, stacked)
