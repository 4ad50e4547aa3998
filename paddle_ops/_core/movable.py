"""The tensor methods that SparseMatrix and SelectedRows share, which training frameworks call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

Change = Callable[[Tensor], Tensor]
Container = TypeVar("Container", bound=type)


def assignable(cls: Container) -> Container:
    """Lets the fields of a frozen dataclass be replaced, which is how Lightning casts its copy.

    The class stays marked as frozen, since Dynamo traces operators such as `@` on no other.
    """
    del cls.__setattr__
    return cls


def _unchanged(x: Tensor) -> Tensor:
    return x


class Movable:
    """Integer indices and floating-point `values`, on one device."""

    __array_ufunc__ = None  # NumPy then leaves `array @ m` and `number * m` to our operators.

    values: Any
    device: Any

    def _changed(self, indices: Change, values: Change) -> Self:
        raise NotImplementedError

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Tensor.to`. A dtype applies to the values alone; `copy=True` copies everything."""
        # The device and flags come as Tensor.to reads them, from any of its forms.
        given = [x for x in args if isinstance(x, bool)]
        flags: dict[str, Any] = dict(zip(("non_blocking", "copy"), given))
        flags |= {name: kwargs[name] for name in ("non_blocking", "copy") if name in kwargs}
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return self._changed(lambda x: x.to(device, **flags), lambda x: x.to(*args, **kwargs))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        def move(x: Tensor) -> Tensor:
            return x.cuda(device, non_blocking)

        return self._changed(move, move)

    def float(self) -> Self:
        """With float32 values. Accelerate calls this on what a model returns in half precision."""
        return self.to(torch.float32)

    def detach(self) -> Self:
        """With values that are cut off from autograd. No memory is copied."""
        return self._changed(_unchanged, Tensor.detach)

    def clone(self) -> Self:
        """A copy of the indices and the values. Differentiable."""
        return self._changed(Tensor.clone, Tensor.clone)

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._changed(Tensor.pin_memory, Tensor.pin_memory)
