"""Keeps tensors that kernels derive once and read many times: transposed patterns, sine tables."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch

from paddle_ops._core.modes import is_capturing
from paddle_ops._core.torch_private import current_raw_stream, pytree

Value = TypeVar("Value")


class Kept(Generic[Value]):
    """Tensors that outlive the call that built them, ready for any CUDA stream."""

    def __init__(self, like: torch.Tensor, build: Callable[[], Value]) -> None:
        self.is_captured = False
        if not like.is_cuda:
            self._value = build()
            return
        stream = torch.cuda.current_stream(like.device)

        def build_on_stream() -> Value:
            with torch.cuda.stream(stream):
                return build()

        # This thread may be allocating from a CUDA graph's pool, where nothing may be kept.
        with ThreadPoolExecutor(1) as other_thread:
            self._value = other_thread.submit(build_on_stream).result()
        self.built, self._streams = stream.record_event(), {stream.cuda_stream}

    def get(self, like: torch.Tensor) -> Value:
        """Makes the current stream wait for the value, and the allocator for the stream."""
        if is_capturing(like):
            self.is_captured = True
        elif like.is_cuda and current_raw_stream(like.device) not in self._streams:
            stream: Any = torch.cuda.current_stream(like.device)
            stream.wait_event(self.built)
            for x in pytree.tree_leaves(self._value):
                if x.is_cuda:
                    x.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        return self._value


class Store(Generic[Value]):
    """The latest values of a pure function. Racing threads at worst build one twice."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Kept[Value]] = {}

    def get(self, key: Hashable, like: torch.Tensor, build: Callable[[], Value]) -> Value:
        kept = self._entries.get(key)
        if kept is None:
            if is_capturing(like):  # What is built now holds nothing until a replay.
                return build()
            kept = self._entries[key] = Kept(like, build)
            # What a graph reads must stay.
            evictable = [key for key, x in list(self._entries.items()) if not x.is_captured]
            for old in evictable[: -self._capacity]:
                self._entries.pop(old, None)
        return kept.get(like)
