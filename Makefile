# Each target sets up what it needs in a local virtual environment.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# The Python of Raspberry Pi OS 12, on which `runtime.py` must run.
PI_PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q --numprocesses=2 --dist=worksteal

.PHONY: demo test test-export test-examples test-backends test-runtime lint benchmark always

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# Most compiled functions in the tests run once, so optimizing them costs more time than it saves.
QUICK_XLA := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
test: $(VENV)/.test
	$(QUICK_XLA) $(PYTEST) -m "not slow and not examples"

test-export: $(VENV)/.test
	$(QUICK_XLA) $(PYTEST) -m slow

test-examples: $(VENV)/.test
	$(PYTEST) -m examples

BACKEND_TESTS := tests/layers tests/graph tests/streaming tests/inspection tests/integration/test_command.py \
	tests/integration/test_formats.py tests/benchmarks
test-backends: $(VENV)/.backends
	KERAS_BACKEND=jax $(QUICK_XLA) $(PYTEST) $(BACKEND_TESTS)
	KERAS_BACKEND=torch $(PYTEST) $(BACKEND_TESTS)

test-runtime:
	$(PI_PYTHON) -m venv $(VENV)-pi
	$(VENV)-pi/bin/pip install -q ai-edge-litert numpy
	$(VENV)-pi/bin/python tests/integration/standalone_runtime.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.backends
	$(BIN)/python benchmarks/run.py

# The environment is recreated unless both `pyvenv.cfg` and its interpreter have the expected version.
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null
$(VENV)/pyvenv.cfg: always
	@if grep -qs '^version.* = $(PYTHON_VERSION)\.' $@ && $(BIN)/python $(CHECK_VERSION); then exit 0; fi; \
	if ! $(PYTHON) $(CHECK_VERSION); then \
		echo "This project needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or is another version." >&2; \
		echo "Install Python $(PYTHON_VERSION) (from python.org, or 'uv python install $(PYTHON_VERSION)')," \
			"or name it: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
		exit 1; \
	fi; \
	echo "Creating $(VENV) with Python $(PYTHON_VERSION)"; \
	$(PYTHON) -m venv $$(test -f $@ && echo --clear) $(VENV)

$(VENV)/.demo: setup.cfg $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e ".[plot]"
	touch $@

# The installed metadata contains the version in `__init__.py`.
$(VENV)/.test: setup.cfg pyproject.toml keras_tcn_layers/__init__.py $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e ".[micro,plot]" --group dev
	$(BIN)/pip install -q --no-deps --group peers
	touch $@

# TensorFlow imports JAX if it is installed, which is slow without bytecode.
$(VENV)/.backends: $(VENV)/.test
	$(BIN)/pip install -q --no-compile --group backends
	$(BIN)/python -c 'import compileall, jax; compileall.compile_dir(jax.__path__[0], quiet=2)'
	touch $@
