PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that the project is developed against; `make test TORCH=torch==2.4.0` tries another.
TORCH ?= torch==2.13.0

.PHONY: test demo speed gpu-check dist

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

demo: $(VENV)/.view
	$(BIN)/sumi-refiner demo

speed: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed

# Installs nothing, so that it runs with no network: PYTHON must already have the train extra, pytest and scipy.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

dist: | $(BIN)/python
	$(BIN)/python -m pip install --quiet build twine
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/python -m twine check --strict dist/*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.bench $(VENV)/.view: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
