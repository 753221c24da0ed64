PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
OLDEST_PYTHON ?= python3.11
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
PYTEST := pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-newest test-oldest lint docs notebooks performance gpu

demo: .venv/package
	$(BIN)/bpd demo

# One thread a worker: the tests are small, and the workers would fight over the cores.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# Each builds its own environment afresh, since what is newest changes from day to day.
test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet editables -e '.[test]'
	OMP_NUM_THREADS=1 .venv-newest/bin/$(PYTEST)

test-oldest:
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python .ci/oldest-versions > .venv-oldest/oldest.txt
	.venv-oldest/bin/python -m pip install --quiet -c .venv-oldest/oldest.txt editables -e '.[test]'
	OMP_NUM_THREADS=1 .venv-oldest/bin/$(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site opens at site/html/index.html. Any warning, such as a broken link, fails the build.
docs: .venv/dev
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site/html
	cp site/html/README.html site/html/index.html

notebooks: .venv/dev
	$(BIN)/python notebooks/build.py

# Stan joins the baselines where CMDSTAN names its installation.
performance: .venv/benchmarks
	$(BIN)/python benchmarks/bdr_speed.py --baselines numpyro $(if $(CMDSTAN),stan stan-tuned)
	$(BIN)/python benchmarks/bdr_speed.py --scaling
	$(BIN)/python benchmarks/embedding_speed.py
	$(BIN)/python benchmarks/loss_speed.py
	$(BIN)/python benchmarks/bag_speed.py
	$(BIN)/python benchmarks/real_tables.py --speed
	$(BIN)/python benchmarks/score_speed.py
	$(BIN)/python benchmarks/own_model_speed.py
	$(BIN)/python benchmarks/cli_speed.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/sweep.py

gpu: .venv/cuda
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

.venv/cuda: .venv/dev
	$(INSTALL) -e '.[cuda]'
	touch $@
