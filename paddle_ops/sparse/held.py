"""Gives a pattern that can be trusted, from a module's buffers, which cannot.

Checkpoint readers, DistributedDataParallel and moving averages write into buffers, often uncounted.
So we keep a copy of our own, with a plan, and every use compares the two by their contents. A whole
new pattern replaces the copy in place, and numbers that an average truncated are restored from it.

Copies are found by the buffers' addresses, so compiled and exported code finds them too. An address
is only a hint: the wrong copy would cost time, but give the right result.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_capturing, is_plain
from paddle_ops._core.operator import Operator, SymInt, operator
from paddle_ops._core.reuse import Kept
from paddle_ops._core.torch_private import assert_async
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.plans import kept_transpose, note_rewrite, own, transpose_of

DAMAGED = (
    "a sparse layer's pattern does not match its checksum: its integer buffers were changed in "
    "part, or averaged with those of another pattern."
)
_TAKEN, _DAMAGED = 1, 3  # Of `Verdict` in csrc/ops/held_pattern.h.

_reconcile = entry("reconcile_pattern")
_copies: dict[tuple[int, ...], "_Copy"] = {}


def checksum_of(pattern: Segments) -> Tensor:
    """The checksum is averaged too, so the factor keeps its own loss from matching the sum's."""
    factor, modulus = 648_391, 1_048_573
    total: Any = sum(x.sum() for x in pattern[:3] if isinstance(x, Tensor))
    return total % modulus * factor % modulus


def _segments(indptr: Tensor, indices: Tensor, order: Tensor, minor: int) -> Segments:
    return Segments(indptr, indices, order if order.shape[0] else None, minor)


class PatternBuffers(NamedTuple):
    """A CSR pattern as a module holds it."""

    indptr: Tensor
    indices: Tensor
    order: Tensor  # Empty if the values are in the order of `indices`.
    checksum: Tensor
    minor: SymInt

    def unchecked(self) -> Segments:
        return _segments(self.indptr, self.indices, self.order, self.minor)

    def is_whole(self) -> Tensor:
        has_all_entries = self.indptr[-1] == self.indices.shape[0]
        return has_all_entries & (checksum_of(self.unchecked()) == self.checksum)


def _key(buffers: PatternBuffers) -> tuple[int, ...]:
    indptr, indices, order, checksum, minor = buffers
    places = indptr.data_ptr(), indices.data_ptr(), order.data_ptr(), checksum.data_ptr()
    return *places, indptr.numel(), indices.numel(), order.numel(), minor


def _discard(key: tuple[int, ...], _: object) -> None:
    # Inductor replays a CUDA graph for any new buffers at the same addresses.
    if (copy := _copies.get(key)) and not copy.kept.is_captured:
        del _copies[key]


class _Copy:
    """Lives as long as the buffers' memory. Its tensors never move, as CUDA graphs read them."""

    def __init__(self, buffers: PatternBuffers) -> None:
        def build() -> tuple[Tensor, ...]:
            state = torch.nn.functional.pad(buffers.checksum.reshape(1), (0, 2))
            return *(x.clone() for x in buffers[:3]), state

        with torch.inference_mode(False):  # It may serve training later.
            self.kept = Kept(buffers.indptr, build)
        offsets, indices, order, _ = self.kept.get(buffers.indptr)
        self.pattern = own(_segments(offsets, indices, order, buffers.minor))
        discard = partial(_discard, _key(buffers))
        self.watchers = [weakref.ref(x.untyped_storage(), discard) for x in buffers[:4]]

    def reconcile(self, buffers: PatternBuffers, strict: bool) -> None:
        tensors, transpose = self.kept.get(buffers.indptr), kept_transpose(self.pattern)
        verdict = _reconcile(*buffers[:4], *tensors, transpose, buffers.minor, strict)
        if verdict == _TAKEN:
            note_rewrite(self.pattern)
        elif verdict == _DAMAGED and strict:
            raise RuntimeError(f"{DAMAGED} Load a state dict into the layer.")


def _reconciled(buffers: PatternBuffers, strict: bool) -> _Copy | None:
    """Only the first sight of some buffers waits for the GPU."""
    key = _key(buffers)
    if copy := _copies.get(key):
        copy.reconcile(buffers, strict)
        return copy
    tensors = buffers[:4]
    can_keep = is_plain(*tensors) and not is_capturing(buffers.indptr)
    if can_keep and all(x.is_contiguous() for x in tensors) and buffers.is_whole():
        return _copies.setdefault(key, _Copy(buffers))
    if strict:
        assert_async(buffers.is_whole(), DAMAGED)
    return None


def settle(buffers: PatternBuffers) -> None:
    """Keeps a copy of whole buffers, and repairs averaged ones. A later use reports damage."""
    if is_plain(*buffers[:4]):
        _reconciled(buffers, False)


def retire(buffers: PatternBuffers) -> None:
    """Before a load: matrices that were handed out keep the old pattern, and its graphs raise."""
    if is_plain(*buffers[:4]) and (copy := _copies.get(_key(buffers))):
        note_rewrite(copy.pattern)
        _discard(_key(buffers), None)


@operator("held_pattern", results=4)
class HeldPattern(Operator):
    """Checked copies of the three lists, and their transpose, which is empty unless it is wanted.

    A compiler reuses the memory of results, so it never gets the tensors that we keep.
    """

    buffers: PatternBuffers
    wants_transpose: bool

    def run(self) -> tuple[Tensor, ...]:
        copy = _reconciled(self.buffers, True)
        lists = [x.clone(memory_format=torch.contiguous_format) for x in self.buffers[:3]]
        if not self.wants_transpose:
            return *lists, lists[1].new_empty(0)
        return *lists, transpose_of(copy.pattern if copy else self.buffers.unchecked())

    def fake(self) -> tuple[Tensor, ...]:
        indptr, indices, order, _, minor = self.buffers
        size = 2 * (minor + 1 + indices.shape[0]) if self.wants_transpose else 0
        return *(x.new_empty(x.shape) for x in (indptr, indices, order)), indices.new_empty(size)


def trusted(buffers: PatternBuffers, wants_transpose: bool) -> tuple[Segments, Tensor | None]:
    """The pattern, and its transpose if that is wanted and no plan can carry it."""
    if is_plain(*buffers[:4]) and (copy := _reconciled(buffers, True)):
        return copy.pattern, None
    indptr, indices, order, transpose = HeldPattern.op(*buffers, wants_transpose)
    return _segments(indptr, indices, order, buffers.minor), transpose if wants_transpose else None
