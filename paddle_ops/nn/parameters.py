"""Creates and initialises the layers' parameters."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from paddle_ops._core.torch_private import pre_hooks

Device = torch.device | str | None
# The hooks with which torch computes a layer's weight from other parameters.
REPARAMETRIZING = BasePruningMethod | SpectralNorm | WeightNorm


def optional_parameter(
    wanted: bool, shape: tuple[int, ...], device: Device, dtype: torch.dtype | None
) -> Parameter | None:
    return Parameter(torch.zeros(shape, device=device, dtype=dtype)) if wanted else None


@contextmanager
def _evaluating(layer: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in layer.modules()}
    layer.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def sources_of(layer: torch.nn.Module, name: str) -> list[Parameter]:
    """Pruning, norms and parametrizations name their parameters after the tensor that they make."""
    made = re.compile(rf"{name}(_[a-z]+)?|parametrizations\.{name}\..*")
    return [x for path, x in layer.named_parameters() if made.fullmatch(path)]


def current(layer: torch.nn.Module, name: str) -> Any:
    """The tensor or None that the layer's next call in eval mode would use, detached.

    It requires grad if the layer trains it. torch's hooks leave the attribute stale between calls.
    The layer does not change.
    """
    with torch.no_grad(), _evaluating(layer):  # Training would advance a spectral norm.
        twin: Any = object.__new__(type(layer))
        twin.__dict__.update(layer.__dict__)
        for hook in pre_hooks(layer):
            if isinstance(hook, REPARAMETRIZING):
                hook(twin, ())
        tensor = getattr(twin, name)
    is_trained = any(x.requires_grad for x in sources_of(layer, name))
    return None if tensor is None else tensor.detach().requires_grad_(is_trained)


def computes_like(layer: torch.nn.Module, kind: type) -> bool:
    """A subclass, such as a LoRA layer or a causal convolution, may compute something else."""
    names = [name for name in ("forward", "_conv_forward") if hasattr(kind, name)]
    return all(getattr(getattr(layer, n), "__func__", None) is getattr(kind, n) for n in names)


def check_computes_like(name: str, layer: torch.nn.Module, kind: type) -> None:
    if not computes_like(layer, kind):
        raise TypeError(
            f"{name} is a {type(layer).__name__} with its own forward, which a copy of its weights "
            f"would leave out. Load its state dict into a {kind.__name__} that computes the same"
        )


def weight_and_bias(layer: torch.nn.Module) -> tuple[Tensor, Tensor | None]:
    return current(layer, "weight"), current(layer, "bias")


def as_parameter(layer: torch.nn.Module, name: str) -> Parameter | None:
    """The layer's own Parameter, or a new one for a tensor that is computed from others."""
    if (own := dict(layer.named_parameters(recurse=False)).get(name)) is not None:
        return own
    tensor = current(layer, name)
    return None if tensor is None else Parameter(tensor.detach(), tensor.requires_grad)


def pruned_names(layer: torch.nn.Module) -> list[str]:
    """The tensors on which `torch.nn.utils.prune` keeps a mask."""
    masks = [name for name, _ in layer.named_buffers(recurse=False) if name.endswith("_mask")]
    is_pruned = any(isinstance(hook, BasePruningMethod) for hook in pre_hooks(layer))
    names = [name.removesuffix("_mask") for name in masks]
    return [name for name in names if is_pruned and hasattr(layer, f"{name}_orig")]


def copy_parameter(
    parameter: Tensor | None,
    source: Tensor | None,
    arrange: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Gives `parameter` the numbers of `source`, and freezes it if `source` is frozen."""
    if parameter is not None and source is not None:
        parameter.detach().copy_(arrange(source.detach()) if arrange else source.detach())
        parameter.requires_grad_(source.requires_grad)


def reset_uniform(fan_in: float, *parameters: Tensor | None) -> None:
    """torch's default for Linear and Conv1d."""
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.uniform_(parameter, -bound, bound)


def reset_to_zero(parameter: Tensor | None) -> None:
    if parameter is not None:
        torch.nn.init.zeros_(parameter)
