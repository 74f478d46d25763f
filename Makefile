PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(if $(shell command -v python$(PYTHON_VERSION)),python$(PYTHON_VERSION),python3)
# The benchmarks' baseline `implicit` has no wheel for Python 3.15.
IMPLICIT_PYTHON ?= python3.14
SUITES ?= quick counts
FIGURE ?= step-size
BIN := .venv/bin
BASELINES := $(if $(filter quick grid douban sweep untuned scale,$(SUITES)),.venv-recbole/installed)
BASELINES += $(if $(filter choosing,$(SUITES)),.venv-irspack/installed)
BASELINES += $(if $(filter serving solvers,$(SUITES)),.venv-implicit/installed)

# `$(call is_supported,INTERPRETER)` succeeds if the interpreter runs and is at least PYTHON_VERSION.
is_supported = $(1) -c 'import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(PYTHON_VERSION))))' 2>/dev/null
COMMA := ,
# A .venv that another interpreter made is out of date, whatever its timestamp.
ifneq ($(shell $(call is_supported,$(BIN)/python) && echo yes),yes)
.PHONY: .venv/installed
CLEAR := --clear
endif

# .venv records the wheel index that its torch came from. Naming another one replaces torch and its libraries.
LAST_INDEX := $(shell cat .venv/installed 2>/dev/null)
TORCH_INDEX ?= $(LAST_INDEX)
ifneq ($(TORCH_INDEX),$(LAST_INDEX))
.PHONY: .venv/installed .venv-recbole/installed
REPLACE := --force-reinstall
endif
# An index gives the newest torch that it has, as those for CUDA 12 end before the pinned version.
TORCH := $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)' torch,$(shell grep ^torch== constraints.txt))

.DEFAULT_GOAL := help
.PHONY: help install demo test test-all lint bench gpu reproduce retrain pins

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-9s %s\n", $$1, $$2}' Makefile

install: .venv/installed ## Create .venv from the pinned versions (PYTHON=PATH; TORCH_INDEX=URL for another build of torch)

demo: install ## Sweep the built-in dataset and write its report
	@$(BIN)/python train.py -m experiment=demo

test: install ## Run the quick tests
	$(BIN)/pytest -q -n 2 --dist loadfile

# Three workers keep two cores busy while a test waits for Slurm, a browser or a server.
test-all: test ## Run the slow tests too
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m "slow and not gpu"

lint: install ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install $(BASELINES) ## Measure embscale beside RecBole, plain PyTorch, irspack and implicit (SUITES="grid choosing")
	$(BIN)/python -m benchmarks $(SUITES)

gpu: install .venv-recbole/installed ## Run the GPU tests and the benchmark on a GPU, and write a short report to send us
	$(BIN)/python -m benchmarks.gpu_report

reproduce: install ## Redraw the manual's figures and tables from the published results
	$(BIN)/python -m reproduction draw

retrain: install ## Train the cells behind one of those figures again, and compare (FIGURE=scaled)
	$(BIN)/python -m reproduction retrain $(FIGURE)

pins: ## Write constraints.txt from what .venv holds, less what each build of torch pins for itself
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+[a-z0-9.]*$$//; /^(cuda-|nvidia-[cn]|triton=)/d' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	@$(call is_supported,$(PYTHON)) || { echo "error: embscale requires Python $(PYTHON_VERSION) or later; got \
	PYTHON=$(PYTHON) ($$($(PYTHON) --version 2>&1)). Pass PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }
	$(if $(REPLACE),rm -rf .venv-recbole)
	$(PYTHON) -m venv $(CLEAR) .venv
	$(BIN)/pip install --quiet $(REPLACE) $(TORCH)
	grep -v ^torch== constraints.txt > .venv/constraints.txt
	$(BIN)/pip install --quiet --constraint .venv/constraints.txt --editable '.[dev]'
	@echo '$(TORCH_INDEX)' > $@

.venv-recbole/installed: benchmarks/recbole-requirements.txt
	$(PYTHON) -m venv .venv-recbole
	.venv-recbole/bin/pip install --quiet $(TORCH)
	.venv-recbole/bin/pip install --quiet --requirement $<
	.venv-recbole/bin/pip install --quiet --no-deps recbole==1.2.1
	@touch $@

.venv-irspack/installed: benchmarks/irspack-requirements.txt
	$(PYTHON) -m venv .venv-irspack
	.venv-irspack/bin/pip install --quiet --requirement $<
	@touch $@

.venv-implicit/installed: benchmarks/implicit-requirements.txt
	$(IMPLICIT_PYTHON) -m venv .venv-implicit
	.venv-implicit/bin/pip install --quiet --requirement $<
	@touch $@
