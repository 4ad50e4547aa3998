"""Real processes on loopback, to each of which a test sends one function."""

import faulthandler
import io
import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def new_process():
    """Forked from a server that has done the slow imports, and has never used a thread or a GPU."""
    context = multiprocessing.get_context("forkserver")
    slow = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest"]
    context.set_forkserver_preload(slow)
    return ProcessPoolExecutor(1, context)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, folder, *arguments):
    """The output of a run in `folder`, which must succeed."""
    settings = {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = ["-m", "torch.distributed.run", *address, "--nproc-per-node", str(ranks)]
    run = subprocess.run(
        [sys.executable, *command, *arguments],
        cwd=folder,
        env=os.environ | ON_LOOPBACK | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def _run_as_rank(main, arguments, folder, settings):
    faulthandler.dump_traceback_later(200, exit=True)  # A hang fails the test.
    os.chdir(folder)
    os.environ.update(settings)
    torch.set_num_threads(1)
    with redirect_stdout(io.StringIO()) as output:
        try:
            main(arguments)
        except SystemExit as error:
            return f"exit: {error}"
    return output.getvalue()


def run_ranks(main, folders, *arguments):
    """What each rank prints or exits with, given torchrun's variables. It is far quicker."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(folders)}
    with ExitStack() as stack:
        futures = []
        for rank, folder in enumerate(folders):
            folder.mkdir(exist_ok=True)
            own = common | ON_LOOPBACK | {"RANK": rank, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": 0}
            settings = {name: str(value) for name, value in own.items()}
            process = stack.enter_context(new_process())
            futures.append(process.submit(_run_as_rank, main, arguments, folder, settings))
        return [future.result() for future in futures]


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
