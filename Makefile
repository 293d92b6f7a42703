# Every target sets up what it needs, in virtual environments inside this folder.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.7.0
BENCHMARKS ?= core step run sampling lines endings footprint resources sinks report training services guards engine
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

# Tests start many interpreters, which would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-load test-pythons test-lowest test-torch test-package

demo: $(VENV)/.demo
	$(BIN)/python examples/train_async.py

test: lint
	$(BIN)/pytest -n 3 --dist worksteal -q -rs

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.dev
	$(PIP) -c requirements/dev.txt -r requirements/peers.txt
	status=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

# The load generator against queueing theory, MLPerf LoadGen and aiperf, and the middleware under a
# Prometheus server. aiperf and `transformers serve` each get an environment of their own.
bench-load: $(VENV)/.dev
	$(PIP) -c requirements/dev.txt -r requirements/peers.txt
	$(BIN)/python benchmarks/load.py
	$(PYTHON) -m venv .venv-aiperf
	.venv-aiperf/bin/pip install --quiet aiperf==0.13.0
	$(PYTHON) -m venv .venv-serve
	.venv-serve/bin/pip install --quiet torch==2.13.0 'transformers[serving]==5.27.1'
	$(BIN)/python benchmarks/servers.py --aiperf .venv-aiperf/bin/aiperf --transformers .venv-serve/bin/transformers
	$(BIN)/python benchmarks/services_prometheus.py

# The tests that need no torch, on Python 3.12, 3.13 and free-threaded 3.14. It needs micromamba.
test-pythons:
	scripts/test-python.sh .venv-3.12 python=3.12
	scripts/test-python.sh .venv-3.13 python=3.13
	scripts/test-python.sh .venv-3.14t python-freethreading=3.14

# The same tests, with the oldest dependencies that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet -e . -r requirements/lowest.txt -r requirements/runner.txt
	.venv-lowest/bin/pytest -n 2 --dist worksteal -q

# All tests of asyncmon on another torch, by default the oldest allowed. It downloads gigabytes.
test-torch:
	$(PYTHON) -m venv .venv-torch
	grep -Ev '^(torch|setuptools|sympy)==' requirements/dev.txt > .venv-torch/pins.txt
	.venv-torch/bin/pip install --quiet torch==$(TORCH) -r .venv-torch/pins.txt -e .
	.venv-torch/bin/pytest -n 2 --dist worksteal -q -k 'not torch.monitor'

# Build the wheel and the sdist, and use them from clean environments outside this folder.
test-package: $(VENV)/.dev
	scripts/test-package.sh $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements/dev.txt | $(BIN)/python
	$(PIP) -c requirements/dev.txt -e '.[torch]' scikit-learn
	touch $@

# Compiling takes most of the time, and the tests import only a part of it.
$(VENV)/.dev: pyproject.toml requirements/dev.txt | $(BIN)/python
	$(PIP) --no-compile -r requirements/dev.txt -e .
	touch $@
