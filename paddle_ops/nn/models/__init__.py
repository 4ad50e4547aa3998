"""Swaps the layers of whole models."""

from paddle_ops.nn.models.checkpoints import load_sparsified, resize_for_checkpoint
from paddle_ops.nn.models.deployment import to_stock
from paddle_ops.nn.models.pruned import sparsify

__all__ = ["load_sparsified", "resize_for_checkpoint", "sparsify", "to_stock"]
