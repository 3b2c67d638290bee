# Every target does its own set-up, in .venv. An existing .venv is kept and topped up.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed.stamp
DEMOS := rmsnorm batchnorm addmm tf32 gradients

.PHONY: test demo lint install

test: $(INSTALLED)
	$(BIN)/python -m pytest

demo: $(INSTALLED)
	@for name in $(DEMOS); do \
		echo "== examples/$$name.py"; \
		$(BIN)/python examples/$$name.py || exit 1; \
		echo; \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
