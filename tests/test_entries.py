"""Errors of the compiled library reach Python with their types."""

import pytest
import torch

from paddle_ops import sequence_expand, sequence_pool
from paddle_ops._core.build import WHY_NO_CUDA
from paddle_ops._core.library import entry

pytestmark = pytest.mark.wiring


def test_a_bad_argument_is_a_value_error_without_its_marker():
    with pytest.raises(ValueError, match=r"^offsets\[1\] is 9, expected at most 2"):
        sequence_pool(torch.ones(2, 1), torch.tensor([0, 9]))


def test_running_out_of_memory_raises_as_in_torch(device):
    rows = 2**31 - 1
    x, offsets = torch.ones(1, 2**20, device=device), torch.tensor([0, rows], device=device)
    with pytest.raises(torch.OutOfMemoryError, match=f"allocate {rows * 2**22} bytes"):
        sequence_expand(x, offsets, total=rows)
    assert sequence_pool(x, offsets.sign()).sum() == 2**20


@pytest.mark.skipif(WHY_NO_CUDA is None, reason="the CUDA kernels are loaded")
def test_a_cuda_tensor_is_told_why_there_are_no_kernels():
    entry("transposed_copy")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match="Got a CUDA tensor, but") as error:
        torch.ops.paddle_ops._transposed_copy.default.redispatch(keys, torch.ones(1, 1))
    assert WHY_NO_CUDA in str(error.value)
