"""The tables that are updated in the backward pass, and who takes their gradients' terms."""

from typing import Any

from torch import Tensor

# By the id of the table, which its receiver keeps alive. optim/in_backward.py defines receivers.
RECEIVERS: dict[int, Any] = {}


def updated_in_backward(param: Tensor) -> bool:
    return id(param) in RECEIVERS
