"""Creates and initialises the layers' parameters."""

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


@torch.no_grad()
def weight_and_bias(layer: torch.nn.Linear | torch.nn.Conv1d) -> tuple[Tensor, Tensor | None]:
    """What the layer's next call would use. torch's hooks leave them stale between calls."""
    twin = object.__new__(type(layer))
    twin.__dict__.update(layer.__dict__, training=False)  # Training would advance a spectral norm.
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook(twin, ())
    return twin.weight, twin.bias


def reset_uniform(fan_in: float, *parameters: Tensor | None) -> None:
    """torch's default for Linear and Conv1d."""
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.uniform_(parameter, -bound, bound)


def reset_to_zero(parameter: Tensor | None) -> None:
    if parameter is not None:
        torch.nn.init.zeros_(parameter)
