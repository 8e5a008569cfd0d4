PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint

run: $(READY)
	$(BIN)/tilework run

# Triton picks its interpreter when it is imported, so that level is a run of its own.
test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 8
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# CPU builds of torch bring no Triton, so it is named too.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 triton --editable ".[dev]"
	touch $@
