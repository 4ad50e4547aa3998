#!/usr/bin/env bash
# Installs the committed tree as users would, into fresh environments, and trains a model in each:
# from a wheel, an sdist and a git URL, with and without nvcc. The kernel tests run on a Clang build,
# and on the one wheel under each torch in TORCH_VERSIONS. The CPU sources are compiled for aarch64.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-7.5}

# A PATH with every program except nvcc.
mkdir no-nvcc
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
  [ -d "$folder" ] && find "$folder/" -mindepth 1 -maxdepth 1 ! -name nvcc -print0 |
    xargs -0 -r ln -s -t no-nvcc 2>/dev/null || true
done
without_nvcc() { env -u CUDA_HOME PATH="$work/no-nvcc" "$@"; }

new_environment() {
  rm -rf env
  python -m venv env
  env/bin/pip install --quiet "$1"
}

# Takes the route's name, and whether the CUDA kernels must have been built.
train() {
  echo "== $1"
  env/bin/python "$root/tools/train_installed.py" "$2"
  env/bin/python -m paddle_ops check | tail -n 1
}

run_tests() {
  env/bin/pip install --quiet "paddle_ops[test]"
  (cd source && OMP_WAIT_POLICY=passive ../env/bin/python -m pytest -q -n 2 -m "not wiring")
}

git clone --quiet "$root" source
python -m pip install --quiet build
python -m build --sdist --no-isolation --skip-dependency-check --outdir dist source >/dev/null

new_environment torch==2.13.0
env/bin/pip wheel --quiet --no-deps --wheel-dir dist dist/*.tar.gz
env/bin/pip install --quiet dist/*.whl
train "wheel, built from the sdist with nvcc" cuda

new_environment torch==2.13.0
without_nvcc env/bin/pip install --quiet dist/*.tar.gz
train "sdist, without nvcc" cpu

new_environment torch==2.13.0
without_nvcc CC=clang CXX=clang++ env/bin/pip install --quiet "git+file://$root"
train "git URL, without nvcc, with Clang" cpu
# Compilers differ in which multiplications they fuse, so in the last bits of a result.
rm -r source/paddle_ops # It would shadow the installed package.
run_tests

echo "== aarch64, compiled but not run"
headers=$(env/bin/python -c 'import torch; print(torch.__path__[0])')/include
find source/csrc/cpu -name '*.cpp' -print0 | xargs -0 -n 1 -P "$(nproc)" \
  aarch64-linux-gnu-g++ -std=c++20 -O1 -Wno-psabi -fvisibility=hidden \
  -DTORCH_TARGET_VERSION=0x020a000000000000 -Isource/csrc -isystem "$headers" -c

for requirement in ${TORCH_VERSIONS-torch==2.11.* torch}; do
  new_environment "$requirement"
  env/bin/pip install --quiet dist/*.whl
  train "the same wheel, under $requirement" cuda
  run_tests
done
