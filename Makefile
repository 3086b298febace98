PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest release of PyTorch that we support and the newest that we have tried, and where their environments go.
TORCH_RELEASES ?= 2.7.0 2.16.0
TORCH_ENVS ?= .peers

.PHONY: demo test lint headers vllm sglang torch-releases gpu-test bench gpu-bench wheel

# With a GPU the demo runs live, which takes PyTorch.
demo: $(VENV)/.base $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(VENV)/.torch)
	$(BIN)/kernelmark demo

# These tests put a fake driver under PyTorch, which must not find a real GPU beside it.
test: $(VENV)/.test
	CUDA_VISIBLE_DEVICES=-1 $(BIN)/pytest -q -n 2 -m "not gpu"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	clang-format --dry-run --Werror $(filter %.h %.cpp %.cu,$(wildcard native/* tests/*/* examples/* benchmarks/*/*))
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror native/*.cpp
	clang-tidy --quiet native/*.cpp -- -std=c++17

# With these, `make test` also checks our record layouts against each CUPTI release.
headers: | $(BIN)/pip
	$(BIN)/python -m tests.support.headers .peers/headers

# With this, `make test` also runs a model through vLLM's compile and capture code.
vllm: | $(BIN)/pip
	$(BIN)/python -m tests.support.vllm_package .peers/vllm

# With this, `make test` also runs the monitor on SGLang's capture code.
sglang: vllm
	$(BIN)/python -m tests.support.sglang_package .peers/sglang

# The live tests on each of TORCH_RELEASES, with no GPU. The servers' are left out, because they pin their own PyTorch.
torch-releases: $(TORCH_RELEASES:%=$(TORCH_ENVS)/torch-%/.test)
	@status=0; for release in $(TORCH_RELEASES); do \
		echo "PyTorch $$release"; \
		CUDA_VISIBLE_DEVICES=-1 $(TORCH_ENVS)/torch-$$release/bin/python -m pytest -q -m "not gpu" \
			tests/live --ignore tests/live/test_vllm.py --ignore tests/live/test_monitor_sglang.py $(ARGS) || status=1; \
	done; exit $$status

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks.offline $(ARGS)

# These two run in your own environment, which has the CUDA build of torch and kernelmark's dependencies.
gpu-test:
	KERNELMARK_STRICT=1 $(PYTHON) -m pytest -q -m gpu tests/live tests/gpu $(ARGS)

gpu-bench:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

# A library needs the glibc and libstdc++ that it was built against, or newer ones. So the wheel is built with an old
# toolchain from conda-forge, and auditwheel checks that it fits every Linux on which PyTorch's own wheels run.
wheel: .peers/toolchain | $(BIN)/pip
	$(BIN)/pip install -q auditwheel build patchelf
	rm -rf build/wheel
	CXX=$(CURDIR)/.peers/toolchain/bin/x86_64-conda-linux-gnu-c++ $(BIN)/python -m build --outdir build/wheel
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --plat manylinux_2_28_x86_64 --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

.peers/toolchain:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge gxx_linux-64=10 sysroot_linux-64=2.17

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.torch: $(VENV)/.base
	-$(BIN)/pip install torch && touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[test,viewers]"
	@touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[lint]"
	@touch $@

$(TORCH_ENVS)/torch-%/.test: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[test]" torch==$*
	@touch $@
