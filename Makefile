PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv/oldest-triton

.PHONY: run test lint

run: $(READY)
	$(BIN)/tilework run

# Triton picks its interpreter when it is imported, so that level is a run of its own.
test: $(READY) $(OLDEST)
	$(BIN)/pytest -q -n auto --maxprocesses 8
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 8
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8 -m "not gpu" -k "compiles or test_compiled"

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

$(OLDEST): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0
