"""Row-sparse steps by hand in stock PyTorch: merge the gradient, then update only its rows."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

# From ids, and a gradient for each id or for each bag of ids, to the distinct ids and their sums.
Merge = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# From the result of a merge to the updated table.
Update = Callable[[Tensor, Tensor], Tensor]


def _added(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    rows, inverse = ids.unique(return_inverse=True)
    each = grads[:, None].expand(-1, len(ids) // len(grads), -1).flatten(0, 1)
    return rows, grads.new_zeros(len(rows), grads.shape[1]).index_add_(0, inverse, each)


def _bagged(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    ordered, order = ids.sort()
    rows, counts = ordered.unique_consecutive(return_counts=True)
    if len(grads) < len(ids):
        order //= len(ids) // len(grads)
    return rows, F.embedding_bag(order, grads, counts.cumsum(0) - counts, mode="sum")


MERGES: dict[str, Merge] = {"unique+index_add": _added, "sort+bag": _bagged}


def _on_gathered(step: Callable[..., None], table: Tensor, buffers: int) -> Update:
    """Runs the fused step of one of torch's functional optimizers on copies of the rows."""
    tensors = [table, *(torch.zeros_like(table) for _ in range(buffers))]
    count = table.new_zeros(())

    def update(rows: Tensor, grad: Tensor) -> Tensor:
        parts = [tensor.index_select(0, rows) for tensor in tensors]
        param, *state = ([part] for part in parts)
        step(param, [grad], *state, state_steps=[count], fused=True, weight_decay=0, maximize=False)
        for tensor, part in zip(tensors, parts):
            tensor.index_copy_(0, rows, part)
        return table

    return update


def lazy_adam(table: Tensor) -> Update:
    """With the defaults of `torch.optim.Adam`."""
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
    return _on_gathered(partial(adam, max_exp_avg_sqs=[], **options), table, buffers=2)


def lazy_adagrad(table: Tensor) -> Update:
    """With the defaults of `torch.optim.Adagrad`."""
    return _on_gathered(partial(adagrad, lr=1e-2, lr_decay=0, eps=1e-10), table, buffers=1)
