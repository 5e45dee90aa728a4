PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
UV ?= $(BIN)/uv
# The models are small, so a process for each core beats a thread for each.
PARALLEL := -m pytest -n auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python $(PARALLEL)
DEFAULT := -m "not heavy and not cuda"
# What another release is most likely to break.
QUICK := tests/releases tests/gradients/test_cases.py tests/gradients/test_cuts.py tests/traces/test_record.py \
	tests/sources/test_hf.py tests/cli/test_check.py tests/test_pytest_plugin.py::test_a_failed_assert_shows_the_whole_report \
	--deselect tests/releases/test_interceptions.py::test_without_one_a_verdict_is_right_or_names_the_release
# The releases in which docs/faults-found.md reproduces its faults, and what they import beyond `.venv`.
FAULTY := liger-kernel==0.8.7 peft==0.22.0 pytorch-metric-learning==2.9.0 torch-geometric==2.8.1 xxhash

.PHONY: demo test test-all test-matrix test-upgrade test-cuda test-wheel lint bench docs

demo: $(VENV)/.installed
	$(BIN)/gradproof demo

test: $(VENV)/.installed-dev
	$(PYTEST) $(DEFAULT)

test-all: $(VENV)/.installed-all docs
	$(PYTEST) -m "not cuda"
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/wheel extras

# `.ci/stack` says what each stack holds.
test-matrix: test-on-oldest test-on-between test test-on-newest test-upgrade

test-on-%: stack-%
	OMP_NUM_THREADS=1 .stacks/$*/bin/python $(PARALLEL) $(DEFAULT)

quick-on-%: stack-%
	OMP_NUM_THREADS=1 .stacks/$*/bin/gradproof demo & demo=$$!; \
	OMP_NUM_THREADS=1 .stacks/$*/bin/python $(PARALLEL) $(DEFAULT) $(QUICK) && wait $$demo

stack-%: $(VENV)/.installed-dev
	UV=$(UV) .ci/stack $*

test-upgrade: stack-oldest stack-newest
	.ci/upgrade .stacks/oldest .stacks/newest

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

docs: $(VENV)/.installed-docs
	$(BIN)/python -m mkdocs build --strict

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

$(VENV)/.installed-docs: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	touch $@

# OLMo's requirements would replace NumPy and rich, so it gets only what its model imports, in a folder of its own.
$(VENV)/.installed-all: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[flax,tensorflow]" lightning onnxscript torchao triton
	$(BIN)/python -m pip install --quiet --target $(VENV)/olmo --no-deps ai2-olmo==0.6.0
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(VENV)/olmo boto3 cached-path datasets importlib-resources omegaconf
	$(BIN)/python -m pip install --quiet --target $(VENV)/faulty --no-deps $(FAULTY)
	touch $@
