PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint headers gpu-test bench gpu-bench

demo: $(VENV)/.base
	$(BIN)/kernelmark demo

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 -m "not gpu"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With these, `make test` also checks our record layouts against each CUPTI release.
headers: | $(BIN)/pip
	$(BIN)/python -m tests.support.headers .peers/headers

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks.offline

# These two run in your own environment, which has the CUDA build of torch and kernelmark's dependencies.
gpu-test:
	KERNELMARK_STRICT=1 $(PYTHON) -m pytest -q -m gpu tests/live tests/gpu $(ARGS)

gpu-bench:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[test,viewers]"
	@touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[lint]"
	@touch $@
