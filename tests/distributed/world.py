"""Real processes on loopback, to each of which a test sends one function."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def join(rank, store, size):
    os.environ.update(ON_LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)


def leave(rank):
    dist.destroy_process_group()


class World:
    def __init__(self, processes):
        self.processes, self.size = processes, len(processes)

    def start(self, function, *args):
        return [p.submit(function, rank, *args) for rank, p in enumerate(self.processes)]

    def run(self, function, *args):
        return [future.result() for future in self.start(function, *args)]

    def errors(self, function, *args):
        errors = [future.exception() for future in self.start(function, *args)]
        return [f"{type(error).__name__}: {error}" for error in errors]
