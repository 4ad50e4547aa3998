"""Notices a layer's pattern that a moving average has damaged.

Averaging integers as floats truncates some of them by one, which leaves most patterns valid.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from paddle_ops._core.checks import check_integers
from paddle_ops._core.modes import is_plain
from paddle_ops._core.torch_private import version_of
from paddle_ops.segments.layout import Segments

_MISMATCH = (
    "a SparseLinear's pattern does not match its checksum: something changed its integer "
    "buffers, as a moving average of buffers does. Give AveragedModel use_buffers=False."
)
# From the id of a pattern's indices to its state when it last matched. A lookup in torch's
# WeakIdKeyDictionary would add a tenth to a small call.
_verified: dict[int, tuple[Any, ...]] = {}


def checksum_of(pattern: Segments) -> Tensor:
    """The checksum is averaged too, so the factor keeps its own loss from matching the sum's."""
    factor, modulus = 648_391, 1_048_573
    total: Any = sum(x.sum() for x in pattern[:3] if isinstance(x, Tensor))
    return total % modulus * factor % modulus


def check_stored(name: str, checksum: Tensor, pattern: Segments) -> None:
    check_integers(name, checksum, (0,))
    found = checksum_of(pattern)
    if not (checksum.is_meta or found.is_meta) and checksum.item() != found.item():
        raise ValueError(f"{_MISMATCH} If you changed it on purpose, leave out {name}.")


def check_if_written(checksum: Tensor, pattern: Segments) -> None:
    """Raises on the CPU and asserts on CUDA, where DDP's broadcasts must not cost a sync."""
    if is_compiling():
        return
    offsets, indices, order, _, _ = pattern
    stamp = id(offsets), id(order), version_of(offsets), version_of(indices), version_of(order)
    key = id(indices)
    known = _verified.get(key)
    if (known is None or known[0] != stamp) and is_plain(offsets, indices, order, checksum):
        torch._assert_async(checksum_of(pattern) == checksum, _MISMATCH)
        watcher = weakref.ref(indices, lambda _: _verified.pop(key, None))
        # While offsets and order live, nothing else has their ids.
        _verified[key] = stamp, offsets, order, watcher
