PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-shapes test-oldest lint notebooks bench cardless gpu gpu-rehearsal

demo: $(VENV)/.core
	$(BIN)/python -m vmapnets

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# The contract suite on the cuda engine, with a kernel compiled for each of its hundreds of shapes.
test-shapes: $(VENV)/.dev
	VMAPNETS_CUDA_SHAPES=always $(BIN)/python -m pytest -n 2 --dist worksteal -k cuda \
		--ignore-glob='tests/gpu/test_cuda*'

# The quick tests, in an environment with each dependency at the floor that pyproject.toml gives it.
# It has CuPy as well, which `dev` lacks since it would clash with that of the extra `cuda12`.
test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.oldest
	$(VENV)-oldest/bin/python -m pytest -n 2 --dist worksteal -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs every notebook. With WRITE=1 it also stores the new outputs.
notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/run.py $(if $(WRITE),--write)

bench: $(VENV)/.bench
	$(BIN)/python -m bench

# What NVRTC and XLA make of the GPU engines, with no card.
# JAX's CUDA plug-in gets an environment of its own.
cardless:
	$(MAKE) VENV=$(VENV)-cardless $(VENV)-cardless/.cardless
	$(VENV)-cardless/bin/python -m bench.cardless

# Installs nothing, so that it works offline. Whatever is under way after GPU_SECONDS is stopped.
GPU_SECONDS ?= 470
gpu:
	$(PYTHON) -m bench.gpu --seconds $(GPU_SECONDS)

# The same steps on the emulated card, with small workloads. Those that need JAX's GPU fail.
gpu-rehearsal: $(VENV)/.dev
	PYTHONPATH=tests/emulation $(BIN)/python -m bench.gpu --seconds 3600 --rehearse

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.cardless: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@

$(VENV)/.oldest: pyproject.toml | $(BIN)/python
	grep -oE '[a-z][]a-z0-9[-]*>=[0-9.]+' $< | sed -E 's/\[.*\]//; s/>=/==/' | sort -u > $(VENV)/floors.txt
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/floors.txt -e '.[dev]' \
		'cupy-cuda13x; sys_platform == "linux"'
	touch $@
