# `make demo` and `make test` do all their own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(shell find csrc -type f)
SOURCES := setup.py pyproject.toml $(wildcard build_support/*.py) $(KERNELS)
EMULATOR := OMP_NUM_THREADS=1 $(BIN)/python -m tools.cuda_on_cpu
INSTALL := $(BIN)/python -m pip install --quiet
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: build demo test test-cuda-on-cpu lint benchmark sanitize emulated-avx512 dist-check \
  gpu-check ptx-report clean

build: $(VENV)/built

$(VENV)/ready: | tools/make_venv.sh
	PYTHON=$(PYTHON) sh tools/make_venv.sh $(VENV)
	$(INSTALL) "setuptools>=77" ninja pybind11
	touch $@

# A full build serves the demo too, and reuses what the demo's build has compiled.
$(VENV)/built: $(VENV)/ready $(SOURCES)
	@echo "Compiling the kernels for every instruction set; the first time takes several minutes."
	$(INSTALL) --no-build-isolation --editable ".[test]"
	touch $@ $(VENV)/built-for-demo

$(VENV)/built-for-demo: $(VENV)/ready $(SOURCES)
	@echo "Compiling the kernels that this machine can run; the first time takes a few minutes."
	PADDLE_OPS_BUILD_FOR=this-machine $(INSTALL) --no-build-isolation --editable ".[examples]"
	touch $@

demo: $(VENV)/built-for-demo
	$(BIN)/python -m examples.tagger $(ARGS)

# Everything on the best instruction set, then the kernel tests on the others that this CPU has.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)
	for capability in $$($(BIN)/python tools/other_instruction_sets.py); do \
	  ATEN_CPU_CAPABILITY=$$capability OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not wiring" $(ARGS) || exit; \
	done

# Each order of threads hides some races, so the sanitized pass takes the other one.
test-cuda-on-cpu: build
	$(EMULATOR) --every-kernel -- -q -n 2 --dist worksteal -m "not wiring" $(ARGS)
	$(EMULATOR) --reverse --sanitize -- -q -n 2 --dist worksteal -m "not wiring" $(ARGS)
	$(EMULATOR) --reverse --sanitize --sources tools/cuda_on_cpu/selftest/*.cu \
	  -- -q -p no:faulthandler tools/cuda_on_cpu/selftest

lint: build
	$(INSTALL) -r tools/lint-requirements.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) \
	  $(shell find tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

benchmark: build
	$(BIN)/python -m pip install --quiet matplotlib torch_geometric
	$(BIN)/python -m benchmarks cpu $(ARGS)

sanitize emulated-avx512: build
	bash tools/test_special_build.sh $@ $(ARGS)

dist-check: build
	bash tools/dist_check.sh

gpu-check: build
	$(BIN)/python tools/gpu_check.py $(ARGS)

ptx-report: build
	$(BIN)/python tools/ptx_report.py $(ARGS)

clean:
	rm -rf build dist *.egg-info paddle_ops/*.so $(VENV)/built*
