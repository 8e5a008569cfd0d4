PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv/oldest-triton

.PHONY: run test lint sanitize

run: $(READY)
	$(BIN)/tilework run

# Triton picks its interpreter when it is imported, so that level is a run of its own.
test: $(READY) $(OLDEST)
	$(BIN)/pytest -q -n auto --maxprocesses 8
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 8
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8 -m "not gpu" -k "compiles or test_compiled or policies_fit"

# On a GPU. Without PyTorch's allocator, each tensor is an allocation whose edges the tool can see.
# racecheck only reports: docs/architecture.md says what it is known to find.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name 'regex=_kernel$$'
sanitize: $(READY)
	$(SANITIZE) --tool memcheck --error-exitcode 1 $(BIN)/pytest -q -m gpu tests/test_properties.py
	$(SANITIZE) --tool racecheck $(BIN)/pytest -q -m gpu tests/test_properties.py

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
