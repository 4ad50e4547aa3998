name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: |
          repository=https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64
          wget --quiet --directory-prefix "$RUNNER_TEMP" "$repository/cuda-keyring_1.1-1_all.deb"
          sudo dpkg --install "$RUNNER_TEMP/cuda-keyring_1.1-1_all.deb"
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cccl-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - name: Install torch without its CUDA libraries, which take gigabytes
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: bash .ci/run
