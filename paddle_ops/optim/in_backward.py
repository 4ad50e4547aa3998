"""Updates tables in the backward pass, so that their gradients never reach memory.

A lookup's backward only hands over its terms. The update follows in a hook on the table, which
runs once all the table's uses are done: by then nothing reads the table, and a second use shows.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from paddle_ops._core.torch_private import (
    averaged_by_running_ddp,
    backward_pass_id,
    gradient_hooks,
    is_accumulating,
    reconnect_hooks,
)
from paddle_ops.nn.collection import EmbeddingBagCollection
from paddle_ops.optim.optimizer import Group, RowSparseOptimizer, refuse_to_discard
from paddle_ops.rows.gradients import gradient_terms
from paddle_ops.rows.receivers import RECEIVERS, updated_in_backward
from paddle_ops.rows.shards import is_dtensor
from paddle_ops.rows.update import Terms


def _is_empty(grad: Tensor | None) -> bool:
    """`zero_grad(set_to_none=False)` leaves a sparse gradient without rows."""
    return grad is None or (grad.is_sparse and grad._nnz() == 0)


def _check_hooks(name: str, param: Tensor) -> None:
    for hook in gradient_hooks(param):
        # Ours, here and for DistributedDataParallel, expect to find no gradient.
        if not (getattr(hook, "__module__", None) or "").startswith("paddle_ops."):
            raise RuntimeError(
                f"{name} has the hook {getattr(hook, '__qualname__', hook)}, but a table that is "
                "updated in the backward pass has no gradient to give it; remove the hook, or "
                "train this table without update_in_backward"
            )


class _Table:
    """One table's updates. Its lookups call `receive`, and its optimizer `finish_step`."""

    def __init__(
        self, name: str, param: Tensor, optimizer: RowSparseOptimizer, scaler: Any
    ) -> None:
        self.name, self.param, self.scaler = name, param, scaler
        self.optimizer: Any = weakref.ref(optimizer)
        # The backward passes in which lookups have handed over terms, and the latest terms.
        self.passes: list[int] = []
        self.received: Any = None
        self.stream: torch.cuda.Stream | None = None  # The one that computes those terms.
        # The options with which the table was updated since the optimizer's last step.
        self.used_options: Group | None = None
        # Under a scaler: the terms that wait for its step, and its scale at their time.
        self.waiting: tuple[Terms, Tensor] | None = None
        self.hooks = [
            param.register_hook(self._before_accumulating),
            param.register_post_accumulate_grad_hook(self._after_accumulating),
        ]
        RECEIVERS[id(param)] = self

    def detach(self) -> None:
        for hook in self.hooks:
            hook.remove()
        del RECEIVERS[id(self.param)]

    def check_lookup(self) -> None:
        if averaged_by_running_ddp(self.param):
            self.refuse(
                "every rank of a DistributedDataParallel has a copy of it, and these would drift "
                "apart; shard the tables with shard_tables, or remove the handle"
            )

    def receive(self, terms: Terms) -> None:
        reconnect_hooks(self.param)
        self.passes.append(backward_pass_id())
        self.received = terms
        self.stream = torch.cuda.current_stream(self.param.device) if self.param.is_cuda else None

    def refuse(self, problem: str) -> NoReturn:
        raise RuntimeError(f"{self.name} is updated in the backward pass, but {problem}")

    @property
    def is_scaled(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    def _before_accumulating(self, grad: Tensor | None) -> None:
        # A pass that raised, or that did not reach the table, may have left terms of its own.
        uses, terms = self.passes.count(backward_pass_id()), self.received
        if uses:
            self.passes, self.received = [n for n in self.passes if n != backward_pass_id()], None
        elif grad is None:
            return
        if not is_accumulating():
            if uses:
                self.refuse("torch.autograd.grad asks for its gradient; remove the handle first")
            return
        _check_hooks(self.name, self.param)  # Any that came after ours, and have yet to run.
        self.drop_if_skipped()
        is_first = self.used_options is None and self.waiting is None
        if not is_first or uses + (grad is not None) > 1 or (uses and terms is None):
            self.refuse(
                "it would get a second update before optimizer.step(). It can be used once in each "
                "step, and gradients cannot accumulate. Let features share a table in one call, or "
                "remove the handle"
            )
        if uses and not _is_empty(self.param.grad):
            self.refuse("it already has a gradient; call zero_grad() first")
        if uses:
            self._follow_stream(terms)
            (self._wait_for_scaler if self.is_scaled else self._update)(terms)

    def _follow_stream(self, terms: Terms) -> None:
        """Autograd orders streams only for the gradients that it carries."""
        if self.stream is not None and self.stream != (own := torch.cuda.current_stream()):
            own.wait_stream(self.stream)
            for x in terms:
                if isinstance(x, Tensor):
                    x.record_stream(own)

    def _after_accumulating(self, param: Tensor) -> None:
        """For lookups that give a sparse gradient, as torch's do."""
        grad, is_due = param.grad, self.used_options is None and not self.is_scaled
        if is_due and grad is not None and grad.is_sparse:
            self._update(gradient_terms(param, grad.detach()))
            param.grad = None

    def _update(self, terms: Terms, scale: float = 1.0) -> None:
        optimizer = self.optimizer()
        group, index = optimizer._find(self.param)
        with torch.no_grad():
            optimizer._check_state_shapes(group, self.param)
            optimizer._check_supported(group, self.param)
            optimizer._update_with_kernel(group, self.param, index, terms, scale)
        self.used_options = group | {"lr": float(group["lr"])}

    def _wait_for_scaler(self, terms: Terms) -> None:
        """A gradient that is yet to come may overflow, and the scaler then skips the whole step.

        So the terms wait for that step. The scaler gets a stand-in of one row, which is NaN if they
        are not finite and otherwise 1. Once it is unscaled, it is the factor for the terms.
        """
        # Copies, since these may share memory with another gradient, which is unscaled in place.
        weights = None if terms.weights is None else terms.weights.detach().clone()
        terms = terms._replace(values=terms.values.clone(), weights=weights)
        param, parts = self.param, [x for x in (terms.values, weights) if x is not None]
        mark = 1 + sum(x.sum(dtype=torch.promote_types(x.dtype, torch.float32)) * 0 for x in parts)
        row = torch.ones_like(param[:1]).mul_(mark)
        indices = torch.zeros(1, len(row), dtype=torch.int64, device=param.device)
        param.grad = torch.sparse_coo_tensor(indices, row, param.shape, check_invariants=False)
        self.waiting = terms, self.scaler.scale(torch.ones((), device=param.device))

    def drop_if_skipped(self) -> None:
        """Waiting terms are the gradient, so `zero_grad` drops them. So does a skipped step."""
        if self.waiting is not None and (
            _is_empty(self.param.grad) or self.scaler.get_scale() != float(self.waiting[1])
        ):
            self.waiting = self.param.grad = None

    def start_step(self) -> Group | None:
        """Allows the next update. Returns the options of the last one, if there was one."""
        used, self.used_options = self.used_options, None
        self.passes, self.received = [], None
        return used

    def finish_step(self, optimizer: RowSparseOptimizer, group: Group, used: Group | None) -> None:
        """Raises unless the update was the one that this step would have made, or makes it now."""
        if optimizer is not self.optimizer():
            self.refuse("by another optimizer; remove that one's handle first")
        if used is not None:
            if not _is_empty(self.param.grad):
                self.refuse("it has since got a gradient as well, which would update it again")
            for name in optimizer.defaults:
                if (float(group[name]) if name == "lr" else group[name]) != used[name]:
                    self.refuse(
                        f"{name} changed between that pass and optimizer.step(); set it before "
                        "the backward pass"
                    )
            self.param.grad = None
        self.drop_if_skipped()
        if self.waiting is not None:
            stand_in: Any = self.param.grad
            self._update(self.waiting[0], float(stand_in._values().flatten()[:1].sum()))
            self.waiting = self.used_options = self.param.grad = None


class Handle:
    """What `update_in_backward` returns. There is no need to keep it."""

    def __init__(self, tables: list[_Table], optimizer: RowSparseOptimizer) -> None:
        self._tables = tables
        self._detach = weakref.finalize(optimizer, _detach_all, tables)

    def remove(self) -> None:
        """Gives the tables ordinary sparse gradients again."""
        for table in self._tables:
            table.drop_if_skipped()
            if table.waiting is not None:
                table.refuse("its update waits for scaler.step(); remove the handle after that")
        self._detach()


def _detach_all(tables: list[_Table]) -> None:
    while tables:
        tables.pop().detach()


@functools.cache
def _watch_zero_grad() -> None:
    """`Module.zero_grad` has no hook, and leaves no trace on a table that has no gradient."""
    original = Module.zero_grad

    @functools.wraps(original)
    def zero_grad(self: Module, set_to_none: bool = True) -> None:
        original(self, set_to_none)
        if any(table.used_options is not None for table in list(RECEIVERS.values())):
            refuse_to_discard(self.parameters())

    Module.zero_grad = zero_grad  # type: ignore[method-assign]


def _named_tables(module: Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, layer in module.named_modules():
        is_bag = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if isinstance(layer, EmbeddingBagCollection) or (is_bag and layer.sparse):
            yield from layer.named_parameters(prefix, recurse=False)


def update_in_backward(
    module: Module, optimizer: RowSparseOptimizer, *, scaler: torch.amp.GradScaler | None = None
) -> Handle:
    """Has the backward pass update the tables in `module`, which then get no gradient.

    Keep calling `optimizer.step()` after each backward pass. It updates the other parameters.

    Args:
        module: its tables are those of collections and of embedding layers with `sparse=True`,
            as far as they are trained by `optimizer`.
        optimizer: one of `paddle_ops.optim`.
        scaler: the `GradScaler`, if there is one. The updates then wait for `scaler.step`.

    Returns:
        A handle whose `remove()` undoes this.

    >>> from paddle_ops.optim import SGD
    >>> tables = EmbeddingBagCollection([3, 2], 1)
    >>> _ = torch.nn.init.zeros_(tables.weight_1)
    >>> optimizer = SGD(tables.parameters(), lr=0.5)
    >>> handle = update_in_backward(tables, optimizer)
    >>> tables(torch.tensor([[2, 0], [2, 1]])).sum().backward()
    >>> tables.weight_1.flatten().tolist(), tables.weight_1.grad
    ([0.0, 0.0, -1.0, -0.5, -0.5], None)
    >>> optimizer.step()
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(optimizer, RowSparseOptimizer):
        kind = type(optimizer)
        raise TypeError(
            f"optimizer is a {kind.__module__}.{kind.__name__}, expected one of paddle_ops.optim"
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
    trained = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    names = {param: name for name, param in _named_tables(module) if param in trained}
    if not names:
        raise ValueError(
            "the optimizer trains no table of this module: expected an EmbeddingBagCollection, or "
            "an Embedding or EmbeddingBag with sparse=True"
        )
    for param, name in names.items():
        if updated_in_backward(param):
            raise ValueError(f"{name} is already updated in the backward pass; remove that handle")
        if is_dtensor(param):
            raise NotImplementedError(f"{name} is a DTensor; shard tables with shard_tables")
        optimizer._check_supported(optimizer._find(param)[0], param)
        _check_hooks(name, param)
    _watch_zero_grad()
    return Handle([_Table(name, p, optimizer, scaler) for p, name in names.items()], optimizer)
