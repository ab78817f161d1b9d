# Every target sets up the environment that it needs. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= $(VENV)-bench
SOURCES ?= wheel git
PYTHONS ?= $(PYTHON) $(shell .ci/newer-python $(PYTHON))
BIN = $(VENV)/bin
# Parallel workers would otherwise fight over the cores.
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: demo test lint reference examples notebooks installs bench install
.NOTPARALLEL:

demo: $(VENV)/.installed-demo
	$(BIN)/python demo/penguins.py
	$(BIN)/python demo/influenza.py

test: $(VENV)/.installed-test
	$(ONE_THREAD) MPLBACKEND=Agg $(BIN)/python -m pytest -n 2

install: $(VENV)/.installed-dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/reference.py --check

# Writes docs/api.md from the docstrings.
reference: install
	$(BIN)/python .ci/reference.py

# Runs the docs' code, the demos and the notebooks, and changes no file.
examples: install
	$(ONE_THREAD) $(BIN)/python .ci/examples.py notebooks/*.ipynb demo/*.py README.md docs/*.md

# Runs the notebooks and stores their new outputs.
notebooks: install
	$(ONE_THREAD) $(BIN)/python .ci/examples.py --write notebooks/*.ipynb

# Runs the README's example in empty environments, installed from a wheel and from the last commit.
installs: install
	$(BIN)/python .ci/installs.py --sources $(SOURCES) --pythons $(PYTHONS)

# The peers are large, so they get an environment of their own.
bench:
	$(MAKE) VENV=$(BENCH_VENV) $(BENCH_VENV)/.installed-bench
	$(BENCH_VENV)/bin/python -m benchmarks.core_speed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bayeskme needs Python 3.11 or newer: run make with PYTHON=/path/to/python")'
	$(PYTHON) -m venv $(VENV)

# One stamp per extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --compile -c constraints.txt -e '.[$*]'
	touch $@
