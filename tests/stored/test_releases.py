"""Everything that a release stored opens, with the results that it had then."""

import io
import zipfile
from pathlib import Path

import pytest
import torch

from tests.stored import record

pytestmark = pytest.mark.wiring

FOLDER = Path(__file__).parent
ARCHIVES = sorted(FOLDER.glob("release_*.zip"))
SCHEMAS = list(map(torch._C.parse_schema, (FOLDER / "schemas_0.1.0.txt").read_text().splitlines()))


def each_file(folder, suffix=".pt"):
    files = [
        pytest.param(file, id=f"{archive.stem}-{file.name}")
        for archive in ARCHIVES
        for file in zipfile.Path(archive, folder + "/").iterdir()
        if file.name.endswith(suffix)
    ]
    assert files
    return pytest.mark.parametrize("file", files)


def stem(file):
    return Path(file.name).stem


def load(file, folder=None, **options):
    """Reads `file`, or its namesake in another folder."""
    if folder is not None:
        file = zipfile.Path(file.root, f"{folder}/{stem(file)}.pt")
    return torch.load(io.BytesIO(file.read_bytes()), **options)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_containers(archive):
    loaded = load(zipfile.Path(archive, "containers.pt"))
    for name, expected in record.containers().items():
        assert type(loaded[name]) is type(expected)
        torch.testing.assert_close(loaded[name].values, expected.values, rtol=0, atol=0)
        assert torch.equal(loaded[name].to_dense(), expected.to_dense())


@each_file("layers")
def test_state_dicts(file):
    stored, (layer, arguments) = load(file), record.new_layers()[stem(file)]
    layer.load_state_dict(stored["state"])
    torch.testing.assert_close(record.trained_once(layer, arguments), stored["results"])
    torch.testing.assert_close(layer.state_dict(), stored["state"], rtol=0, atol=0)


@each_file("modules")
def test_pickled_layers(file):
    layer, (new, arguments) = load(file, weights_only=False), record.new_layers()[stem(file)]
    assert repr(layer) == repr(new)
    results = record.trained_once(layer, arguments)
    torch.testing.assert_close(results, load(file, "layers")["results"])


@each_file("checkpoints")
def test_optimizer_checkpoints(file):
    (weights, state), (make, dtype) = load(file), record.OPTIMIZERS[stem(file)]
    model = record.new_model(dtype)
    optimizer = make(model.parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    record.take_steps(model, optimizer)
    torch.testing.assert_close(model.state_dict(), load(file, "resumed"))


@each_file("optimizers")
def test_pickled_optimizers(file):
    model, optimizer = load(file, weights_only=False)
    record.take_steps(model, optimizer)
    torch.testing.assert_close(model.state_dict(), load(file, "resumed"))


def load_program(file):
    return torch.export.load(io.BytesIO(file.read_bytes()))


@each_file("programs", ".pt2")
def test_exported_programs(file):
    arguments, expected = load(file, "programs")
    torch.testing.assert_close(load_program(file).module()(*arguments), expected)


def test_the_programs_hold_every_released_operator():
    files = zipfile.Path(FOLDER / "release_0.1.0.zip", "programs/").iterdir()
    targets = {
        node.target.overloadpacket.__name__
        for file in files
        if file.name.endswith(".pt2")
        for node in load_program(file).graph.nodes
        if getattr(node.target, "namespace", None) == "paddle_ops"
    }
    assert targets == {schema.name.removeprefix("paddle_ops::") for schema in SCHEMAS}


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_schemas_gain_only_last_arguments_with_defaults(released):
    def described(arguments):
        return [(argument.name, str(argument.real_type)) for argument in arguments]

    now = getattr(torch.ops.paddle_ops, released.name.removeprefix("paddle_ops::")).default._schema
    count = len(released.arguments)
    assert described(now.arguments[:count]) == described(released.arguments)
    assert described(now.returns) == described(released.returns)
    assert all(argument.has_default_value() for argument in now.arguments[count:])
