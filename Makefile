VENV ?= .venv
PYTHON ?= python3
CUDA_TESTS = $(addprefix tests/model/backends/test_,triton_server.py triton_engine.py triton_kernels.py triton_stacks.py sdpa_gpu.py)

.PHONY: install install-test-tools run test test-fast lint test-cuda test-triton test-large

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

run: install  ## make run ARGS="openai-community/gpt2 --port 8001"
	$(VENV)/bin/clearhead serve $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

install-test-tools:  ## the explorer's tests drive Chromium, and run the curl commands that the page shows
	tests/install-tools.sh

# With two workers, torch's threads would spin while they wait for a core.
test: install-test-tools lint
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-fast: install-test-tools install  ## without the tests marked slow
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2 --dist loadgroup -m "not slow" $(ARGS)

test-cuda: PYTHON = $(VENV)/bin/python
test-cuda: export PYTHONPATH := model:service:$(PYTHONPATH)
test-cuda:  ## installs nothing, so that PYTHON=python3 keeps a GPU machine's own torch
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --exhaustive --numprocesses logical --maxprocesses 16 $(CUDA_TESTS)
	mkdir -p build
	$(PYTHON) -m loadtests.gpu_tiles --output build/tiles.csv
	$(PYTHON) -m loadtests.gpu $(ARGS)

test-triton: install  ## without a GPU: the Triton kernels in the interpreter, and compiled for three GPU generations
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --exhaustive --numprocesses 2 tests/model/backends/test_triton_*.py $(ARGS)

test-large: install  ## more real checkpoints against transformers: downloads of 7 GB
	$(VENV)/bin/pytest -s --exhaustive -m exhaustive --ignore-glob '*/test_triton_*' tests
	$(VENV)/bin/pytest -s tests/optional/test_smollm2_360m.py

include deploy/targets.mk
include tests/optional/targets.mk
