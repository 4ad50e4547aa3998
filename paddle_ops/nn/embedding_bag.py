"""A drop-in torch.nn.EmbeddingBag."""

import torch
from torch import Tensor

from paddle_ops._core.checks import choose
from paddle_ops._core.torch_private import compiled_only_inline
from paddle_ops.nn.parameters import Device
from paddle_ops.rows.pages import prefer_huge_pages
from paddle_ops.sparse.bag import MODES, embedding_bag


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`embedding_bag` as a layer, with the arguments and state dict of torch's.

    With `sparse=True` the gradient has one row per distinct id, in every mode. `max_norm` and
    `scale_grad_by_freq` are not supported.

    >>> bag = EmbeddingBag(10, 4, mode="sum", sparse=True)
    >>> bag(torch.tensor([[7, 2, 7], [2, 2, 7]])).sum().backward()
    >>> bag.weight.grad._indices()
    tensor([[2, 7]])
    """

    # Spelt out, since torch.nn.utils.skip_init looks for `device` in the signature.
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        table = num_embeddings, embedding_dim, max_norm, norm_type, scale_grad_by_freq
        super().__init__(
            *table, mode, sparse, _weight, include_last_offset, padding_idx, device, dtype
        )
        self._check_options()

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)
        super().reset_parameters()

    def _check_options(self) -> None:
        choose("mode", self.mode, MODES)
        if self.max_norm is not None or self.scale_grad_by_freq:
            raise NotImplementedError(
                "EmbeddingBag does not support max_norm or scale_grad_by_freq"
            )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._pool(input, offsets, per_sample_weights)

    @compiled_only_inline
    def _pool(
        self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None
    ) -> Tensor:
        self._check_options()
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
