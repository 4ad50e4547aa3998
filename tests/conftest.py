import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from paddle_ops._core.library import entry
from tests.support import DEVICES, EMULATED, fill_new_memory

settings.register_profile(
    "quick",
    max_examples=2 if EMULATED else 8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=500)
settings.load_profile("quick")

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

# Fills every new tensor with NaN, so that an element which no kernel writes shows.
torch.use_deterministic_algorithms(True, warn_only=True)
# The tests of convolutions expect cuBLAS, too, to round only once.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def pytest_addoption(parser):
    parser.addoption(
        "--no-fill", action="store_true", help="leave new tensors unwritten, as initcheck needs"
    )


def pytest_configure(config):
    torch.utils.deterministic.fill_uninitialized_memory = not config.getoption("--no-fill")


class TextExampleTests(pytest.Module):
    """A machine without a network may lack what these examples import."""

    def collect(self):
        for package in ("conllu", "tqdm"):
            pytest.importorskip(package)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name in ("test_corpus.py", "test_text_models.py"):
        return TextExampleTests.from_parent(parent, path=module_path)
    return None


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _unwritten_results_show(request):
    """Entries allocate past torch's fill of new CPU tensors."""
    with fill_new_memory(request.node.get_closest_marker("wiring") is None):
        yield


@pytest.fixture
def choices(monkeypatch, capfd):
    """`choices("fuse=1")` overrides kernel choices, and returns a function that lists them."""

    def reread():
        for device in DEVICES:
            entry("reread_config")(torch.empty(0, device=device))

    def configure(overrides=""):
        monkeypatch.setenv("PADDLE_OPS_CONFIG", f"print,{overrides}")
        reread()
        return lambda: set(re.findall(r"paddle_ops: (\S+=\S+)", capfd.readouterr().err))

    yield configure
    monkeypatch.undo()
    reread()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
