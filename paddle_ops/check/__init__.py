"""`python -m paddle_ops check`: runs the kernels on this machine, and compares their results and
gradients with those of plain PyTorch in float64 on the CPU."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from paddle_ops._core.build import why_not_on_gpu
from paddle_ops.check.case import TOLERANCES, Case, Route
from paddle_ops.check.cases import CASES
from paddle_ops.check.sample import LAYOUTS, Sample

DTYPES = list(TOLERANCES)
Results = dict[str, Tensor]


def _results(route: Route, sample: Sample) -> Results:
    """What `route` returns, and the gradient of each input that it reads."""
    returned = route(sample)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results = {f"result {number}": out for number, out in enumerate(outputs, 1)}
    if learnt := [out for out in outputs if out.requires_grad]:
        weights = [sample.numbers("gradient", *out.shape).to(out.dtype) for out in learnt]
        inputs = list(sample.inputs.values())
        gradients = torch.autograd.grad(learnt, inputs, weights, materialize_grads=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(sample.inputs, gradients)}
    return {name: tensor.detach().to_dense().cpu() for name, tensor in results.items()}


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest error, relative to the element's size plus that of a typical element."""
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point() or expected.numel() == 0:
        return 0 if torch.equal(actual.to(expected.dtype), expected) else math.inf
    typical = expected.square().mean().sqrt().clamp(min=1e-2)
    errors = (actual.double() - expected).abs() / (expected.abs() + typical)
    return errors.nan_to_num(math.inf, math.inf).max().item()


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def _cell(
    case: Case, expected: dict[str, Results], device: str, dtype: torch.dtype
) -> tuple[str, str | None]:
    """A cell of the table, and what went wrong, if anything did."""
    worst = 0.0
    for layout, wanted in expected.items():
        where = f"{case.name}, {device}, {dtype}, {layout}"
        try:
            results = _results(case.ours, Sample(layout, device, dtype, device))
        except Exception as error:  # Whatever it is, it belongs in the report.
            return "ERROR", f"{where}: {_said(error)}"
        for name, tensor in wanted.items():
            distance = _error(results[name], tensor) if name in results else math.inf
            if distance > case.tolerances[dtype]:
                return "WRONG", f"{where}: {name} is off by {distance:.1e}"
            worst = max(worst, distance)
    return f"{worst:.0e}" if worst else "exact", None


def _cells(case: Case, device: str) -> list[tuple[str, str | None]]:
    """One for each dtype."""
    try:
        samples = {layout: Sample(layout, "cpu", torch.float64, device) for layout in LAYOUTS}
        expected = {layout: _results(case.plain, sample) for layout, sample in samples.items()}
    except Exception as error:  # That of dropout asks the device, which may have faulted.
        return [("ERROR", f"{case.name}, {device}, reference: {_said(error)}")] * len(DTYPES)
    return [_cell(case, expected, device, dtype) for dtype in DTYPES]


def check(cases: Sequence[Case], devices: Sequence[str]) -> list[str]:
    """Prints a row per case as it goes, and returns the failures."""
    columns = [(device, dtype) for device in devices for dtype in DTYPES]
    width = max(len(case.name) for case in cases)

    def print_row(name: str, cells: list[str]) -> None:
        print(name.ljust(width), *(cell.rjust(8) for cell in cells), flush=True)

    print_row("Largest relative error", [device for device, _ in columns])
    print_row("", [str(dtype).removeprefix("torch.") for _, dtype in columns])
    failures = []
    for case in cases:
        cells = [cell for device in devices for cell in _cells(case, device)]
        print_row(case.name, [text for text, _ in cells])
        failures += [failure for _, failure in cells if failure]
    return failures


def main(names: Sequence[str] = ()) -> int:
    """Checks the CPU and the current GPU, and returns the exit status."""
    cases = [case for case in CASES if not names or any(name in case.name for name in names)]
    if not cases:
        print(f"No operator's name holds {' or '.join(names)}.")
        return 2
    devices, failures, start = ["cpu"], [], time.monotonic()
    if not torch.cuda.is_available():
        print("GPU:          none that torch can use, so only the CPU kernels are checked")
    else:
        major, minor = torch.cuda.get_device_capability()
        print(f"GPU:          {torch.cuda.get_device_name()}, compute capability {major}.{minor}")
        if problem := why_not_on_gpu(torch.cuda.current_device()):
            failures.append(f"The GPU was not checked: {problem}")
        else:
            devices.append("cuda")
            # The convolutions call cuBLAS and cuDNN, whose own rounding is not on trial.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print()
    failures += check(cases, devices)
    print("", *failures[:20], sep="\n")
    verdict = f"FAILED: {len(failures)} of the checks" if failures else "Passed: every check"
    print(f"{verdict}, on {' and '.join(devices)}, in {time.monotonic() - start:.0f} s.")
    return 1 if failures else 0
