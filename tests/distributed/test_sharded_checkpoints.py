"""A checkpoint of sharded tables opens on any number of ranks, and without sharding."""

import io
from collections import defaultdict
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from examples.measure import peak_bytes
from paddle_ops import nn, optim
from paddle_ops.distributed import shard_tables
from tests.distributed.recommenders import Job, assert_same
from tests.distributed.world import World, join, leave

pytestmark = [pytest.mark.wiring, pytest.mark.filterwarnings("ignore:torch.distributed is ")]


def state_of(model, optimizer):
    return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(model, optimizer)))


def load(model, optimizer, path):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=path)
    set_state_dict(model, optimizer, **state)


def take_one_step(rank, step, folder, style, setting, fused, device="cpu"):
    """After the first step a job starts from other values, so all must come from the checkpoint."""
    job = Job(style, setting, fused=fused, seed=step, device=device)
    if step:
        load(job.model, job.optimizer, folder / str(step))
    state = state_of(job.train([step]).model, job.optimizer)
    if step == 2 and device == "cpu":  # It needs a group that serves the CPU.
        dcp.async_save(state, checkpoint_id=folder / str(step + 1)).result()
    else:
        dcp.save(state, checkpoint_id=folder / str(step + 1))
    return job.results()


CASES = [("ddp", "rowwise", True), ("fully_shard", "adamw", True), ("ddp", "sgd", False)]


def test_training_moves_between_any_numbers_of_ranks(processes, tmp_path):
    for step, size in enumerate([2, 3, 2, 0, 3]):
        world = World(processes[:size])
        world.run(join, tmp_path / f"store{step}", size)
        try:
            for style, setting, fused in CASES:
                arguments = step, tmp_path / setting, style if size else "alone", setting, fused
                results = world.run(take_one_step, *arguments) or [take_one_step(0, *arguments)]
                expected = Job("alone", setting, fused=fused).train(range(step + 1)).results()
                assert_same(results, [expected] * len(results))
        finally:
            world.run(leave)


def test_nccl(nccl, tmp_path):
    for step, style in enumerate(["ddp", "alone", "fully_shard"]):
        results = take_one_step(0, step, tmp_path, style, "adamw", True, "cuda")
    assert_same(results, Job("alone", "adamw", fused=True, device="cuda").train(range(3)).results())


@pytest.fixture
def ranks(processes, tmp_path):
    world = World(processes)
    world.run(join, tmp_path / "store", world.size)
    yield world
    world.run(leave)


def load_plain_state_dicts(rank):
    alone, first, second = (
        Job("alone", "adamw").train(range(2)),
        *(Job("ddp", "adamw") for _ in "ab"),
    )
    for source, target in ((alone, first), (first, second)):
        target.model.load_state_dict(deepcopy(source.model.state_dict()))
        target.optimizer.load_state_dict(source.optimizer.state_dict())
    assert_same(second.train([2]).results(), deepcopy(alone).train([2]).results())
    assert_same(first.results(), alone.results())
    with pytest.raises(ValueError, match=r"weight_4 has shape \[51, 4\], expected 152 rows"):
        first.model.tables.load_state_dict({"weight_4": torch.ones(51, 4)})


def test_whole_and_sharded_state_dicts_load(ranks):
    ranks.run(load_plain_state_dicts)


def stage_and_join(rank, folder):
    """Training goes on while the copy is written. Then rank 0 hands out the joined file."""
    job, expected = (Job(style, "adamw").train([0]) for style in ("ddp", "alone"))
    stager = DefaultStager(StagingOptions(False, False, False, False))
    staged = stager.stage(state_of(job.model, job.optimizer))
    job.train([1])
    dcp.save(staged, checkpoint_id=folder / "parts")
    saved = defaultdict(dict)
    if rank == 0:
        dcp_to_torch_save(folder / "parts", folder / "whole.pt")
        saved = torch.load(folder / "whole.pt")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(job.model, saved["model_state_dict"], options=options)
    set_optimizer_state_dict(job.model, job.optimizer, saved["optim_state_dict"], options=options)
    assert_same(job.results(), expected.results())


def test_a_staged_checkpoint_becomes_one_file_that_the_first_rank_loads(ranks, tmp_path):
    ranks.run(stage_and_join, tmp_path)


def pickle_parts(rank):
    job = Job("ddp", "rowwise")
    for x in (job.model, job.model.state_dict(), job.optimizer.state_dict(), job.optimizer):
        with pytest.raises(TypeError, match="would lose the others"):
            torch.save(x, io.BytesIO())
    with pytest.raises(TypeError, match="would lose the others"):
        job.model.state_dict()["tables.weight_4"].share_memory_()


def test_one_ranks_rows_cannot_be_pickled_or_shared(ranks):
    ranks.run(pickle_parts)


def checkpoint_parameters(rank, path):
    tables = deepcopy(shard_tables(nn.EmbeddingBagCollection([30], 2))).double()
    with pytest.raises(dcp.CheckpointException, match=r"pass the model's state_dict\(\)"):
        dcp.save(dict(tables.named_parameters()), checkpoint_id=path)
    dcp.save({"weight_2": tables.weight_2.detach()}, checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match=r"pass the model's state_dict\(\)"):
        dcp.load(dict(tables.named_parameters()), checkpoint_id=path)


def test_parameters_cannot_stand_in_for_the_state_dict(ranks, tmp_path):
    ranks.run(checkpoint_parameters, tmp_path / "checkpoint")


def load_other_heights(rank, path):
    source = nn.EmbeddingBagCollection([20, 30, 25], 2)
    tables = shard_tables(nn.EmbeddingBagCollection([30, 20, 25], 2))
    before = tables.weight_2.clone()
    with pytest.raises(ValueError, match="differ in their sizes or their order"):
        tables.load_state_dict(source.state_dict())
    dcp.save(shard_tables(source).state_dict(), checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .* for _extra_state"):
        dcp.load(tables.state_dict(), checkpoint_id=path)
    assert torch.equal(tables.weight_2, before)


def test_a_checkpoint_of_other_heights_is_refused_and_changes_nothing(ranks, tmp_path):
    ranks.run(load_other_heights, tmp_path / "checkpoint")


def measure_save_and_load(rank, path):
    tables = shard_tables(nn.EmbeddingBagCollection([300_000], 16, device="meta"))
    optimizer = optim.Adagrad(tables.parameters())
    saving = peak_bytes(lambda: dcp.save(state_of(tables, optimizer), checkpoint_id=path), "cpu")
    return max(saving, peak_bytes(lambda: load(tables, optimizer, path), "cpu"))


def test_saving_and_loading_take_no_second_copy(ranks, tmp_path):
    share = 300_000 * 16 * 4 / ranks.size
    assert max(ranks.run(measure_save_and_load, tmp_path / "checkpoint")) < share / 4


def measure_first_state_dict(rank):
    tables = shard_tables(nn.EmbeddingBagCollection([300_000], 16, device="meta"))
    optimizer = optim.Adam(tables.parameters())
    return peak_bytes(lambda: state_of(tables, optimizer), "cpu")


def test_resuming_with_adam_takes_only_the_memory_of_its_state(ranks):
    for peak in ranks.run(measure_first_state_dict):
        assert peak == pytest.approx(2 * 300_000 * 16 * 4 / ranks.size, rel=0.05)
