PYTHON_VERSION ?= $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
CORE_TESTS := $(addprefix tests/,cli diagnosis io methods metrics numerics runtime validation) \
	tests/estimators/test_contract.py

.PHONY: demo quick test test-3.15 lint docs pages bench

demo: $(VENV)/core
	$(BIN)/python examples/make_scores.py demo/scores.csv
	$(BIN)/calibrant fit demo/scores.csv --score score --label odd -o demo/cal.json --report demo/report.html
	$(BIN)/calibrant apply demo/cal.json demo/scores.csv -o demo/calibrated.csv
	$(BIN)/python examples/make_log.py demo/log.csv
	@echo "This log drifts, so the monitor should fail it."
	$(BIN)/calibrant monitor demo/log.csv --score p --label bought --time day --period month \
		--report demo/monitor.html; test $$? -eq 1
	@echo "Open demo/report.html and demo/monitor.html in a browser."

# The ignored files start subprocesses.
quick: $(VENV)/test
	$(PYTEST) -m "not slow" $(CORE_TESTS) --ignore tests/cli/test_outputs.py \
		--ignore tests/cli/test_process.py

test: $(VENV)/test
	$(PYTEST)

# The tests that need onnxruntime skip on this version.
test-3.15:
	$(MAKE) test PYTHON_VERSION=3.15 PYTHON=python3.15 VENV=.venv-3.15

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/docs
	$(BIN)/python .ci/docs_site.py
	$(BIN)/python -m zensical build --clean
	@echo "Open site/index.html in a browser."

pages: $(VENV)/test
	$(BIN)/python tests/manual.py

bench: $(VENV)/bench
	$(BIN)/python benchmarks/speed.py

# Each target below is a stamp file. The first replaces an environment of another Python version.
# PYENV_VERSION overrides .python-version for pyenv's shims.
$(VENV)/python-$(PYTHON_VERSION): export PYENV_VERSION := $(PYTHON_VERSION)
$(VENV)/python-$(PYTHON_VERSION):
	@$(PYTHON) -c "" 2>/dev/null || { \
		echo "$(PYTHON) was not found. Install it with 'uv python install $(PYTHON_VERSION)',"; \
		echo "with 'pyenv install $(PYTHON_VERSION)' or from https://www.python.org/downloads/,"; \
		echo "or pass its path, as in 'make $(MAKECMDGOALS) PYTHON=/path/to/python$(PYTHON_VERSION)'."; \
		exit 1; } >&2
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

$(VENV)/core: $(VENV)/python-$(PYTHON_VERSION) pyproject.toml
	$(PIP) --editable .
	touch $@

$(VENV)/test: $(VENV)/core
	$(PIP) --editable ".[torch,onnx,features,sql,dask,spark]" --group test
	$(PIP) --no-deps --ignore-requires-python --group unresolved
	touch $@

$(VENV)/docs: $(VENV)/core
	$(PIP) --group docs
	touch $@

$(VENV)/lint $(VENV)/bench: $(VENV)/test
	$(PIP) --group $(@F)
	touch $@
