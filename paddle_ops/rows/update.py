"""One call that sorts a gradient's terms by row, sums them and updates a table by some rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._core.batching import fold_into_columns
from paddle_ops._core.checks import shares_memory
from paddle_ops._core.library import entry
from paddle_ops._core.operator import Gradients, Operator, Samples, Saved, SymInt, operator


class Terms(NamedTuple):
    """A gradient that is yet to be summed. Term `i` adds a row of `values` to row `rows[i]`."""

    values: Tensor
    rows: Tensor | None = None  # Without them, `values` is a dense gradient.
    # With offsets, the terms are cut into bags, and each adds its bag's row of `values`. Those
    # after the last bag count for nothing. The other fields need offsets.
    offsets: Tensor | None = None
    weights: Tensor | None = None  # A factor for each term.
    winners: Tensor | None = None  # For each element of `values`, the only term that takes it.
    averages: bool = False  # Whether a term is divided by the length of its bag.
    # A hint for the sort: the bags take turns among this many features, each with later rows.
    features: int = 1


class Options(NamedTuple):
    """What all rules have in common."""

    scale: float = 1.0  # A factor on the gradient.
    weight_decay: float = 0.0
    lazy: bool = True  # Whether the rows that have no term stay as they are.
    noise_key: int | None = None  # Makes a bfloat16 table round stochastically.


# The tensors of a rule are its state, which is updated like the table.
class SgdRule(NamedTuple):
    lr: float
    momentum_buffer: Tensor | None = None
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


class AdagradRule(NamedTuple):
    lr: float
    sum: Tensor
    eps: float
    rowwise: bool


class RmspropRule(NamedTuple):
    lr: float
    square_avg: Tensor
    grad_avg: Tensor | None
    momentum_buffer: Tensor | None
    alpha: float
    momentum: float
    eps: float
    paddle_formula: bool


class AdamRule(NamedTuple):
    lr: float
    exp_avg: Tensor
    exp_avg_sq: Tensor
    beta1: float
    beta2: float
    eps: float
    step: float
    decoupled: bool


Rule = SgdRule | AdagradRule | RmspropRule | AdamRule

_STEPS: dict[type, Callable[..., None]] = {
    SgdRule: entry("sgd_step"),
    AdagradRule: entry("adagrad_step"),
    RmspropRule: entry("rmsprop_step"),
    AdamRule: entry("adam_step"),
}


def _has_own_rows(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and x.stride(0) >= x.shape[1])


def update_table(table: Tensor, terms: Terms, options: Options, rule: Rule) -> None:
    """Changes `table` and the rule's state in place. It does not wait for the GPU."""
    if shares_memory(table, terms.values):
        terms = terms._replace(values=terms.values.clone())
    arguments: list[Any] = [table, *rule]
    targets = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
    copied = [i for i, x in targets.items() if not _has_own_rows(x)]
    for i in copied:
        arguments[i] = targets[i].contiguous()
    _STEPS[type(rule)](arguments[0], *terms, *options, *arguments[1:])
    for i in copied:
        targets.pop(i).copy_(arguments[i])
    torch.autograd.graph.increment_version(targets.values())


def add_rows_(table: Tensor, values: Tensor, rows: Tensor, alpha: float) -> None:
    update_table(table, Terms(values, rows), Options(), SgdRule(lr=-alpha))


@operator("add_rows")
class AddRows(Operator):
    """`dense`, or zeros of `height` rows, with `alpha * values[i]` added to row `rows[i]`."""

    values: Tensor
    dense: Tensor | None
    rows: Tensor
    height: SymInt
    alpha: float = 1.0

    linear_in = (("values", "dense"),)

    def run(self) -> Tensor:
        out = self.fake().zero_() if self.dense is None else self.fake().copy_(self.dense)
        add_rows_(out, self.values, self.rows, self.alpha)
        return out

    def fake(self) -> Tensor:
        return self.values.new_empty(self.height, *self.values.shape[1:])

    def gradients(self, grad: Tensor, saved: Saved) -> Gradients:
        is_needed = "values" in saved.needs
        by_values = grad.index_select(0, self.rows) * self.alpha if is_needed else None
        return {"values": by_values, "dense": grad}

    def fold(self, samples: Samples) -> Tensor | None:
        return fold_into_columns(self, samples, {"values": 1, "dense": 1}, 1)
