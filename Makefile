PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
# Without bytecode, each program that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run docs test test-real test-ways test-statistics check-gpu lint bench

run: .venv/.base
	$(BIN)/python -m prh_jax.main --config=configs/tictactoe.py $(ARGS)

docs: .venv/.base
	$(BIN)/python docs/make_api.py

test: .venv/.test
	$(PYTEST) -m "not slow and not simulation" --ignore tests/real_size $(ARGS)

test-real: .venv/.real
	$(PYTEST) -m "slow and not simulation" $(ARGS)

test-statistics: .venv/.real
	XLA_FLAGS="$(XLA_FLAGS)" $(PYTEST) -m simulation $(ARGS)

# WAYS are those of tests/ways.py, besides the eager one that every other target uses.
WAYS ?= jit gpu tpu
test-ways: .venv/.test
	set -e; for way in $(WAYS); do $(PYTEST) tests -m oracle --way=$$way --ignore tests/real_size $(ARGS); done

check-gpu: .venv/.h100
	PYTHONPATH=.venv/h100 $(BIN)/python -m benchmarks.h100 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

# One install for all of CI, which imports a small part of PyTorch and so compiles only that.
.venv/.ci: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e '.[real,lint]'
	touch $@ .venv/.base .venv/.test .venv/.real .venv/.lint

# CUDA's compiler and JAX's plug-in lie apart, so that no other program looks for a GPU.
.venv/.h100: .venv/.base
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)'); \
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/h100 \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version 'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
