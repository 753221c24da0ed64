PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test lint

demo: .venv/package
	$(BIN)/bpd demo

# One thread a worker: the tests are small, and the workers would fight over the cores.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables -e '.[dev]'
	touch $@
