"""The optimizers and clipping after `fully_shard`."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from paddle_ops import optim
from tests.optim.cases import assert_identical
from tests.support import assert_near

pytestmark = pytest.mark.wiring


def cpu_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def train(rank, is_sharded, name, options, norm_type):
    """All ranks take the same batch. The last layer has fewer rows than there are ranks."""
    torch.manual_seed(0)
    layers = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)
    model = torch.nn.Sequential(*layers).double()
    if is_sharded:
        fully_shard(model, mesh=cpu_mesh(), ignored_params={model[0].weight})
    optimizer, norms = getattr(optim, name)(model.parameters(), lr=0.1, **options), []
    set_state_dict(model, optimizer, **state_dicts(model, optimizer))
    for ids in torch.randint(9, (3, 7)):
        model(ids).square().sum().backward()
        norms.append(optim.clip_grad_norm_(model.parameters(), 0.5, norm_type))
        optim.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        set_state_dict(model, optimizer, **deepcopy(state_dicts(model, optimizer)))
    return [torch.stack(norms), *map(whole, model.parameters())]


def state_dicts(model, optimizer):
    return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(model, optimizer)))


@pytest.mark.parametrize(
    "case", [("Adagrad", {"rowwise": True}, 2), ("AdamW", {"foreach": True}, "inf")], ids=str
)
def test_training_beside_a_plain_table_equals_one_process(world, case):
    for results in world.run(train, True, *case):
        for actual, expected in zip(results, train(0, False, *case), strict=True):
            assert_near(actual, expected)


def round_half_steps(rank, placement):
    ones = torch.ones(24, 64, dtype=torch.bfloat16)
    param = torch.nn.Parameter(distribute_tensor(ones, cpu_mesh(), [placement]))
    param.grad = -torch.ones_like(param)
    optim.AdamW([param], lr=2**-8, weight_decay=0, stochastic_rounding=True).step()
    return (param.detach().to_local().double() - 1) * 2**7


def test_shards_round_independently_and_replicas_alike(world):
    first, *others = world.run(round_half_steps, Replicate())
    assert_identical(others, [first] * len(others))
    first, *others = world.run(round_half_steps, Shard(0))
    for other in others:  # The bounds are over 4 standard errors.
        assert other.mean().item() == pytest.approx(0.5, abs=0.1)
        assert (other == first).double().mean().item() == pytest.approx(0.5, abs=0.1)


def clip_partial_sums(rank):
    mesh = cpu_mesh()
    param = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate()]))
    param.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    return optim.clip_grad_norm_(param, 1).full_tensor(), whole(param.grad)


def test_a_gradient_that_is_still_to_be_summed_is_clipped_as_its_sum(world):
    for norm, grad in world.run(clip_partial_sums):
        assert norm == 2 * world.size
        assert_near(grad, torch.full((4,), 0.5))


def split_rows(rank):
    optim.Adagrad([distribute_tensor(torch.ones(2, 6), cpu_mesh(), [Shard(1)])], rowwise=True)


def test_rowwise_adagrad_refuses_rows_that_are_cut(world):
    assert all("needs whole rows" in error for error in world.errors(split_rows))
