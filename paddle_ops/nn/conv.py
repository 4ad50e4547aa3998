"""Convolution layers that respect sequence boundaries."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from paddle_ops._core.checks import as_int, choose
from paddle_ops.nn.parameters import (
    Device,
    check_computes_like,
    copy_parameter,
    optional_parameter,
    reset_to_zero,
    reset_uniform,
    weight_and_bias,
)
from paddle_ops.nn.sequence import check_width
from paddle_ops.sequence.conv import sequence_conv
from paddle_ops.sequence.conv1d import PADDING_MODES, Padding, as_size, make_steps, packed_conv1d
from paddle_ops.sequence.row_conv import check_activation, row_conv
from paddle_ops.sequence.window import make_window


def _parameters_of(conv: torch.nn.Conv1d) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """Its weight and bias, and the arguments that give another layer the same kind."""
    if not isinstance(conv, torch.nn.Conv1d):
        raise TypeError(f"conv must be a torch.nn.Conv1d, got {type(conv).__name__}")
    check_computes_like("conv", conv, torch.nn.Conv1d)
    weight, bias = weight_and_bias(conv)
    return weight, bias, {"bias": bias is not None, "device": weight.device, "dtype": weight.dtype}


def _context_start(conv: torch.nn.Conv1d, groups: int, given: int | None) -> int:
    """For the layers that give one row for each row of their input."""
    required = {"stride": (1,), "dilation": (1,), "groups": groups, "padding_mode": "zeros"}
    advice = "PackedConv1d.from_conv1d takes any Conv1d"
    for name, expected in required.items():
        if (value := getattr(conv, name)) != expected:
            raise ValueError(f"conv.{name} is {value!r}, expected {expected!r}; {advice}")
    if given is not None:
        return given
    steps = make_steps(conv.kernel_size[0], 1, conv.padding, 1)
    if steps.shortest > 1:
        raise ValueError(
            f"conv.padding is {conv.padding!r}, so conv shortens its input, and this layer would "
            f"not; {advice}. If you pad by hand, pass minus the left padding as context_start"
        )
    return -steps.left


class PackedConv1d(torch.nn.Module):
    """`packed_conv1d` as a layer, with the arguments and the state dict of `torch.nn.Conv1d`.

    It takes `x [T, in_channels]` and offsets, and returns `y [T', out_channels]` and its offsets.

    >>> y, offsets = PackedConv1d(4, 6, 3, stride=2)(torch.randn(9, 4), torch.tensor([0, 2, 9]))
    >>> y.shape, offsets
    (torch.Size([3, 6]), tensor([0, 0, 3]))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: Padding = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = as_size("in_channels", in_channels, 0)
        self.out_channels = as_size("out_channels", out_channels, 0)
        self.groups = as_size("groups", groups)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups is {groups}, expected a divisor of both {in_channels} and {out_channels}"
            )
        steps = make_steps(as_size("kernel_size", kernel_size), stride, padding, dilation)
        self.kernel_size, self.stride, self.dilation = steps[:3]
        self.padding = steps.left, steps.right
        choose("padding_mode", padding_mode, PADDING_MODES)
        self.padding_mode = padding_mode
        shape = self.out_channels, self.in_channels // self.groups, self.kernel_size
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = optional_parameter(bias, shape[:1], device, dtype)
        self.reset_parameters()

    @classmethod
    def from_conv1d(cls, conv: torch.nn.Conv1d) -> "PackedConv1d":
        """Copies any `Conv1d`.

        >>> PackedConv1d.from_conv1d(torch.nn.Conv1d(4, 6, 4, padding="same")).padding
        (1, 2)
        """
        weight, bias, options = _parameters_of(conv)
        names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
        layer = cls(**{name: getattr(conv, name) for name in names.split()}, **options)
        copy_parameter(layer.weight, weight)
        copy_parameter(layer.bias, bias)
        return layer

    def reset_parameters(self) -> None:
        reset_uniform(self.weight.shape[1] * self.kernel_size, self.weight, self.bias)

    def forward(
        self, x: Tensor, offsets: Tensor | None = None, *, total: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        check_width(x, self.in_channels)
        return packed_conv1d(
            x,
            offsets,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
            total=total,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}, "
            f"padding_mode={self.padding_mode!r}"
        )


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
        gives the usual causal convolution. A layer that shortens its input is refused, unless you
        padded by hand and pass minus your left padding as `context_start`.

        >>> SequenceConv.from_conv1d(torch.nn.Conv1d(4, 6, 3, padding="same")).context_start
        -1
        """
        weight, bias, options = _parameters_of(conv)
        window = conv.kernel_size[0], _context_start(conv, 1, context_start)
        layer = cls(conv.in_channels, conv.out_channels, *window, **options)
        copy_parameter(layer.weight, weight, lambda w: w.permute(2, 1, 0).flatten(0, 1))
        copy_parameter(layer.bias, bias)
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

    activation: str | None = None  # For layers that were pickled without it.

    def __init__(
        self,
        dim: int,
        context_length: int,
        context_start: int = 0,
        bias: bool = True,
        *,
        activation: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = as_int("dim", dim, least=0)
        self.context_start, self.context_length = make_window(context_start, context_length)
        check_activation(activation)
        self.activation = activation
        self.weight = Parameter(torch.empty(context_length, dim, device=device, dtype=dtype))
        self.bias = optional_parameter(bias, (dim,), device, dtype)
        self.reset_parameters()

    @classmethod
    def from_conv1d(
        cls,
        conv: torch.nn.Conv1d,
        context_start: int | None = None,
        *,
        activation: str | None = None,
    ) -> "RowConv":
        """Copies a depthwise `Conv1d`, by the rules of `SequenceConv.from_conv1d`.

        >>> mamba = torch.nn.Conv1d(8, 8, 4, padding=3, groups=8)
        >>> RowConv.from_conv1d(mamba, activation="silu").context_start
        -3
        """
        weight, bias, options = _parameters_of(conv)
        window = conv.kernel_size[0], _context_start(conv, conv.in_channels, context_start)
        if conv.out_channels != conv.in_channels:
            raise ValueError(
                f"conv.out_channels is {conv.out_channels}, expected {conv.in_channels}; "
                "PackedConv1d.from_conv1d takes any Conv1d"
            )
        layer = cls(conv.in_channels, *window, activation=activation, **options)
        copy_parameter(layer.weight, weight, lambda w: w[:, 0].T)
        copy_parameter(layer.bias, bias)
        return layer

    def reset_parameters(self) -> None:
        reset_uniform(self.context_length, self.weight, self.bias)

    def forward(
        self,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        initial_state: Tensor | None = None,
        return_final_state: bool = False,
    ) -> Any:
        check_width(x, self.dim)
        return row_conv(
            x,
            offsets,
            self.weight,
            self.bias,
            context_start=self.context_start,
            activation=self.activation,
            initial_state=initial_state,
            return_final_state=return_final_state,
        )

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if self.activation else ""
        return (
            f"{self.dim}, context_length={self.context_length}, "
            f"context_start={self.context_start}, bias={self.bias is not None}{activation}"
        )
