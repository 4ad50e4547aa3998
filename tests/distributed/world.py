"""Real processes on loopback, to each of which a test sends one function."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(folder, port, *arguments):
    """Runs one torchrun in `folder`, and returns the finished process."""
    settings = {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    command = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}".split()
    return subprocess.run(
        [sys.executable, *command, *arguments],
        cwd=folder,
        env=os.environ | ON_LOOPBACK | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )


def torchrun(ranks, folder, *arguments):
    """The output of a run that must succeed."""
    run = launch(folder, free_port(), "--nproc-per-node", str(ranks), *arguments)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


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
