# Each target sets up what it needs in $(VENV). It takes Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench accelerator install

demo: install
	$(BIN)/python launch/main.py --config=configs/demo.py --workdir=runs/demo
	$(BIN)/python launch/main.py eval --workdir=runs/demo --data=glyphs:hard --episodes=200 \
		--setting=transductive --method=protodiff,mixing,cosine_kmeans

test: lint
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: $(VENV)/with-dev,data
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks.speed.bench

# This installs nothing, so that it needs no network: it uses the Python that already has JAX.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(FLAGS)

install: $(VENV)/installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@ $(VENV)/installed
