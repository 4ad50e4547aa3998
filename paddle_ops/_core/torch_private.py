"""The private names of torch that the wiring depends on. A new torch can break only these."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

__all__ = ["enable_single_level_autograd_function", "is_contiguous_or_false", "is_fake", "pytree"]

# Any other key in the thread's set means a transform, a tracer or a dispatch mode.
UNUSUAL_KEYS = ~(
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()
thread_keys = torch._C._dispatch_tls_local_include_set
is_wrapped = _functorch.is_functorch_wrapped_tensor
are_transforms_active = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
set_forward_mode = forward_ad._set_fwd_grad_enabled
without_dynamo = torch._disable_dynamo
assert_async = torch._assert_async
register_flatten_spec = fx_pytree.register_pytree_flatten_spec
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
no_torch_function = torch._C._disabled_torch_function_impl
no_torch_dispatch = torch._C._DisableTorchDispatch
backward_pass_id = torch._C._current_graph_task_id

Function = TypeVar("Function", bound=Callable[..., Any])


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` for true under compile too."""
    return torch.compiler._is_exporting_flag


def is_batched(x: torch.Tensor) -> bool:
    levels = _functorch.get_interpreter_stack() if are_transforms_active() else ()
    is_vmapped = levels and any(level.key() == _functorch.TransformType.Vmap for level in levels)
    return is_vmapped or _functorch.is_legacy_batchedtensor(x)


def run_last_in_backward(node: Any) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number first."""
    node._set_sequence_nr(0)


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has instructions for products in this half precision, such as AMX's."""
    if dtype is torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return dtype is torch.float16 and torch.cpu._is_amx_fp16_supported()


def version_of(x: torch.Tensor | None) -> int:
    """The writes into `x` that torch has counted."""
    return 0 if x is None or x.is_inference() else x._version


def expected_program_inputs() -> Any:
    """The tree spec of the exported program whose inputs torch is now flattening, or None.

    torch does not pass it to a flatten function, so this looks at the calling frames.
    """
    frame: Any = None if torch.compiler.is_dynamo_compiling() else sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("_check_inputs_match", "_get_flat_args_with_check"):
            return frame.f_locals["in_spec"]
        frame = frame.f_back
    return None


def direct_call(op: Any) -> Callable[..., Any]:
    """Calls `op` without looking for `__torch_function__`, which costs 0.3 us for each number."""
    return partial(torch._C._dispatch_call_boxed, op._handle)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python half, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def call_backward_directly(function: Any) -> None:
    """Spares each backward call two frames, in which torch chooses between `backward` and `vjp`."""
    function._backward_cls.apply = function.backward


def call_below_autograd(op: Any, keys: DispatchKeySet, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def current_raw_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def compiled_only_inline(function: Function) -> Function:
    """After a graph break inside `function`, Dynamo would compile it anew for every shape."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_accumulating() -> bool:
    """In a leaf's hook: whether this is `backward()`, as opposed to `torch.autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:
        return False


def reconnect_hooks(leaf: torch.Tensor) -> None:
    """`swap_tensors`, which `Module.to` can use, leaves a tensor's hooks on its old contents."""
    leaf._backward_hooks = leaf._backward_hooks


def averaged_by_running_ddp(param: torch.Tensor) -> bool:
    """Whether this is the forward pass of a DistributedDataParallel that looks after `param`."""
    ddp = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return ddp is not None and any(other is param for other in ddp._module_parameters)


def children_by_name(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it lists a child under each of its names."""
    return dict(module._modules)


def pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def hand_over_hooks(old: torch.nn.Module, new: torch.nn.Module, leave_out: Any) -> None:
    """Those around a call, unless of a type to `leave_out`. Shared dicts keep handles working."""
    for name, hooks in vars(old).items():
        if name.startswith(("_forward_", "_backward_")) and isinstance(hooks, dict) and hooks:
            kept = {key: hook for key, hook in hooks.items() if not isinstance(hook, leave_out)}
            vars(new)[name] = hooks if len(kept) == len(hooks) else type(hooks)(kept)
    new._is_full_backward_hook = old._is_full_backward_hook


def set_static_parameter_sizes(are_static: bool) -> bool:
    """Whether Dynamo fixes the sizes of parameters and buffers. Returns the earlier setting."""
    config = torch._dynamo.config
    earlier, config.force_parameter_static_shapes = config.force_parameter_static_shapes, are_static
    return earlier


# It runs while Dynamo traces. `assume_constant_result` says the same, but imports Dynamo.
set_static_parameter_sizes._dynamo_marked_constant = True  # type: ignore[attr-defined]


make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
tensors_in_output = torch.nn.parallel.distributed._find_tensors


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queues twice, so as to follow DistributedDataParallel's own callbacks on every rank."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def waits_for_others(ddp: Any) -> bool:
    """Whether a rank may have run out of inputs. torch leaves this on after `with ddp.join()`."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def counts_joined_ranks(ddp: Any) -> bool:
    """Whether its means divide by all ranks, also those that have run out of inputs."""
    return ddp._divide_by_initial_world_size


def last_rank_to_join(ddp: Any) -> int:
    """Within the wrapper's process group, once its own join hook has finished."""
    return ddp._authoritative_rank


def wrap_unscaling(wrap: Callable[[Any], Any]) -> None:
    """Wraps the method by which every `GradScaler` first reads gradients. It has no hook there.

    That takes the scaler and the optimizer first, and returns a flag of overflow for each device.
    """
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = wrap(scaler._unscale_grads_)


def gradient_hooks(leaf: torch.Tensor) -> list[Any]:
    """Those of `register_hook` and of `register_post_accumulate_grad_hook`."""
    before, after = leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}
    return [*before.values(), *after.values()]
