import pytest

from paddle_ops.sequence import conv_routes
from paddle_ops.sequence.conv_routes import Gaps, Windows
from tests.support import EMULATED


@pytest.fixture(autouse=True)
def _convolve_as_cuda_does(monkeypatch):
    """The emulator's tensors are on the CPU, which would pick the CPU's route."""
    if EMULATED:
        monkeypatch.setattr(conv_routes, "preferred_routes", lambda *problem: (Gaps, Windows))


@pytest.fixture(params=["own", "gaps", "windows"])
def route(request, monkeypatch, _convolve_as_cuda_does):
    """The device's own route, then each of the others. Tiles end inside sequences."""
    if request.param != "own":
        routes = (Gaps, Windows) if request.param == "gaps" else (Windows,)
        monkeypatch.setattr(conv_routes, "preferred_routes", lambda *problem: routes)
        monkeypatch.setattr(conv_routes, "TILE_ELEMENTS", 1000)
        monkeypatch.setattr(Gaps, "fits", lambda self, width: True)
    elif EMULATED:
        pytest.skip("the emulator has no route of its own")
    return request.param
