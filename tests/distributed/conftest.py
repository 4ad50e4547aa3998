import pytest
import torch
import torch.distributed as dist

from tests.distributed.world import ON_LOOPBACK, World, join, leave, new_process


@pytest.fixture(scope="package")
def processes():
    pools = [new_process() for _ in range(3)]
    yield pools
    for pool in pools:
        pool.shutdown()


@pytest.fixture(scope="module", params=[3, 2])
def world(request, processes, tmp_path_factory):
    world = World(processes[: request.param])
    world.run(join, tmp_path_factory.mktemp("group") / "store", world.size)
    yield world
    world.run(leave)


@pytest.fixture
def nccl(monkeypatch):
    """Makes the test's own process the only rank of an NCCL group."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
