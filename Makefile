PYTHON ?= python3
TORCH ?= 2.13.0
DEVICE ?= cpu
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# The tests start hundreds of processes, and with this set each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench bench-gpu setup demo lab course lint test test-cpu test-gpu test-quick test-full test-versions test-oldest test-newest

setup: $(VENV)/.dev

# torch goes in first and pinned, so that no other package picks a build for it.
$(VENV)/.lorakit: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable .
	touch $@

$(VENV)/.lab $(VENV)/.dev: $(VENV)/.%: $(VENV)/.lorakit
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[lab,diffusion,$*]"
	touch $@

demo: $(VENV)/.lorakit
	$(BIN)/lorakit demo

lab: $(VENV)/.lab
	$(BIN)/lorakit lab

course: setup
	$(BIN)/python scripts/render_course.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two workers, since one leaves cores idle while it waits. A file stays with one, and shares its warm ranks.
# Threads that spin while they wait would starve the other worker, and batch scheduling switches less often.
BATCH = $(shell chrt --batch 0 true 2>/dev/null && echo chrt --batch 0)
ON_TWO_WORKERS = OMP_WAIT_POLICY=passive $(BATCH) $(BIN)/pytest --numprocesses=2 --dist=loadfile

# Side by side, so that each uses the cores while the others wait.
test: setup
	$(MAKE) --jobs=3 lint test-gpu test-cpu

test-cpu: setup
	$(ON_TWO_WORKERS) --nbmake -m "not full and not gpu" tests/ notebooks/ --ignore=notebooks/recipes

# On real GPUs if there are enough, and otherwise on pretend ones. One worker, since tests count a GPU's bytes.
WITH_GPUS = OMP_WAIT_POLICY=passive $(BIN)/python tests/pretend_gpu

test-gpu: setup
	$(WITH_GPUS) 2 $(BIN)/pytest -m "gpu and not full"
	$(WITH_GPUS) 2 $(BIN)/pytest --nbmake notebooks/02_lora.ipynb notebooks/03_ddp.ipynb

QUICK := data/test_reading ema/test_ema engine/test_toml engine/test_train lora/test_inject models/test_streaming \
	parallel/test_gradients parallel/test_layouts parity/test_bugs ranks/test_failures ranks/test_jobs \
	storage/test_formats views/test_views

test-quick: setup
	$(BIN)/pytest -m "not slow and not full and not gpu" $(QUICK:%=tests/%.py)

# The versions on hosted notebooks, and the latest. conda-forge has their Pythons, and CPU builds of their torch.
CONDA ?= micromamba
VERSIONS ?= .versions
$(VERSIONS)/oldest/bin/python: FROM_CONDA = python=3.12 "pytorch=2.10=cpu*" numpy=2.0
$(VERSIONS)/newest/bin/python: FROM_CONDA = python=3.13 "pytorch=2.14=cpu*"
test-oldest: PINS = --requirement tests/versions/oldest.txt
TEST_TOOLS := bitsandbytes datasets hypothesis nbmake openpyxl peft playwright pytest-timeout
IN_A_NOTEBOOK := ranks/test_kernel ranks/test_magic views/test_in_jupyterlab

$(VERSIONS)/%/bin/python:
	$(CONDA) create --quiet --yes --prefix $(abspath $(VERSIONS)/$*) --override-channels --channel conda-forge pip $(FROM_CONDA)

test-oldest test-newest: test-%: $(VERSIONS)/%/bin/python
	$< -m pip install --quiet $(PINS) $(TEST_TOOLS) --editable ".[lab,audio,diffusion]"
	$< -m pytest -m "not slow and not full and not gpu" $(QUICK:%=tests/%.py)
	$< -m pytest $(IN_A_NOTEBOOK:%=tests/%.py)
	$< -m pytest -m full tests/versions -k "not outside_the_checkout"
	$< -m pytest --nbmake notebooks/04_fsdp.ipynb notebooks/11_four_bits.ipynb

test-versions: test-oldest test-newest setup
	$(BIN)/pytest -m full tests/versions -k outside_the_checkout

test-full: test
	$(ON_TWO_WORKERS) --nbmake notebooks/recipes
	$(ON_TWO_WORKERS) -m "full and not gpu"
	$(WITH_GPUS) 4 $(BIN)/pytest -m "full and gpu"
	$(WITH_GPUS) 4 $(BIN)/pytest --nbmake notebooks/[0-9]*.ipynb

bench: setup
	$(BIN)/pip install --quiet torch==$(TORCH) lightning
	for name in launch throughput layouts sharing rewards pictures memory training ema views data diffusion; do \
		$(BIN)/python benchmarks/$$name.py --device $(DEVICE) || exit; \
	done

# On a real GPU if there is one, and otherwise at a small size on a pretend one.
bench-gpu: setup
	$(WITH_GPUS) 1 $(BIN)/python benchmarks/gpu.py
