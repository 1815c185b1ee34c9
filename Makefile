PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
INSTALL := $(PIP) install --quiet --constraint constraints.txt
# Or glibc gives each freed array back to the system, and every new one costs page faults.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456

.PHONY: demo demo-policy test test-slow lint bench llama

demo: $(VENV)/.installed ## Write a small set from SmolVLM's real weights
	$(BIN)/python -m calib

demo-policy: $(VENV)/.installed-metaworld outputs/toy/model.safetensors ## Quantize the example, and play both
	$(BIN)/python -m calib quantize model.checkpoint=outputs/toy dataset.path=examples/policy/dataset \
		type=Q4_0 simulator=metaworld simulator.episodes=5

outputs/toy/model.safetensors: | $(VENV)/.installed-metaworld
	$(BIN)/python examples/policy/make_checkpoint.py $(@D)

test: $(VENV)/.installed-dev ## A process of one thread for each core
	OMP_NUM_THREADS=1 $(KEEP_MEMORY) $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.installed-dev ## The other reference cases in ONNX Runtime (a few minutes)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow --numprocesses logical --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev ## Print the first tables of docs/performance.md (up to an hour)
	$(BIN)/python -m benchmarks

llama: .llama/bin/llama-quantize ## conda-forge's CPU build of llama.cpp, for the tests

.llama/bin/llama-quantize:
	$(or $(shell command -v micromamba mamba conda | head -1),$(error Install micromamba or conda, or put llama.cpp on PATH)) \
		create --yes --quiet --prefix $(CURDIR)/.llama --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-metaworld: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[metaworld]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-metaworld
