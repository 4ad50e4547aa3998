import pytest
import torch

from tests.support import DEVICES

# Fills every new tensor with NaN, so that an element which no kernel writes shows.
torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
