"""Keeps tensors that kernels derive once and read many times: transposed patterns, sine tables."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch.utils._pytree import tree_map_only_

Value = TypeVar("Value")


class _Entry(Generic[Value]):
    def __init__(self, value: Value, like: torch.Tensor) -> None:
        self.value, self.captured = value, False
        if like.is_cuda:
            stream = torch.cuda.current_stream(like.device)
            self.built, self.streams = stream.record_event(), {stream.cuda_stream}

    def share_with_current_stream(self, device: torch.device) -> None:
        """Makes the stream wait for the value, and the allocator for the stream."""
        if torch._C._cuda_getCurrentRawStream(device.index) not in self.streams:
            stream: Any = torch.cuda.current_stream(device)
            stream.wait_event(self.built)
            tree_map_only_(torch.Tensor, lambda x: x.record_stream(stream), self.value)
            self.streams.add(stream.cuda_stream)


class Store(Generic[Value]):
    """A cache that is safe across CUDA streams and graphs. Racing threads at worst build twice."""

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry[Value]] = {}

    def get(self, key: Hashable, like: torch.Tensor, build: Callable[[], Value]) -> Value:
        """The value for `key`, ready for use on the device and current stream of `like`."""
        entry = self._entries.get(key)
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            if entry is None:  # What is built now holds nothing until a replay, so is not kept.
                return build()
            entry.captured = True  # What a graph reads must not be evicted.
        elif entry is None:
            entry = self._entries[key] = _Entry(build(), like)
            self._evict()
        elif like.is_cuda:
            entry.share_with_current_stream(like.device)
        return entry.value

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def _evict(self) -> None:
        if self._capacity is not None:
            evictable = [key for key, entry in list(self._entries.items()) if not entry.captured]
            for key in evictable[: -self._capacity]:
                self.discard(key)
