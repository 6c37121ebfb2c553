PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist worksteal
# The tests start hundreds of processes, which should not each compile the package's source.
BYTECODE := -m compileall -q vmapnets bench tests

.PHONY: demo test test-slow test-shapes test-oldest oldest-venv lint notebooks docs bench cardless gpu gpu-rehearsal

demo: $(VENV)/.core
	$(BIN)/python -m vmapnets

test: $(VENV)/.dev
	$(BIN)/python $(BYTECODE)
	$(BIN)/python $(PYTEST) -m "not slow"

# The tests have XLA compile in haste. The last line checks its programs as a user gets them.
test-slow: $(VENV)/.dev
	$(BIN)/python $(BYTECODE)
	$(BIN)/python $(PYTEST) -m slow
	VMAPNETS_TEST_XLA=default $(BIN)/python $(PYTEST) tests/engines/test_contract.py \
		-k "stacked and (by_hand or lanes or blows_up)"

# The contract suite on the cuda engine, with a kernel compiled for each of its hundreds of shapes.
test-shapes: $(VENV)/.dev
	VMAPNETS_CUDA_SHAPES=always $(BIN)/python $(PYTEST) -k cuda \
		--ignore-glob='tests/gpu/test_cuda*'

# The quick tests that lean on a dependency, with each at the floor that pyproject.toml gives it.
# CuPy is there as well, which `dev` lacks since it would clash with that of the extra `cuda12`.
OLDEST := tests/engines/test_contract.py tests/engines/test_stacked.py tests/inputs tests/saving \
	tests/results tests/package/test_sklearn.py tests/gpu/test_cuda_tools.py \
	tests/running/test_executors.py tests/running/test_platform.py tests/running/test_progress.py
test-oldest: oldest-venv
	$(VENV)-oldest/bin/python $(PYTEST) -m "not slow" $(OLDEST)

oldest-venv:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.oldest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs every notebook. With WRITE=1 it also stores the new outputs.
notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/run.py $(if $(WRITE),--write)

# Builds the site, whose first page is build/site/index.html. Any warning, such as a broken link, fails.
docs: $(VENV)/.dev
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site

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
