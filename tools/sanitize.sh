#!/usr/bin/env bash
# Runs the kernel tests under AddressSanitizer and UBSan, on a build of its own in build/sanitize.
# Arguments go to pytest; --hypothesis-profile=long makes it a long campaign.
set -euo pipefail
root=$PWD
target=$root/build/sanitize
compiler=${CXX:-g++}
mkdir -p "$target"

PADDLE_OPS_CUDA=0 PADDLE_OPS_SANITIZE=1 python setup.py --quiet \
  build --build-base "$target" --build-lib "$target/tree" >"$root/build/sanitize.log" 2>&1 ||
  { cat "$root/build/sanitize.log"; exit 1; }

# Run beside a copy of the tests, so that the checkout's own build is not the one imported.
cd "$target/tree"
rm -rf tests examples
cp -r "$root"/{tests,examples,pyproject.toml} .
# ASan must find libstdc++ when it starts, or the first C++ exception crashes it.
LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1 \
  UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive \
  python -m pytest -q --capture=sys -m "not wiring" "$@"
