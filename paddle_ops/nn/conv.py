"""Convolution layers that respect sequence boundaries."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from paddle_ops._core.checks import as_int
from paddle_ops.nn.parameters import (
    Device,
    optional_parameter,
    reset_to_zero,
    reset_uniform,
    weight_and_bias,
)
from paddle_ops.nn.sequence import check_width
from paddle_ops.sequence.conv import sequence_conv
from paddle_ops.sequence.row_conv import row_conv
from paddle_ops.sequence.window import make_window

__all__ = ["RowConv", "SequenceConv"]


class SequenceConv(torch.nn.Module):
    """`sequence_conv` as a layer: `[T, in_features]` to `[T, out_features]`.

    `weight` is `[context_length * in_features, out_features]`, initialised like a `Conv1d`'s.

    >>> SequenceConv(4, 6, 3)(torch.randn(5, 4), torch.tensor([0, 2, 5])).shape
    torch.Size([5, 6])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        context_length: int,
        context_start: int | None = None,
        bias: bool = True,
        trainable_padding: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        window = make_window(context_start, context_length)
        self.in_features = as_int("in_features", in_features, least=1)
        self.out_features = as_int("out_features", out_features, least=0)
        self.context_start, self.context_length = window
        shape = (context_length * in_features, out_features)
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = optional_parameter(bias, (out_features,), device, dtype)
        self.padding_weight = optional_parameter(
            trainable_padding, (window.padding_rows, in_features), device, dtype
        )
        self.reset_parameters()

    @classmethod
    def from_conv1d(cls, conv: torch.nn.Conv1d, context_start: int | None = None) -> "SequenceConv":
        """Copies a `Conv1d` of stride, dilation and groups 1, with zero padding.

        Output row t is the `Conv1d`'s output t on that sequence alone. Padding K - 1 therefore
        gives the usual causal convolution. If you padded by hand, pass minus your left padding as
        `context_start`.

        >>> SequenceConv.from_conv1d(torch.nn.Conv1d(4, 6, 3, padding="same")).context_start
        -1
        """
        if not isinstance(conv, torch.nn.Conv1d):
            raise TypeError(f"conv must be a torch.nn.Conv1d, got {type(conv).__name__}")
        required = {"stride": (1,), "dilation": (1,), "groups": 1, "padding_mode": "zeros"}
        for name, expected in required.items():
            if getattr(conv, name) != expected:
                raise ValueError(f"conv.{name} is {getattr(conv, name)!r}, expected {expected!r}")
        (length,) = conv.kernel_size
        if context_start is None:
            named: dict[Any, int] = {"same": (length - 1) // 2, "valid": 0}
            context_start = -int(named.get(conv.padding, conv.padding[0]))
        weight, bias = weight_and_bias(conv)
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            length,
            context_start,
            bias is not None,
            device=weight.device,
            dtype=weight.dtype,
        )
        with torch.no_grad():
            layer.weight.copy_(weight.permute(2, 1, 0).flatten(0, 1))
            if layer.bias is not None and bias is not None:
                layer.bias.copy_(bias)
        return layer

    def reset_parameters(self) -> None:
        reset_uniform(self.weight.shape[0], self.weight, self.bias)
        reset_to_zero(self.padding_weight)

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        check_width(x, self.in_features)  # Another width could pass for another window length.
        return sequence_conv(
            x,
            offsets,
            self.weight,
            self.bias,
            context_start=self.context_start,
            padding_weight=self.padding_weight,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, context_length={self.context_length}, "
            f"context_start={self.context_start}, bias={self.bias is not None}, "
            f"trainable_padding={self.padding_weight is not None}"
        )


class RowConv(torch.nn.Module):
    """`row_conv` as a layer: `[T, dim]` to `[T, dim]`, with `weight [context_length, dim]`.

    >>> causal = RowConv(4, 3, context_start=-2)
    >>> causal(torch.randn(5, 4), torch.tensor([0, 2, 5])).shape
    torch.Size([5, 4])
    """

    def __init__(
        self,
        dim: int,
        context_length: int,
        context_start: int = 0,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = as_int("dim", dim, least=0)
        self.context_start, self.context_length = make_window(context_start, context_length)
        self.weight = Parameter(torch.empty(context_length, dim, device=device, dtype=dtype))
        self.bias = optional_parameter(bias, (dim,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self.context_length, self.weight, self.bias)

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        check_width(x, self.dim)
        return row_conv(x, offsets, self.weight, self.bias, context_start=self.context_start)

    def extra_repr(self) -> str:
        return (
            f"{self.dim}, context_length={self.context_length}, "
            f"context_start={self.context_start}, bias={self.bias is not None}"
        )
