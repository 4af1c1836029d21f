PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# An NVRTC newer than the driver builds kernels that the driver cannot load, so the driver picks the release.
CUDA_MAJOR := $(or $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p'),13)
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c GPU)

.PHONY: demo test lint

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n auto

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A PyTorch that the system already has is reused: it is large, and matched to the driver.
$(BIN)/python:
	$(PYTHON) -m venv $(if $(filter 0,$(HAS_GPU)),,--system-site-packages) $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[cu$(CUDA_MAJOR)]" $(if $(filter 0,$(HAS_GPU)),,torch)
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[cu$(CUDA_MAJOR),dev]" $(if $(filter 0,$(HAS_GPU)),torch==2.13.0,torch)
	touch $@
