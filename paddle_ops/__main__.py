"""Prints how paddle_ops was built, and checks its kernels on this machine."""

import argparse
import sys

from paddle_ops import describe_build

parser = argparse.ArgumentParser("python -m paddle_ops", description=__doc__)
commands = parser.add_subparsers(dest="command")
command = commands.add_parser("check", help="compare every kernel with plain PyTorch")
command.add_argument(
    "names", nargs="*", metavar="NAME", help="only operators whose names hold this"
)
arguments = parser.parse_args()

print(describe_build())
if arguments.command == "check":
    from paddle_ops.check import main

    sys.exit(main(arguments.names))
