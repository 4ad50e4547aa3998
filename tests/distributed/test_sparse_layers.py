"""Under DistributedDataParallel, the ranks' sparse layers have one pattern."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paddle_ops import SparseMatrix, nn, resize_for_checkpoint
from tests.nn.test_never_stale import INPUTS, OUTPUTS, assert_acts_like, new_layer
from tests.support import exact

pytestmark = pytest.mark.wiring


def layer_of(seed, nnz=400):
    torch.manual_seed(seed)
    return new_layer(nnz=nnz)


def wrapped(layer, is_compiled, **options):
    torch.compiler.reset()
    ddp = DistributedDataParallel(layer, **options)
    return torch.compile(ddp, backend="aot_eager") if is_compiled else ddp


def trained(ddp, calls=1):
    def run(x, grad):
        x = x.requires_grad_()
        out = sum(ddp(x) for _ in range(calls)) / calls
        out.backward(grad)
        return out, x.grad

    return run


def follow_the_first_ranks_load(rank, is_compiled):
    layer, source = layer_of(rank), layer_of(9)
    ddp = wrapped(layer, is_compiled)
    assert_acts_like(trained(ddp), layer_of(0))
    if rank == 0:
        layer.load_state_dict(source.state_dict())
    dist.broadcast(layer.values.data, 0)
    assert_acts_like(trained(ddp), source)
    for _ in range(2):
        assert_acts_like(trained(ddp, calls=2), source)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_ranks_follow_a_load_on_the_first_and_take_two_calls_in_a_step(world, is_compiled):
    world.run(follow_the_first_ranks_load, is_compiled)


def start_from_different_patterns(rank):
    layer = layer_of(rank)
    if rank == 1:  # Sorted entries need no `order`, so even the buffers' sizes differ.
        layer = nn.SparseLinear(SparseMatrix.csr(layer.indptr, layer.indices, None, (6, INPUTS)))
    ddp = wrapped(layer, False, broadcast_buffers=False)
    assert_acts_like(trained(ddp), layer_of(0))


def test_ranks_that_do_not_broadcast_buffers_still_share_the_pattern(world):
    world.run(start_from_different_patterns)


def keep_what_is_not_shared(rank):
    model = torch.nn.ModuleDict({"shared": layer_of(rank), "own": layer_of(rank)})
    model["graph"] = nn.SparseParameter(layer_of(rank, 5 + rank).weight.with_values(None))
    ignored = [name for name in model.state_dict() if name.startswith("own.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    DistributedDataParallel(model, broadcast_buffers=False)
    x = exact(3, INPUTS)
    assert torch.equal(model["shared"](x), layer_of(0)(x))
    assert torch.equal(model["own"](x), layer_of(rank)(x))
    assert model["graph"]().nnz == 5 + rank


def test_a_matrix_whose_values_are_not_shared_keeps_its_pattern(world):
    world.run(keep_what_is_not_shared)


def shard_save_and_load(rank, folder):
    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    saved = sharded(torch.nn.Sequential(layer_of(0)))
    dcp.save({"model": get_model_state_dict(saved)}, checkpoint_id=folder)
    with pytest.raises(ValueError, match="before fully_shard"):
        resize_for_checkpoint(
            sharded(torch.nn.Sequential(layer_of(1, 30))), folder, prefix="model."
        )
    for first in (layer_of(1, 30), torch.nn.Linear(INPUTS, OUTPUTS)):
        model = sharded(resize_for_checkpoint(torch.nn.Sequential(first), folder, prefix="model."))
        state = {"model": get_model_state_dict(model)}
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(model, state["model"])
        assert_acts_like(trained(model), layer_of(0))


def test_a_sharded_model_loads_another_number_of_entries(world, tmp_path):
    world.run(shard_save_and_load, tmp_path)
