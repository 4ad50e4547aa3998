"""Keeps tensors that kernels derive once and read many times: transposed patterns, sine tables."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

Value = TypeVar("Value")


class Store(Generic[Value]):
    """A cache that is safe across CUDA streams and graphs. Racing threads at worst build twice."""

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._values: dict[Hashable, Value] = {}
        self._unfinished: dict[Hashable, torch.cuda.Event] = {}
        self._captured: set[Hashable] = set()

    def get(self, key: Hashable, like: torch.Tensor, build: Callable[[], Value]) -> Value:
        """The value for `key`, ready for use on the device and current stream of `like`."""
        value = self._values.get(key)
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            # What is built during capture holds nothing until a replay, so it cannot be kept;
            # what a graph reads must not be evicted.
            self._captured.add(key)
            return build() if value is None else value
        if value is None:
            value = build()
            if like.is_cuda:
                self._unfinished[key] = torch.cuda.current_stream(like.device).record_event()
            self._values[key] = value
            self._evict()
        elif (event := self._unfinished.get(key)) is not None:
            torch.cuda.current_stream(like.device).wait_event(event)
            if event.query():
                self._unfinished.pop(key, None)
        return value

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)
        self._unfinished.pop(key, None)
        self._captured.discard(key)

    def _evict(self) -> None:
        if self._capacity is not None:
            evictable = [key for key in list(self._values) if key not in self._captured]
            for key in evictable[: -self._capacity]:
                self.discard(key)
