# Every target does its own set-up, in .venv. An existing .venv is kept and topped up.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed.stamp

.PHONY: test test-all demo lint install

# One thread each, since the workers already take every core. Files share their fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

# Then real compilers, a browser, a cluster and the large runs.
test-all: test
	$(PYTEST) -m slow

# The tests are meant to fail, which is pytest's status 1.
demo: $(INSTALLED)
	$(BIN)/python -m pytest examples/test_kernels.py --closecall -q --tb=short || [ $$? = 1 ]

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	$(BIN)/python -m compileall -q src
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
