PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
INSTALL := $(PIP) install --quiet --constraint constraints.txt
# Or glibc gives each freed array back to the system, and every new one costs page faults.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
CONDA = $(or $(shell command -v micromamba mamba conda | head -1),$(error Install micromamba or conda))
CONDA_CREATE = $(CONDA) create --yes --quiet --override-channels --channel conda-forge
LEROBOT := .venv-lerobot
ROBOT := .venv-robot
FAST_POLICY := outputs/fast/onnx
# The tests that lean most on torch, transformers, the hub and Meta-World, for their oldest versions.
AT_THE_BOUNDS := tests/base tests/policy tests/targets/test_onnx.py tests/targets/test_w8a8.py \
	tests/files/test_hub.py tests/evaluate/test_metaworld.py tests/conformance/test_models.py tests/upstream
PLATFORMS := manylinux_2_28_aarch64,manylinux2014_aarch64 macosx_14_0_arm64 win_amd64

.PHONY: demo demo-policy test test-slow test-robot robot-wheels lint bench llama

demo: $(VENV)/.installed ## Write a small set from SmolVLM's real weights
	$(BIN)/python -m calib

demo-policy: $(FAST_POLICY) ## Make the example fast, and play it beside its original
	$(BIN)/python -m calib evaluate model.checkpoint=$(FAST_POLICY) simulator=metaworld simulator.episodes=5

outputs/fast/onnx: $(VENV)/.installed-metaworld outputs/toy/model.safetensors
	$(BIN)/python -m calib quantize model.checkpoint=outputs/toy dataset.path=examples/policy/dataset \
		target=onnx output_dir=$(@D) overwrite=true
	touch $@

outputs/toy/model.safetensors: | $(VENV)/.installed-metaworld
	$(BIN)/python examples/policy/make_checkpoint.py $(@D)

test: $(VENV)/.installed-dev ## A process of one thread for each core
	OMP_NUM_THREADS=1 $(KEEP_MEMORY) $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.installed-dev ## The other reference cases in ONNX Runtime (a few minutes)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow --numprocesses logical --maxprocesses 4

test-robot: $(LEROBOT)/.installed robot-wheels $(FAST_POLICY) ## Real LeRobot, and the robot's real install
	$(PYTHON) -m venv --clear $(ROBOT)
	$(ROBOT)/bin/python -m pip install --quiet ./packages/robot
	OMP_NUM_THREADS=1 FAST_POLICY=$(abspath $(FAST_POLICY)) ROBOT_PYTHON=$(CURDIR)/$(ROBOT)/bin/python \
		$(LEROBOT)/bin/python -m pytest tests/robot $(AT_THE_BOUNDS)

robot-wheels: | $(BIN)/python ## See that the robot's install compiles nothing on other systems
	for platforms in $(PLATFORMS); do \
		$(PIP) install --quiet --dry-run --target $(ROBOT) --only-binary :all: \
			$$(echo ,$$platforms | sed 's/,/ --platform /g') ./packages/robot || exit; \
	done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev ## Time every feature beside its floor (about half an hour)
	$(BIN)/python -m benchmarks

llama: .llama/bin/llama-quantize ## conda-forge's CPU build of llama.cpp, for the tests

.llama/bin/llama-quantize:
	$(CONDA_CREATE) --prefix $(CURDIR)/.llama 'llama.cpp=9222=cpu*'

# LeRobot comes first, with the oldest versions that calib allows. A test sees that they stayed.
$(LEROBOT)/before-calib.txt:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(LEROBOT) python=3.12 pip 'pytorch=2.10.0=cpu*' 'torchvision=0.25.0=cpu*'
	$(LEROBOT)/bin/python -m pip install --quiet 'lerobot[smolvla,pi,groot,remote,metaworld]==0.7.1' \
		transformers==5.22.0 huggingface-hub==1.31.0 mujoco==3.3.0
	$(LEROBOT)/bin/python -m pip list --format freeze > $@

$(LEROBOT)/.installed: pyproject.toml $(LEROBOT)/before-calib.txt
	$(LEROBOT)/bin/python -m pip install --quiet --editable '.[metaworld]' --editable packages/lerobot \
		--editable tests/robot/stand_in build hypothesis pytest-xdist websockets
	touch $@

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
