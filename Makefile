# `make demo` and `make test` do all their own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml $(wildcard csrc/*.cpp csrc/*/*)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: build demo test lint benchmark sanitize emulated-avx512 dist-check gpu-check ptx-report clean

build: $(VENV)/built

$(VENV)/ready: | tools/make_venv.sh
	PYTHON=$(PYTHON) sh tools/make_venv.sh $(VENV)
	touch $@

$(VENV)/built: $(VENV)/ready $(SOURCES)
	$(BIN)/python -m pip install --quiet "setuptools>=77" ninja pybind11
	@echo "Compiling the kernels; this takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[test]"
	touch $@

demo: build
	$(BIN)/python -m examples.tagger $(ARGS)

# Everything on the best instruction set, then the kernel tests on the others that this CPU has.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)
	for capability in $$($(BIN)/python tools/other_instruction_sets.py); do \
	  ATEN_CPU_CAPABILITY=$$capability OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not wiring" $(ARGS) || exit; \
	done

lint: build
	$(BIN)/python -m pip install --quiet -r tools/lint-requirements.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(SOURCES)) tools/*.h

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
	rm -rf build dist *.egg-info paddle_ops/*.so $(VENV)/built
