"""Layers for context projection, position encoding and pooling."""

import torch
from torch import Tensor

from paddle_ops._core.checks import as_float, as_int, choose
from paddle_ops.nn.parameters import Device, optional_parameter, reset_to_zero
from paddle_ops.sequence.context_projection import context_projection
from paddle_ops.sequence.pool import REDUCTIONS, check_correction, sequence_pool
from paddle_ops.sequence.position_encoding import add_position_encoding, check_scales
from paddle_ops.sequence.window import make_window


def check_width(x: Tensor, width: int) -> None:
    if isinstance(x, Tensor) and (x.dim() == 0 or x.shape[-1] != width):
        raise ValueError(f"x has shape {list(x.shape)}, expected a last dimension of {width}")


class ContextProjection(torch.nn.Module):
    """`context_projection` as a layer: `[T, dim]` to `[T, context_length * dim]`.

    With `trainable_padding`, the rows beyond a sequence's ends are learnt, starting from zero.

    >>> layer = ContextProjection(4, 3, trainable_padding=True)
    >>> layer(torch.randn(5, 4), torch.tensor([0, 2, 5])).shape
    torch.Size([5, 12])
    """

    def __init__(
        self,
        dim: int,
        context_length: int,
        context_start: int | None = None,
        trainable_padding: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        window = make_window(context_start, context_length)
        self.dim = as_int("dim", dim, least=0)
        self.context_start, self.context_length = window
        self.padding_weight = optional_parameter(
            trainable_padding, (window.padding_rows, dim), device, dtype
        )

    def reset_parameters(self) -> None:
        reset_to_zero(self.padding_weight)

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        check_width(x, self.dim)
        return context_projection(
            x,
            offsets,
            context_length=self.context_length,
            context_start=self.context_start,
            padding_weight=self.padding_weight,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.dim}, context_length={self.context_length}, "
            f"context_start={self.context_start}, "
            f"trainable_padding={self.padding_weight is not None}"
        )


class AddPositionEncoding(torch.nn.Module):
    """`add_position_encoding` as a layer: `[T, D]` to `[T, D]`. It has no state.

    >>> AddPositionEncoding(beta=0.5)(torch.zeros(1, 1, 2))
    tensor([[[0.0000, 0.5000]]])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        beta: float = 1.0,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.alpha, self.beta, self.base = check_scales(alpha, beta, base)
        self.interleaved = interleaved

    def forward(
        self, x: Tensor, offsets: Tensor | None = None, *, start: int | Tensor = 0
    ) -> Tensor:
        return add_position_encoding(
            x,
            offsets,
            alpha=self.alpha,
            beta=self.beta,
            start=start,
            base=self.base,
            interleaved=self.interleaved,
        )

    def extra_repr(self) -> str:
        return (
            f"alpha={self.alpha}, beta={self.beta}, base={self.base}, "
            f"interleaved={self.interleaved}"
        )


class SequencePool(torch.nn.Module):
    """`sequence_pool` as a layer: `[T, D]` to `[B, D]`.

    >>> SequencePool("max")(torch.tensor([[1.0], [3.0], [2.0]]), torch.tensor([0, 2, 3])).tolist()
    [[3.0], [2.0]]
    """

    correction = 0  # For layers that were pickled without it.

    def __init__(self, reduce: str = "sum", pad_value: float = 0.0, *, correction: int = 0) -> None:
        super().__init__()
        choose("reduce", reduce, REDUCTIONS)
        self.reduce, self.pad_value = reduce, as_float("pad_value", pad_value)
        self.correction = check_correction(reduce, correction)

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        return sequence_pool(
            x, offsets, reduce=self.reduce, pad_value=self.pad_value, correction=self.correction
        )

    def extra_repr(self) -> str:
        correction = f", correction={self.correction}" if self.correction else ""
        return f"reduce={self.reduce!r}, pad_value={self.pad_value}{correction}"
