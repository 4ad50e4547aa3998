import pytest

from paddle_ops.sequence import conv_routes
from tests.support import EMULATED


@pytest.fixture(autouse=True)
def _convolve_as_cuda_does(monkeypatch):
    """The emulator's tensors are on the CPU, which would pick the CPU's route."""
    if EMULATED:
        monkeypatch.setattr(conv_routes, "uses_tiles", lambda x: True)
