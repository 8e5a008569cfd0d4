PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv/oldest-triton

.PHONY: run test test-all test-vllm lint sanitize

run: $(READY)
	$(BIN)/tilework run

# Triton picks its interpreter when it is imported, so that level is a run of its own. It is slow, so `test`
# takes a sample of each test's cases there, and compiles with the oldest Triton for Hopper alone.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
test: SAMPLE := --cases 3
test: COMPILED := test_launcher or has_moved or (h100 and (test_compiled or policies_fit))
test-all: COMPILED := test_launcher or has_moved or test_ordering or compiles or test_compiled or policies_fit
test test-all: $(READY) $(OLDEST)
	$(PYTEST)
	TRITON_INTERPRET=1 $(PYTEST) $(SAMPLE)
	PYTHONPATH=$(OLDEST) $(PYTEST) -m "not gpu" -k "$(COMPILED)"

# vLLM's engine on CPU tensors. Each version pins its own PyTorch, so each has an environment.
VLLMS := .venv/vllm-0.26.0 .venv/vllm-0.36.0
test-vllm: $(VLLMS:=/.ready)
	for each in $(VLLMS); do CUDA_VISIBLE_DEVICES= $$each/bin/pytest -q tests/serving || exit; done

# On a GPU. Without PyTorch's allocator, each tensor is an allocation whose edges the tool can see.
# racecheck only reports: docs/architecture.md says what it is known to find.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name 'regex=_kernel$$'
MEMCHECKED := tests/test_properties.py tests/formats/test_decoding.py \
	$(patsubst %,tests/moe/test_%.py,training low_rank decoding block_scales)
# The chain of overlapping calls captures a CUDA graph, which needs the allocator.
sanitize: $(READY)
	$(SANITIZE) --tool memcheck --error-exitcode 1 $(BIN)/pytest -q -m gpu -k "not chain" $(MEMCHECKED)
	$(SANITIZE) --tool racecheck $(BIN)/pytest -q -m gpu tests/test_properties.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_private.py

# CPU builds of torch bring no Triton, so it is named too.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 triton --editable ".[dev]"
	touch $@

.venv/vllm-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet vllm==$* pytest --editable ".[hf]"
	touch $@

$(OLDEST): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0
