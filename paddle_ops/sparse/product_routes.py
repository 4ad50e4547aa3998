"""The arithmetic of sparse x sparse: a kernel on the CPU, and on CUDA sorted pieces of its terms.

A term is the product of a left entry (i, k) and a right entry (k, j). There may be far more terms
than the result has entries, so only a piece of them exists at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paddle_ops._core.checks import MAX_SIZE, accumulator_dtype
from paddle_ops._core.library import entry
from paddle_ops.segments.convert import Coordinates
from paddle_ops.segments.group import GroupRows
from paddle_ops.segments.layout import Segments
from paddle_ops.segments.reduce import segment_sum
from paddle_ops.sparse.pattern import by_rows, offsets_of_sorted

PIECE_TERMS = 1 << 24  # Enough to fill a GPU. A piece takes about a gigabyte.

_product, _gradient = entry("sparse_product"), entry("sparse_product_gradient")


def uses_pieces(values: Tensor) -> bool:
    return not values.is_cpu


class _Terms:
    """The terms, numbered left entry after left entry, with those listed by rows."""

    def __init__(self, left: Segments, right: Segments) -> None:
        self.left, self.right = by_rows(left), by_rows(right)
        rows, inner = Coordinates(self.left._replace(order=None)).apply()
        starts = self.right.offsets.index_select(0, inner)
        counts = self.right.offsets[1:].index_select(0, inner) - starts
        self.offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        self.count, self.shift = int(self.offsets[-1]), starts - self.offsets[:-1]
        self.row_cells = rows.long() * self.right.minor

    def pieces(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """The first term's number, then each term's left entry, right entry and cell."""
        assert self.right.indices is not None
        for first in range(0, self.count, PIECE_TERMS):
            last = min(first + PIECE_TERMS, self.count)
            numbers = torch.arange(first, last, device=self.offsets.device)
            e = torch.searchsorted(self.offsets[1:], numbers, right=True, out_int32=True)
            f = numbers.add_(self.shift.index_select(0, e))
            cells = self.row_cells.index_select(0, e).add_(self.right.indices.index_select(0, f))
            yield first, e, f, cells

    def sums(self, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The sorted cells and values of whole rows. A piece hands its last row to the next."""
        height, width = self.left.shape[0], self.right.minor
        open_cells, open_sums = self.offsets[:0], a[:0]
        for first, e, f, cells in self.pieces():
            terms = a.index_select(0, e).mul_(b.index_select(0, f))
            if first:
                cells, terms = torch.cat([open_cells, cells]), torch.cat([open_sums, terms])
            cells, offsets, order = GroupRows(cells, height * width).apply()
            sums, whole = segment_sum(terms, Segments(offsets, order=order)), len(cells)
            if first + PIECE_TERMS < self.count:
                whole = int(torch.searchsorted(cells, cells[-1] // width * width))
            open_cells, open_sums = cells[whole:], sums[whole:]
            yield cells[:whole], sums[:whole]

    def check_size(self) -> None:
        """Counts the entries without keeping them, if there can be too many."""
        if min(self.count, self.left.shape[0] * self.right.minor) <= MAX_SIZE:
            return
        no_heads = [torch.empty(x.nnz, 0, device=x.offsets.device) for x in (self.left, self.right)]
        entries = 0
        for cells, _ in self.sums(*no_heads):
            if (entries := entries + len(cells)) > MAX_SIZE:
                raise ValueError(f"the product has more entries than the limit, {MAX_SIZE}")


def _as_listed(values: Tensor, pattern: Segments) -> Tensor:
    return values if pattern.order is None else values.index_select(0, pattern.order)


def _product_in_pieces(
    a: Tensor, b: Tensor, left: Segments, right: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    terms, (height, width) = _Terms(left, right), (left.shape[0], right.shape[1])
    terms.check_size()
    offsets = terms.offsets.new_zeros(height + 1)
    indices, values = [offsets.new_empty(0, dtype=torch.int32)], [a[:0]]
    for cells, sums in terms.sums(_as_listed(a, terms.left), _as_listed(b, terms.right)):
        offsets += offsets_of_sorted(cells, height, width)
        indices.append((cells % width).int())
        values.append(sums)
    return torch.cat(values), offsets, torch.cat(indices)


def _gradient_in_pieces(
    grad: Tensor, b: Tensor, left: Segments, right: Segments, product: Segments
) -> Tensor:
    terms = _Terms(left, right)
    b, out = _as_listed(b, terms.right), grad.new_zeros(left.nnz, *grad.shape[1:])
    # The product's cells are sorted as it is stored, which is by columns if it is transposed.
    major, minor = Coordinates(product._replace(transposed=False)).apply()
    stored, width = major.long() * product.minor + minor, terms.right.minor
    for first, _, f, cells in terms.pieces():
        if product.transposed:
            cells = cells % width * product.minor + cells // width
        places = torch.searchsorted(stored, cells, out_int32=True)
        shares = grad.index_select(0, places).mul_(b.index_select(0, f))
        out += segment_sum(shares, Segments((terms.offsets - first).clamp_(0, len(f))))
    order = terms.left.order
    return out if order is None else torch.zeros_like(out).index_copy_(0, order.long(), out)


def _arguments(*patterns: Segments) -> list[Any]:
    return [x for pattern in patterns for x in by_rows(pattern)[:4]]


def multiply(
    a: Tensor, b: Tensor, left: Segments, right: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, offsets and indices of the product. Half precision rounds once, at the end."""
    wide = [x.to(accumulator_dtype(x.dtype)) for x in (a, b)]
    if uses_pieces(a):
        values, offsets, indices = _product_in_pieces(wide[0], wide[1], left, right)
    else:
        values, offsets, indices = _product(*wide, *_arguments(left, right))
    return values.to(a.dtype), offsets, indices


def left_gradient(
    grad: Tensor, b: Tensor, left: Segments, right: Segments, product: Segments
) -> Tensor:
    wide = [x.to(accumulator_dtype(x.dtype)) for x in (grad, b)]
    if uses_pieces(grad):
        return _gradient_in_pieces(wide[0], wide[1], left, right, product).to(grad.dtype)
    return _gradient(*wide, *_arguments(left, right, product)).to(grad.dtype)
