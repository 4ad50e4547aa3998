"""Command-line options and `.npz` reading that the examples share."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

Data = TypeVar("Data")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected 1 or more")
    return int(text)


def _device(name: str) -> torch.device:
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in usable:
        raise argparse.ArgumentTypeError(f"got {name}, but torch can use only {', '.join(usable)}")
    return torch.device(name)


def make_parser(description: str | None, data_help: str) -> argparse.ArgumentParser:
    """A parser with `--data` and `--device`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help=data_help)
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default) or cuda")
    return parser


@contextmanager
def process_group(args: argparse.Namespace) -> Iterator[None]:
    """Under torchrun, joins the other ranks and turns `args.device` into this rank's own."""
    if not dist.is_torchelastic_launched():
        yield
        return
    if args.device.type == "cuda":
        args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(args.device)
    dist.init_process_group(dist.get_default_backend_for_device(args.device))
    yield
    # Not after an error: its traceback keeps DistributedDataParallel alive, and torch can deadlock
    # if that outlives the group.
    dist.destroy_process_group()


def load_or_exit(load: Callable[[Path], Data], path: Path) -> Data:
    """Reports a bad `--data` in one line instead of a traceback."""
    try:
        return load(path)
    except (OSError, ValueError, IndexError, TypeError) as error:
        raise SystemExit(f"Cannot use {path}: {error}") from error


class Archive:
    """The arrays of an `.npz` file, handed out as checked tensors."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            try:
                self.arrays = {k: np.asarray(v) for k, v in np.lib.npyio.NpzFile(file).items()}
            except Exception as error:  # Damage raises errors of many types.
                raise ValueError(f"it is damaged, or not a plain .npz file: {error}") from error

    def array(self, key: str) -> np.ndarray:
        if key not in self.arrays:
            raise ValueError(f"it has no array {key!r}, only {', '.join(self.arrays)}")
        return self.arrays[key]

    def numbers(self, key: str, count: int) -> Tensor:
        """A vector of `count` finite float32."""
        array = self.array(key)
        if array.dtype.kind not in "biuf" or array.shape != (count,):
            raise ValueError(f"{key} is {array.dtype}{list(array.shape)}, expected {count} numbers")
        numbers = torch.from_numpy(array.astype(np.float32))
        if not numbers.isfinite().all():
            raise ValueError(f"{key} holds NaN or infinity")
        return numbers

    def ids(self, key: str, limit: int = 2**31, count: int | None = None) -> Tensor:
        """A vector of `count` int64, or of any number but none, each in `[0, limit)`."""
        array = self.array(key)
        if array.dtype.kind not in "iu" or array.ndim != 1 or not array.size:
            raise ValueError(f"{key} is {array.dtype}{list(array.shape)}, expected some integers")
        if count is not None and len(array) != count:
            raise ValueError(f"{key} has {len(array)} entries, expected {count}")
        if len(bad := np.flatnonzero((array < 0) | (array >= limit))):
            raise ValueError(f"{key}[{bad[0]}] is {array[bad[0]]}, expected 0 to {limit - 1}")
        return torch.from_numpy(array.astype(np.int64))
