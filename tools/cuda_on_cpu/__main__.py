"""Runs pytest with the CUDA kernels emulated on the CPU. Start it in the project's root."""

import argparse
import sys
from pathlib import Path

from tools.cuda_on_cpu.build import BuildError, build
from tools.cuda_on_cpu.launch import run_pytest
from tools.cuda_on_cpu.rewrite import RewriteError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="python -m tools.cuda_on_cpu [options] -- PYTEST_ARGUMENTS"
    )
    add = parser.add_argument
    add("--sources", nargs="+", type=Path, metavar="FILE", help="default: csrc/cuda/*.cu")
    add("--sanitize", action="store_true", help="catch out-of-range accesses")
    add("--reverse", action="store_true", help="run blocks and threads in reverse order")
    add("--every-kernel", action="store_true", help="fail if a kernel was never launched")
    add("--build-only", action="store_true", help="compile, and run no tests")
    split = argv.index("--") if "--" in argv else len(argv)
    options, pytest_arguments = parser.parse_args(argv[:split]), argv[split + 1 :]

    try:
        library = build(options.sources or sorted(Path("csrc/cuda").glob("*.cu")), options.sanitize)
    except (BuildError, RewriteError) as error:
        print(f"cuda_on_cpu: error: {error}", file=sys.stderr)
        return 2
    if options.build_only:
        return 0
    return run_pytest(
        library,
        pytest_arguments,
        sanitize=options.sanitize,
        reverse=options.reverse,
        every_kernel=options.every_kernel,
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
