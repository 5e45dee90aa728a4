PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
# The models are small, so a process for each core beats a thread for each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all test-cuda test-wheel lint bench

demo: $(VENV)/.installed
	$(BIN)/gradproof demo

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not heavy and not cuda"

test-all: $(VENV)/.installed-all
	$(PYTEST) -m "not cuda"
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/wheel git

# The wheel, in an environment of its own with no extras, from outside the checkout.
test-wheel:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/wheel

test-cuda: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m cuda

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# OLMo's requirements would replace NumPy and rich, so it gets only what its model imports, in a folder of its own.
$(VENV)/.installed-all: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[jax,tensorflow]" triton
	$(BIN)/python -m pip install --quiet --target $(VENV)/olmo --no-deps ai2-olmo==0.6.0
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(VENV)/olmo boto3 cached-path datasets importlib-resources omegaconf
	touch $@
