from functools import partial

import numpy as np
import pytest
import torch

from examples import clicks, dlrm
from examples.ratings import generate_ratings
from tests.distributed.world import run_ranks

pytestmark = pytest.mark.wiring


def small_main(arguments):
    """The last batch has one sample, so some ranks get none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clicks, "HEIGHTS", [min(height, 60) for height in clicks.HEIGHTS])
        patch.setattr(dlrm, "generate_log", partial(clicks.generate_log, 6828))
        dlrm.main(arguments)


def losses(output):
    return [float(line.split()[-1]) for line in output.splitlines() if "log loss" in line]


def test_one_two_and_three_ranks_reach_the_same_loss(tmp_path, capsys):
    small_main(["--epochs", "3"])
    expected = losses(capsys.readouterr().out)
    assert expected[2] < expected[1] < expected[0] and expected[-1] < expected[-2]
    for epoch, ranks in enumerate([2, 3], 1):
        options = "--checkpoint", "run", "--epochs", str(epoch)
        first, *others = run_ranks(small_main, [tmp_path] * ranks, *options)
        assert losses(first)[0] == pytest.approx(expected[epoch - 1], abs=1.1e-4)
        assert ("resuming run after epoch 1" in first) == (epoch == 2) and not any(others)
    small_main(["--checkpoint", str(tmp_path / "run"), "--epochs", "3"])
    assert losses(capsys.readouterr().out) == pytest.approx(expected[2:], abs=1.1e-4)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["epoch-3"]


def write_ratings(path, count=2000):
    np.savez(path, **dict(zip(["user", "item", "rating"], generate_ratings(count, 50, 20))))
    return str(path)


def test_ratings_resume_past_an_unfinished_save_and_only_on_the_same_data(tmp_path, device, capsys):
    folder, data = tmp_path / "run", write_ratings(tmp_path / "a.npz")

    def train(epochs, *options):
        dlrm.main(["--device", device, "--data", data, "--epochs", str(epochs), *options])
        return losses(capsys.readouterr().out)

    saving = "--checkpoint", str(folder)
    train(2, *saving)
    (folder / "epoch-3").mkdir()
    (folder / "epoch-3" / "__0_0.distcp").write_text("cut short")
    with pytest.raises(SystemExit, match="has done 2 epochs, but --epochs is 1"):
        train(1, *saving)
    with pytest.raises(SystemExit, match="trained on other data"):
        train(3, *saving, "--data", write_ratings(tmp_path / "b.npz", 1000))
    with pytest.raises(SystemExit, match="File exists"):
        train(3, "--checkpoint", data)
    assert train(3, *saving) == pytest.approx(train(3)[2:], abs=1.1e-4)


def test_ranks_without_a_shared_disk_or_the_same_data_exit(tmp_path):
    folders = [tmp_path / "0", tmp_path / "1"]
    for output in run_ranks(small_main, folders, "--checkpoint", "run"):
        assert "not on a disk that all ranks share" in output
    for folder, count in zip(folders, [100, 200]):
        write_ratings(folder / "a.npz", count)
    for output in run_ranks(dlrm.main, folders, "--data", "a.npz"):
        assert output.startswith("exit: The ranks have different data")


def test_generated_ids_are_skewed_and_in_range():
    ids = clicks.skewed_ids(10_000, clicks.HEIGHTS, torch.Generator().manual_seed(0))
    assert ids.shape[1] == 26 and (ids >= 0).all() and (ids < torch.tensor(clicks.HEIGHTS)).all()
    assert (ids[:, -1] < clicks.HEIGHTS[-1] // 100).float().mean() > 0.6
