PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test lint notebooks performance gpu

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

notebooks: .venv/dev
	$(BIN)/python notebooks/build.py

# Stan joins the baselines where CMDSTAN names its installation.
performance: .venv/benchmarks
	$(BIN)/python benchmarks/bdr_speed.py --baselines numpyro $(if $(CMDSTAN),stan)
	$(BIN)/python benchmarks/embedding_speed.py
	$(BIN)/python benchmarks/loss_speed.py
	$(BIN)/python benchmarks/bag_speed.py
	$(BIN)/python benchmarks/real_tables.py --speed
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/sweep.py

gpu: .venv/dev
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/loss_speed.py --device cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables -e '.[dev]'
	touch $@

.venv/benchmarks: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables -e '.[benchmarks]'
	touch $@
