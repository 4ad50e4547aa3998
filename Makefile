# Every target does its own set-up, in .venv. docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
KERNELS := $(shell find csrc -type f)
SOURCES := setup.py pyproject.toml $(wildcard build_support/*.py) $(KERNELS)
INSTALL := $(BIN)/python -m pip install --quiet
EMULATOR := OMP_NUM_THREADS=1 $(BIN)/python -m tools.cuda_on_cpu --sanitize
# Without a GPU the CUDA kernels only have to compile, and one architecture shows that.
ARCHITECTURES = $(or $(TORCH_CUDA_ARCH_LIST),$(shell nvidia-smi -L >/dev/null 2>&1 || echo 7.5+PTX))
PYTEST_OPTIONS := -q -n $(WORKERS) --dist worksteal
# .venv may borrow this Python's packages, and pip then leaves their programs where they are.
BASE_PYTHON := $(shell command -v $(PYTHON) || echo $(PYTHON))
export PATH := $(abspath $(BIN)):$(PATH):$(dir $(BASE_PYTHON))

.PHONY: build tools emulator demo test test-cuda-on-cpu lint docs wheel benchmark sanitize \
  emulated-avx512 dist-check gpu-check gpu-check-quick ptx-report clean

build: $(VENV)/built
tools: $(VENV)/has-tools

$(VENV)/ready: | tools/make_venv.sh
	PYTHON=$(BASE_PYTHON) sh tools/make_venv.sh $(VENV)
	$(INSTALL) "setuptools>=77" ninja pybind11
	touch $@

# A full build serves the demo too, and reuses what the demo's build has compiled.
$(VENV)/built: $(VENV)/ready $(SOURCES)
	@echo "Compiling the kernels for every instruction set; the first time takes several minutes."
	TORCH_CUDA_ARCH_LIST="$(ARCHITECTURES)" $(INSTALL) --no-build-isolation --editable ".[test]"
	touch $@ $(VENV)/built-for-demo

$(VENV)/built-for-demo: $(VENV)/ready $(SOURCES)
	@echo "Compiling the kernels that this machine can run; the first time takes a few minutes."
	PADDLE_OPS_BUILD_FOR=this-machine $(INSTALL) --no-build-isolation --editable ".[examples]"
	touch $@

# After the build, so that two copies of pip never run at once.
$(VENV)/has-tools: tools/requirements.txt | $(VENV)/built
	$(INSTALL) --requirement $<
	touch $@

demo: $(VENV)/built-for-demo
	$(BIN)/python -m examples.tagger $(ARGS)

# Everything on the best instruction set, then the kernel tests on the others that this CPU has.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest $(PYTEST_OPTIONS) $(ARGS)
	for capability in $$($(BIN)/python tools/other_instruction_sets.py); do \
	  ATEN_CPU_CAPABILITY=$$capability OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest $(PYTEST_OPTIONS) -m "not wiring" $(ARGS) || exit; \
	done

emulator: $(VENV)/ready
	$(EMULATOR) --build-only

# Each order of threads hides some races, so the tests run in both.
test-cuda-on-cpu: build emulator
	$(EMULATOR) $(if $(ARGS),,--every-kernel) -- $(PYTEST_OPTIONS) -m "not wiring" $(ARGS)
	$(EMULATOR) --reverse -- $(PYTEST_OPTIONS) -m "not wiring" $(ARGS)
	$(EMULATOR) --reverse --sources tools/cuda_on_cpu/selftest/*.cu \
	  -- -q -p no:faulthandler tools/cuda_on_cpu/selftest

lint: tools
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	@find csrc tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' | \
	  xargs clang-format --dry-run --Werror

docs: build tools
	$(BIN)/python -m mkdocs build --strict

# torch brings its own libraries, and the CUDA runtime is linked in, so nothing is bundled.
wheel: $(VENV)/ready
	$(INSTALL) auditwheel patchelf
	rm -rf build/lib.* build/bdist.* build/wheel
	PADDLE_OPS_BUILD_FOR=any-machine PADDLE_OPS_CUDA=$${PADDLE_OPS_CUDA:-1} \
	  $(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel .
	$(BIN)/python -m auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' \
	  --wheel-dir dist build/wheel/*.whl

benchmark: build
	$(INSTALL) --no-build-isolation --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks cpu $(ARGS)

sanitize emulated-avx512: build
	bash tools/test_special_build.sh $@ $(ARGS)

dist-check: build
	bash tools/dist_check.sh

gpu-check: build
	$(BIN)/python tools/gpu_check.py $(ARGS)

gpu-check-quick: build
	$(BIN)/python tools/gpu_check.py --quick $(ARGS)

ptx-report: build
	$(BIN)/python tools/ptx_report.py $(ARGS)

clean:
	rm -rf build dist *.egg-info paddle_ops/*.so $(VENV)/built*
