PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks bench gpu

demo: $(VENV)/.core
	$(BIN)/python -m vmapnets

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs every notebook. With WRITE=1 it also stores the new outputs.
notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/run.py $(if $(WRITE),--write)

bench: $(VENV)/.bench
	$(BIN)/python -m bench

# Installs nothing, so that it works offline in an environment that has JAX for the GPU.
# The test that watches the card's memory has to run alone.
gpu:
	$(PYTHON) -m pytest -q -n 6 tests/test_gpu.py -m gpu -k "not takes_no_gpu_memory"
	$(PYTHON) -m pytest -q tests/test_gpu.py -k takes_no_gpu_memory
	$(PYTHON) -m bench --device gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
