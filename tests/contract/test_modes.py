"""Autocast, checkpointing, inference mode, flop counting, worker processes and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from tests.contract.case import Case, assert_identical
from tests.contract.sample import LARGE
from tests.contract.table import ROWS, each_row

pytestmark = pytest.mark.wiring


@each_row()
def test_autocast(row, device):
    for low in (torch.bfloat16, torch.float16):
        for dtype in (torch.float32, torch.float64):
            case = Case(row, device=device, dtype=dtype, exact=True)
            is_lowered = row.lowered and dtype == torch.float32
            results = case.results(torch.autocast(device, low)(case))
            assert results[0].dtype == (low if is_lowered else dtype)
            case.assert_matches(results, case.expected(), low if is_lowered else None)


@each_row()
def test_autocast_lets_lowered_activations_meet_float32_parameters(row, device):
    case = Case(row, device=device, dtype=torch.float32, exact=True)
    first, *others = case.leaves()
    leaves = (first.detach().bfloat16().requires_grad_(), *others)
    with row.expecting("mixed precision"):
        results = case.results(torch.autocast(device, torch.bfloat16)(case), leaves=leaves)
        case.assert_matches(results, case.expected(), torch.bfloat16)


@each_row()
def test_activation_checkpointing(row, device):
    case = Case(row, device=device)
    expected = case.results()
    assert_identical(case.results(partial(checkpoint, case, use_reentrant=False)), expected)

    leaves = case.leaves()
    result = checkpoint(case, *leaves, use_reentrant=True)
    result.backward(case.gradient_for(result))
    case.assert_matches([result, *(x.grad for x in leaves)], case.expected())


@each_row()
def test_inference_mode_leaves_nothing_that_spoils_training(row, device):
    case = Case(row, device=device)
    with torch.inference_mode():
        results = [case(*case.leaves()), Case(row, device=device)()]
    case.assert_matches(results, [case.reference()] * 2)
    case.assert_matches(case.results(), case.expected())


@each_row()
def test_flop_counter(row, device):
    case = Case(row, device=device)
    flops = case.evaluate(row.flops)
    with FlopCounterMode(display=False) as counter:
        result = case(case.leaves()[0])
        assert counter.get_total_flops() == flops
        result.sum().backward()
        assert counter.get_total_flops() == 2 * flops


def test_forked_workers(set_threads):
    set_threads(2)  # A pool that has run before the fork is what makes children hang.
    cases = [Case(row, LARGE) for row in ROWS]
    expected = [case() for case in cases]
    loader = DataLoader(
        cases,
        batch_size=None,
        collate_fn=lambda case: (case(), case.sample.coo),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for case, wanted, (result, matrix) in zip(cases, expected, loader, strict=True):
        case.assert_matches([result], [wanted.double()])
        assert_identical(matrix.coordinates(), case.sample.coo.coordinates())


@each_row(lambda row: row.takes("csr", "coo"))
def test_threads_share_one_matrix(row, device):
    count, expected = 4, Case(row, LARGE, device=device).results()
    barrier = threading.Barrier(count, timeout=120)

    def work(case):
        barrier.wait()
        return case.results()

    with ThreadPoolExecutor(count) as pool:
        for _ in range(3):  # Each time, they race to build a new pattern's transpose.
            case = Case(row, replace(LARGE, device=device))
            for results in pool.map(work, [case] * count):
                assert_identical(results, expected)
