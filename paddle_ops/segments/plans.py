"""What is derived from a pattern once: its transpose and its longest segments.

Only a pattern that this package built eagerly, from tensors of its own, has a plan. Bags, traced
intermediates and buffers that other tools write have none, and entries derive what they need in
each call: the identity and the version of such tensors say nothing about their contents.

Plans are kept here, not on the pattern, so that no pickle holds one and compiled code finds them.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.library import entry
from paddle_ops._core.modes import is_capturing, is_plain
from paddle_ops._core.reuse import Kept
from paddle_ops._core.torch_private import version_of
from paddle_ops.segments.layout import Segments

UNKNOWN = -1

_transpose_pattern = entry("transpose_pattern")
_reads_transpose = entry("reads_transpose")
_plans: dict[int, "_Plan"] = {}


def _longest(offsets: Tensor) -> Tensor:
    return offsets.diff().max() if offsets.shape[0] > 1 else offsets.new_zeros(())


def _identity(pattern: Segments) -> tuple[int, ...]:
    offsets, indices, order, minor, _ = pattern
    return (
        id(offsets),
        id(order),
        minor,
        version_of(offsets),
        version_of(indices),
        version_of(order),
    )


class _Plan:
    def __init__(self, pattern: Segments, longest: int) -> None:
        discard = partial(_plans.pop, id(pattern.indices))
        self.watchers = [weakref.ref(x, discard) for x in pattern if isinstance(x, Tensor)]
        self.identity, self.longest = _identity(pattern), longest
        self.kept: Kept[tuple[Tensor, Any]] | None = None
        self.transpose_longest, self.is_lent = UNKNOWN, False

    def transpose(self, pattern: Segments, width: int) -> Tensor | None:
        like = pattern.offsets
        is_captured = is_capturing(like)
        if self.identity != _identity(pattern) or (is_captured and self.is_lent):
            return None
        if self.kept is None:
            # What is built during a capture holds nothing until a replay.
            if is_captured or not _reads_transpose(width, *pattern):
                return None
            self.kept = Kept(like, lambda: _transpose_and_longest(pattern))
        transpose, longest = self.kept.get(like)
        is_awaited = self.transpose_longest == UNKNOWN and longest is not None and not is_captured
        if is_awaited and (like.is_cpu or self.kept.built.query()):
            self.transpose_longest = int(longest)
        return transpose


def _transpose_and_longest(pattern: Segments) -> tuple[Tensor, Tensor]:
    """The second arrives on the host without a wait, some time later."""
    transpose = _transpose_pattern(*pattern)
    offsets = transpose[: 2 * (pattern.minor + 1)].view(torch.int64)
    return transpose, _longest(offsets).to("cpu", non_blocking=True)


def own(pattern: Segments, longest: int | None = None) -> Segments:
    """Gives a plan to a pattern whose tensors the caller has just made.

    Waits for the GPU, unless it is given the `longest` segment, or UNKNOWN.
    """
    if is_plain(pattern.offsets, pattern.indices, pattern.order):
        _plans[id(pattern.indices)] = _Plan(
            pattern, int(_longest(pattern.offsets)) if longest is None else longest
        )
    return pattern


def own_with_transpose(pattern: Segments, transpose: Tensor) -> Segments:
    """For plain CPU tensors that were made together. The CPU needs no longest segments."""
    plan = _plans[id(pattern.indices)] = _Plan(pattern, UNKNOWN)
    plan.kept = Kept(transpose, lambda: (transpose, None))
    return pattern


def own_copy(copy: Segments, original: Segments) -> Segments:
    """Gives a copy a plan if the original has one. The copy is not read, so it may be in flight."""
    if is_plain(copy.offsets) and id(copy.indices) not in _plans:
        plan = _plans.get(id(original.indices))
        return copy if plan is None else own(copy, plan.longest)
    return copy


def lend(pattern: Segments) -> None:
    """Notes that a tool has taken the pattern apart. It may refill the inputs of a CUDA graph."""
    if not torch.compiler.is_compiling() and (plan := _plans.get(id(pattern.indices))):
        plan.is_lent = True


def for_entry(pattern: Segments, by_columns: bool = False, width: int = 0) -> tuple[Any, ...]:
    """The `PatternArguments` of an entry that walks along the rows, or along the columns.

    A plain product gives its `width`, since the CPU multiplies one column without a transpose.
    """
    offsets, indices, order, _, transposed = pattern
    if indices is None and order is None:
        return (offsets,)
    plan = _plans.get(id(indices))
    if plan is None:
        return pattern
    if transposed == by_columns:
        return (*pattern, plan.longest)
    return (*pattern, plan.longest, plan.transpose(pattern, width), plan.transpose_longest)


def kept_transpose(pattern: Segments) -> Tensor | None:
    """For an owner that rewrites its pattern in place, and must then rewrite this too."""
    plan = _plans.get(id(pattern.indices))
    return plan.kept.get(pattern.offsets)[0] if plan and plan.kept else None


def note_rewrite(pattern: Segments) -> None:
    """Such a pattern keeps its plan, but graphs that autograd recorded with it now raise."""
    torch.autograd.graph.increment_version(pattern.offsets)
    if plan := _plans.get(id(pattern.indices)):
        plan.identity = _identity(pattern)


def transpose_of(pattern: Segments) -> Tensor:
    """A new tensor, to be given to `with_transpose`. It is copied from the plan if there is one."""
    plan = _plans.get(id(pattern.indices))
    kept = plan.transpose(pattern, 0) if plan else None
    return _transpose_pattern(*pattern) if kept is None else kept.clone()


def with_transpose(pattern: Segments, transpose: Tensor) -> tuple[Any, ...]:
    """The `PatternArguments` of a pattern that has no plan, but brings its transpose."""
    return (*pattern, UNKNOWN, transpose)


def as_stored(pattern: Segments) -> tuple[Any, ...]:
    """The `PatternArguments` of an entry that takes the entries in any order."""
    return pattern
