"""Creates and initialises the layers' parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Device = torch.device | str | None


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


def _is_trained(layer: torch.nn.Module, name: str) -> bool:
    """Pruning, norms and parametrizations name their parameters after the tensor that they make."""
    return any(
        parameter.requires_grad
        for path, parameter in layer.named_parameters()
        if path.removeprefix("parametrizations.").startswith(name)
    )


def weight_and_bias(layer: torch.nn.Module) -> tuple[Tensor, Tensor | None]:
    """What the layer's next call in eval mode would use, detached. The layer does not change.

    Each requires grad if the layer trains it. torch's hooks leave them stale between calls.
    """
    with torch.no_grad(), _evaluating(layer):  # Training would advance a spectral norm.
        twin: Any = object.__new__(type(layer))
        twin.__dict__.update(layer.__dict__)
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
                hook(twin, ())
        weight, bias = twin.weight, twin.bias
    if bias is not None:
        bias = bias.detach().requires_grad_(_is_trained(layer, "bias"))
    return weight.detach().requires_grad_(_is_trained(layer, "weight")), bias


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
