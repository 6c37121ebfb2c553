PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-oldest lint notebooks bench cardless gpu

demo: $(VENV)/.core
	$(BIN)/python -m vmapnets

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# The same tests, in an environment with each dependency at the floor that pyproject.toml gives it.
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

# Installs nothing, so that it works offline. The most telling steps come first, one that fails does
# not keep the others from running, and whatever is under way after GPU_SECONDS is stopped.
GPU_SECONDS ?= 470
GPU_TESTS := $(PYTHON) -m pytest -v -m gpu tests
GPU_BENCH := $(PYTHON) -u -m bench --device gpu --only
gpu:
	@failed=0; end=$$(($$(date +%s) + $(GPU_SECONDS))); \
	step() { \
		echo; echo "$$*"; left=$$((end - $$(date +%s))); \
		if [ $$left -gt 0 ]; then timeout --kill-after=5 $$left "$$@"; else (exit 124); fi; \
		case $$? in 0) ;; 124 | 137) echo "Out of time."; failed=1 ;; *) failed=1 ;; esac; \
	}; \
	step $(PYTHON) -m vmapnets check; \
	step $(GPU_BENCH) tiny-long micro-long small-long tiny micro small; \
	step $(GPU_TESTS) -n 8 --dist worksteal -k "not takes_no_gpu_memory"; \
	step $(GPU_BENCH) mixed medium-long large-long call restart --repeats 1; \
	step $(GPU_BENCH) networks; \
	step $(GPU_TESTS) -k takes_no_gpu_memory; \
	exit $$failed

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
