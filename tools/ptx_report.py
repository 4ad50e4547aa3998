"""Reports registers, spills and 16-byte loads of every CUDA kernel. It needs nvcc, but no GPU.

It fails if a kernel spills, or if one that works on packs of columns has no 16-byte load.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

FLAGS = ["-std=c++20", "-O3", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-Icsrc"]
WIDE_LOAD = re.compile(r"ld\.global[\w.:]*\.(v4\.[ubf]32|v2\.[ubf]64)")
# A tile holds four columns whatever their dtype, which in half precision are 8 bytes.
TILE_LOAD = re.compile(r"ld\.global[\w.:]*\.(v4\.\w+|v2\.[ubf](32|64))")
USAGE = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores.*?Used (\d+) registers",
    re.S,
)


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout


def kernels_in(source: Path, architecture: str) -> list[tuple[str, int, int, int, bool]]:
    """Name, registers, stack bytes, spilled bytes, and whether it has a 16-byte load."""
    nvcc = ["nvcc", f"-arch={architecture}"]
    includes = [f"-I{path}" for path in include_paths()]
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        output_of(*nvcc, *FLAGS, *COMMON_NVCC_FLAGS, *includes, "-ptx", source, "-o", ptx)
        usage = output_of(*nvcc, "-Xptxas=-v", "-cubin", ptx, "-o", ptx.with_suffix(".cubin"))
        bodies = dict(entry.split("(", 1) for entry in ptx.read_text().split(".entry ")[1:])
    return [
        (
            output_of("c++filt", name),
            int(registers),
            int(stack),
            int(spilled),
            bool((TILE_LOAD if "tiles_kernel" in name else WIDE_LOAD).search(bodies[name])),
        )
        for name, stack, spilled, registers in USAGE.findall(usage)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources", nargs="*", type=Path, default=sorted(Path("csrc/cuda").glob("*.cu"))
    )
    parser.add_argument("--arch", default="sm_90")
    args = parser.parse_args()
    groups, failures = defaultdict(list), []
    for source in args.sources:
        for name, registers, stack, spilled, is_wide in kernels_in(source, args.arch):
            if "cub::" in name:
                continue
            words = re.findall(
                r"paddle_ops::(?:\(anonymous namespace\)::)?(\w+)", name.split("> >(")[0]
            )
            is_packed = bool(re.search(r"_kernel<[\w:]+, [248]\b", name))
            groups[" ".join(list(dict.fromkeys(words))[:5])].append(
                (registers, stack, spilled, is_packed, is_wide)
            )
            if spilled or (is_packed and not is_wide):
                failures.append(name)
    print(f"{'kernel':84}registers stack spills  packed with 16-byte loads")
    for group, variants in sorted(groups.items()):
        registers, stack, spilled, packed, _ = zip(*variants)
        wide = sum(variant[3] and variant[4] for variant in variants)
        print(
            f"{group:84}{min(registers):4}-{max(registers):<4}"
            f"{max(stack):6}{max(spilled):7}  {wide} of {sum(packed)}"
        )
    sys.exit(
        "".join(["These kernels spill or lack 16-byte loads:\n", *failures]) if failures else 0
    )


if __name__ == "__main__":
    main()
