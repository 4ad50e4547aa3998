"""Prints the values of ATEN_CPU_CAPABILITY below the one that torch picks on this machine."""

import torch

ORDER = ["default", "avx2", "avx512"]
best = torch.backends.cpu.get_cpu_capability().lower()
print(*ORDER[: ORDER.index(best)] if best in ORDER else [])
