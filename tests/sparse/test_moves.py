"""SparseMatrix and SelectedRows move like tensors: by hand, in frameworks and into programs."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

from paddle_ops import SelectedRows, SparseMatrix
from paddle_ops.segments import plans
from tests.sparse.graphs import small_graph
from tests.support import exact

pytestmark = pytest.mark.wiring


def batch():
    m = small_graph("coo", "cpu").pattern
    rows = SelectedRows(torch.tensor([4, 0, 4]), exact(3, 7), 5)
    return {"weighted": m.with_values(exact(10)), "rows": rows, "pattern": m}


def tensors_of(x):
    indices = [x.rows] if isinstance(x, SelectedRows) else list(x.pattern[:3])
    return indices if x.values is None else [*indices, x.values]


def assert_arrived(moved, given, device, dtype):
    for name, x in moved.items():
        assert type(x) is type(given[name]) and given[name].dtype in (torch.float32, None)
        assert x.dtype == (None if name == "pattern" else dtype)
        assert {part.device.type for part in tensors_of(x)} == {device}
        assert torch.equal(x.to_dense().cpu().float(), given[name].to_dense())


@pytest.mark.parametrize("name", ["weighted", "rows"])
def test_tensor_methods(name, device):
    x = batch()[name]
    x.values.requires_grad_()
    for copied in (x.clone(), x.to(copy=True), x.to("cpu", None, False, True), copy.deepcopy(x)):
        assert torch.equal(copied.to_dense(), x.to_dense()) and copied.values.requires_grad
        assert all(a.data_ptr() != b.data_ptr() for a, b in zip(tensors_of(copied), tensors_of(x)))
    for shared in (x.detach(), x.cpu(), x.to(torch.float32)):
        assert all(a.data_ptr() == b.data_ptr() for a, b in zip(tensors_of(shared), tensors_of(x)))
    assert not x.detach().values.requires_grad
    moved = x.cuda() if device == "cuda" else x
    assert moved.device.type == device
    moved.clone().cpu().to_dense().sum().backward()
    assert x.values.grad.eq(1).all()


def test_a_copy_keeps_its_transpose_between_calls(device):
    m = batch()["weighted"]
    for copied in (m.to(device, copy=True), copy.deepcopy(m)):
        first, second = (plans.for_entry(copied.pattern, by_columns=True)[6] for _ in range(2))
        assert first is not None and first is second


def test_a_copy_of_a_matrix_from_inference_mode_trains(device):
    with torch.inference_mode():
        m = batch()["weighted"].to(device)
    x = exact(7, 2, device=device).requires_grad_()
    (m.to(copy=True) @ x).sum().backward()
    assert torch.equal(x.grad[:, 0], m.to_dense().sum(0))


def test_a_lightning_batch_is_moved_and_cast(device, tmp_path):
    lightning, given, seen = pytest.importorskip("lightning"), batch(), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Parameter(torch.ones(7))

        def training_step(self, batch):
            seen.append(batch)
            return (batch["weighted"] @ self.x + batch["pattern"] @ self.x).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-true",
        max_steps=1,
        default_root_dir=tmp_path,
        **quiet,
    )
    model = Model()
    trainer.fit(model, DataLoader([given], batch_size=None))
    assert_arrived(seen[0], given, device, torch.bfloat16)
    assert torch.equal(model.x.cpu().float(), 1 - (given["weighted"] + given["pattern"]).sum(0))


def test_accelerate_moves_a_batch_and_widens_results(device):
    operations, given = pytest.importorskip("accelerate.utils.operations"), batch()
    assert all(x.device.type == "meta" for x in operations.send_to_device(given, "meta").values())
    moved = operations.send_to_device(given, device, non_blocking=True)
    halves = {name: x.to(torch.bfloat16) for name, x in moved.items()}
    assert_arrived(operations.convert_to_fp32(halves), given, device, torch.float32)


def test_workers_collate_a_batch_of_graphs():
    m = batch()["weighted"]
    (joined,) = DataLoader([m, m], batch_size=2, collate_fn=SparseMatrix.block_diag, num_workers=1)
    assert torch.equal(joined.to_dense(), torch.block_diag(m.to_dense(), m.to_dense()))


def test_a_data_loader_pins_every_tensor(monkeypatch):
    given, pinned = batch(), []
    if torch.cuda.is_available():
        (loaded,) = DataLoader([given], batch_size=None, pin_memory=True, num_workers=1)
        assert all(part.is_pinned() for x in loaded.values() for part in tensors_of(x))
    else:  # Only a GPU's driver can pin, so copies stand in for that.
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(+x) or pinned[-1])
        loaded = torch.utils.data._utils.pin_memory.pin_memory(given)
        assert {id(part) for x in loaded.values() for part in tensors_of(x)} == set(map(id, pinned))
    assert_arrived(loaded, given, "cpu", torch.float32)


class BothWays(torch.nn.Module):
    def forward(self, m, x):
        return m.T @ (m @ x), m.T @ m.sum(1), m.normalized("rows")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_a_matrix_of_another_size(strict, device, tmp_path):
    def inputs(rows, columns):
        m = SparseMatrix.from_dense(exact(rows, columns, device=device).relu())
        return m, exact(columns, 3, device=device)

    first, shapes = inputs(5, 8), torch.export.AdditionalInputs()
    shapes.add(first)
    shapes.add(inputs(9, 13))
    program = torch.export.export(BothWays(), first, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    for given in (inputs(30, 4), inputs(6, 6)):
        for found, expected in zip(loaded(*given), BothWays()(*given), strict=True):
            assert torch.equal(found.to_dense(), expected.to_dense())
    with pytest.raises(ValueError, match="transposed"):
        loaded(inputs(6, 6)[0].T, given[1])
