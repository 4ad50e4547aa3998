#!/usr/bin/env bash
# Runs the kernel tests on a build of its own. The first argument is sanitize or emulated-avx512,
# and the others go to pytest; --hypothesis-profile=long makes it a long campaign.
set -euo pipefail
root=$PWD
kind=$1
target=$root/build/$kind
compiler=${CXX:-g++}
mkdir -p "$target"

PADDLE_OPS_CUDA=0 PADDLE_OPS_TEST_BUILD=$kind python setup.py --quiet \
  build --build-base "$target" --build-lib "$target/tree" >"$target.log" 2>&1 ||
  { cat "$target.log"; exit 1; }

# Run beside a copy of the tests, so that the checkout's own build is not the one imported.
cd "$target/tree"
rm -rf tests benchmarks examples tools build_support
cp -r "$root"/{tests,benchmarks,examples,tools,build_support,pyproject.toml} .
if [ "$kind" = sanitize ]; then
  # ASan must find libstdc++ when it starts, or the first C++ exception crashes it.
  LD_PRELOAD="$($compiler -print-file-name=libasan.so) $($compiler -print-file-name=libstdc++.so)"
  export LD_PRELOAD UBSAN_OPTIONS=print_stacktrace=1
  export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1
else
  export ATEN_CPU_CAPABILITY=avx2
fi
OMP_WAIT_POLICY=passive python -m pytest -q --capture=sys -m "not wiring" "${@:2}"
