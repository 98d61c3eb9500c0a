PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that the project is developed against; `make test TORCH=torch==2.4.0` tries another.
TORCH ?= torch==2.13.0

.PHONY: test demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

demo: $(VENV)/.view
	$(BIN)/sumi-refiner demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.view: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
