PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The releases that the figures in docs/ were measured with. `make TORCH=torch test` takes the newest instead.
TORCH ?= torch==2.14.1 torchvision==0.29.1
ROUNDS ?= 5
PYTEST := $(BIN)/python -m pytest

.PHONY: bench demo docs test test-cluster test-gpu test-install test-null-gpu test-release test-slow test-versions lint

demo: $(VENV)/.demo
	rm -rf runs/demo
	$(BIN)/samestep train examples/digits.yaml --out runs/demo --nproc 2 device=cpu

test: $(VENV)/.dev
	$(PYTEST) -m "not cluster and not install and not gpu and not null_gpu and not release and not slow" --numprocesses 2 --dist loadfile

# The working tree beside each release, which is taken from the git history.
test-release: $(VENV)/.dev
	$(PYTEST) tests/release -m "not slow" --numprocesses 2

# PyTorch's CUDA host code without a device. Needs gcc.
test-null-gpu: $(VENV)/.dev
	$(PYTEST) tests/gpu/test_on_null_gpu.py -m "null_gpu and not slow" --numprocesses 2

# Real launchers and servers, in network namespaces. Needs root on Debian or Ubuntu.
test-cluster: $(VENV)/.dev
	bash tests/install_programs.sh $(abspath $(VENV))
	$(PYTEST) $$(grep -rl --include='*.py' mark.cluster tests) -m "cluster and not slow" --numprocesses 2

# As root on Debian, it installs the launchers and servers, NFS among them.
test-slow: $(VENV)/.dev
	if [ "$$(id -u)" = 0 ] && command -v apt-get; then bash tests/install_programs.sh $(abspath $(VENV)) nfs; fi
	$(PYTEST) -m slow

# On the lowest versions that pyproject.toml allows, and on the newest Python. Needs micromamba, and 15 GB.
test-versions:
	bash tests/versions/run.sh lowest $(abspath $(VENV))/lowest
	bash tests/versions/run.sh newest $(abspath $(VENV))/newest

test-install: $(VENV)/.dev
	$(PYTEST) -m install

# With the Python and the PyTorch that are installed, and no network.
test-gpu:
	PYTHON=$(PYTHON) bash tests/gpu/run.sh

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q src
	$(BIN)/python benchmarks/speed.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/efficiency.py
	$(BIN)/python benchmarks/exchange_model.py

docs: $(VENV)/.dev
	$(BIN)/python -m samestep.config.reference docs/settings.md
	$(BIN)/python -m samestep.cli.python_reference docs/python.md

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[demo]"
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[bench]"
	touch $@

# pip would compile on one core, and the packages' own tests too. Some of their files are not meant to compile.
$(VENV)/.dev: pyproject.toml requirements-references.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --requirement requirements-references.txt
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' src $(VENV)/lib || true
	touch $@ $(VENV)/.demo
