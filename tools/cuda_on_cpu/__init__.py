"""Runs the CUDA kernels on the CPU, thread by thread, under the ordinary tests."""

import ctypes
import os
from collections import Counter


def launch_table() -> str:
    """One line per instantiation of a kernel: its launches so far, a tab, `name (file:line)`."""
    table = ctypes.CDLL(os.environ["CUDA_ON_CPU_LIBRARY"]).cuda_on_cpu_launch_table
    table.restype = ctypes.c_char_p
    return table().decode()


def launch_counts() -> Counter[str]:
    """How often this process has launched each kernel, by name. A call to CUB counts as "cub".

    Subtract an earlier result to get the launches of the calls in between.
    """
    counts: Counter[str] = Counter()
    for line in launch_table().splitlines():
        launches, site = line.split("\t")
        counts[site.partition(" ")[0]] += int(launches)
    return +counts
