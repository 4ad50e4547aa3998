import numpy as np
import pytest
import torch

from examples import recommender
from examples.inputs import load_or_exit
from examples.ratings import generate_ratings, load_ratings
from tests.distributed.world import run_ranks
from tests.optim.cases import assert_identical

pytestmark = pytest.mark.wiring

ARRAYS = {"user": [0, 1, 2, 0], "item": [1, 1, 0, 0], "rating": [3, 7, 5, 4]}


def train(checkpoint, epochs, *options):
    recommender.main(["--checkpoint", str(checkpoint), "--epochs", str(epochs), *options])
    return torch.load(checkpoint)


def test_learns_and_resumes_with_identical_results(tmp_path, device, capsys):
    whole = train(tmp_path / "whole.pt", 5, "--device", device)
    lines = capsys.readouterr().out.splitlines()
    of_the_mean, of_the_model = (float(line.split()[-1]) for line in lines[-2:])
    assert of_the_model < of_the_mean / 2
    train(tmp_path / "new" / "parts.pt", 2, "--device", device)
    capsys.readouterr()
    resumed = train(tmp_path / "new" / "parts.pt", 5, "--device", device)
    announcement = f"resuming {tmp_path / 'new' / 'parts.pt'} after epoch 2"
    assert capsys.readouterr().out.splitlines() == [announcement, *lines[2:]]
    assert_identical(resumed["model"], whole["model"])
    assert_identical(resumed["optimizer"]["state"], whole["optimizer"]["state"])


def on_two_nodes(folder, *options):
    """Runs ranks in `folder/0` and `folder/1`, which stand for disks that are not shared."""
    return run_ranks(recommender.main, [folder / "0", folder / "1"], *options)


def test_two_ranks_continue_like_one_process(tmp_path):
    train(tmp_path / "0" / "run.pt", 1)
    first, second = on_two_nodes(tmp_path, "--epochs", "2", "--checkpoint", "run.pt")
    assert first.count("training RMSE") == first.count("test RMSE") == 1
    assert not second
    expected = train(tmp_path / "one.pt", 2)["model"]
    torch.testing.assert_close(
        torch.load(tmp_path / "0" / "run.pt")["model"], expected, rtol=0, atol=1e-4
    )


def test_bad_checkpoint_ends_every_rank(tmp_path):
    (tmp_path / "0" / "run.pt").mkdir(parents=True)
    for output in on_two_nodes(tmp_path, "--checkpoint", "run.pt"):
        assert output.startswith("exit: Cannot use run.pt")


def test_different_ratings_end_every_rank(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        np.savez(tmp_path / str(rank) / "data.npz", **ARRAYS | {"rating": [rank, 7, 5, 4]})
    for output in on_two_nodes(tmp_path, "--data", "data.npz"):
        assert output.startswith("exit: The ranks have different ratings")


@pytest.mark.parametrize(
    ("change", "epochs", "message"),
    [
        ({"user": [0, 1, 2, 3]}, 3, "other ratings"),
        ({"user": [0, 2, 1, 0]}, 3, "other ratings"),
        ({"item": [1, 0, 1, 0]}, 3, "other ratings"),
        ({"rating": [3, 7, 5, 5]}, 3, "other ratings"),
        ({}, 1, "has done 2 epochs, but --epochs is 1"),
    ],
)
def test_checkpoint_of_another_run_is_refused_and_kept(
    write_npz, tmp_path, change, epochs, message
):
    path = tmp_path / "run.pt"
    train(path, 2, "--data", str(write_npz(ARRAYS)))
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=message):
        train(path, epochs, "--data", str(write_npz(ARRAYS | change)))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("text", "not a checkpoint"),
        ("other.pt", "not a checkpoint"),
        ("text/run.pt", "File exists"),
        (".", "Is a directory"),
        pytest.param("n" * 250, "too long", id="no room for the draft's name"),
    ],
)
def test_unusable_checkpoint_fails_before_training(tmp_path, capsys, name, message):
    (tmp_path / "text").write_text("junk\n")
    torch.save({"model": {}}, tmp_path / "other.pt")
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / name, 1)
    assert not capsys.readouterr().out


def test_the_order_of_the_file_does_not_matter(write_npz, capsys):
    ratings, outputs = generate_ratings(4000, 100, 50), []
    for order in (torch.arange(4000), ratings.users.argsort()):
        path = write_npz(dict(zip(ARRAYS, ratings.take(order))))
        recommender.main(["--data", str(path), "--epochs", "1"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


def test_a_resumed_run_tests_on_the_ratings_that_its_checkpoint_held_out(tmp_path):
    path, expected = tmp_path / "run.pt", train(tmp_path / "whole.pt", 2, "--held-out", "last")
    released = train(path, 1, "--held-out", "last")
    del released["held_out"]
    torch.save(released, path)
    with pytest.raises(SystemExit, match="trained with --held-out last"):
        train(path, 2, "--held-out", "random")
    assert_identical(train(path, 2)["model"], expected["model"])


def test_checkpoint_of_another_model_is_refused(tmp_path, monkeypatch):
    train(tmp_path / "run.pt", 1)
    monkeypatch.setattr(recommender, "FACTORS", 8)
    with pytest.raises(SystemExit, match=r"(?s)another model.*size mismatch"):
        train(tmp_path / "run.pt", 2)


def test_large_ids_cost_one_row_each(write_npz, tmp_path):
    large = {"user": [0, 2_000_000_000, 2**62, 0], "item": [2**40, 2**40, 7, 7]}
    models = [
        train(tmp_path / name, 1, "--data", str(write_npz(arrays)))["model"]
        for name, arrays in (("large.pt", ARRAYS | large), ("small.pt", ARRAYS))
    ]
    assert_identical(*models)


def test_damage_to_any_byte_is_harmless_or_named(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, **ARRAYS)
    whole, expected = path.read_bytes(), load_ratings(path).checksum()
    for i, byte in enumerate(whole):
        path.write_bytes(whole[:i] + bytes([byte ^ 0xFF]) + whole[i + 1 :])
        try:
            assert load_or_exit(load_ratings, path).checksum() == expected
        except SystemExit as error:
            assert "damaged" in str(error) or "no array" in str(error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": None}, "no array 'item'"),
        ({"user": [0, -1, 2, 0]}, r"user\[1\] is -1"),
        ({"rating": [1, 2]}, "expected 4 numbers"),
        ({"rating": [1, 2, float("nan"), 3]}, "NaN"),
        ({"user": [0], "item": [0], "rating": [1]}, "one rating"),
    ],
)
def test_bad_file_names_the_cause(write_npz, change, message):
    with pytest.raises(SystemExit, match=message):
        recommender.main(["--data", str(write_npz(ARRAYS | change))])
