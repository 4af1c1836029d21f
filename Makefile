PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q --no-compile

# An NVRTC newer than the driver builds kernels that the driver cannot load, so the driver picks the release.
CUDA_MAJOR := $(or $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p'),13)
HAS_GPU := $(filter-out 0,$(shell nvidia-smi -L 2>/dev/null | grep -c GPU))

# A Python whose PyTorch already uses the GPU needs nothing installed, and a compute node may have no network.
READY := $(PYTHON) -c 'import filelock, ml_dtypes, numpy, torch; assert torch.cuda.is_available()' 2>/dev/null

# Packages are installed without bytecode, which is quicker: Python then compiles only the modules in use, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint pin

demo:
	@if $(READY); then PYTHONPATH=src $(PYTHON) examples/demo.py; \
	else $(MAKE) --no-print-directory $(VENV)/demo.stamp && $(BIN)/python examples/demo.py; fi

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q -m gpu

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pin: $(VENV)/test.stamp
	$(BIN)/python -m tests.package.surface > tests/package/surface.txt

# A PyTorch that the system already has is reused: it is large, and matched to the driver.
$(BIN)/python:
	$(PYTHON) -m venv $(if $(HAS_GPU),--system-site-packages) $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[cu$(CUDA_MAJOR)]" $(if $(HAS_GPU),torch)
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[cu$(CUDA_MAJOR),dev]" $(if $(HAS_GPU),torch,torch==2.13.0)
	touch $@
