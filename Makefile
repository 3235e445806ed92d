PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
# Without bytecode, each program that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run docs test test-real test-statistics lint bench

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

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
