"""Creates and initialises the layers' parameters."""

import torch
from torch import Tensor
from torch.nn import Parameter

Device = torch.device | str | None


def optional_parameter(
    wanted: bool, shape: tuple[int, ...], device: Device, dtype: torch.dtype | None
) -> Parameter | None:
    return Parameter(torch.zeros(shape, device=device, dtype=dtype)) if wanted else None


def reset_uniform(fan_in: float, *parameters: Tensor | None) -> None:
    """torch's default for Linear and Conv1d."""
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.uniform_(parameter, -bound, bound)


def reset_to_zero(parameter: Tensor | None) -> None:
    if parameter is not None:
        torch.nn.init.zeros_(parameter)
