PYTHON ?= python3
BIN := .venv/bin
# tests/conftest.py shares the files out, the longest first.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo dashboard fetch test test-slow test-frameworks lint

install: .venv/.suite

demo: .venv/.suite
	$(BIN)/loaderbench demo

dashboard: .venv/.suite
	$(BIN)/loaderbench publish --recorded

# After this, `make test` needs no network. The tests start many Pythons, and under
# PYTHONDONTWRITEBYTECODE each would compile our code anew.
fetch: .venv/.dev
	$(BIN)/python -m compileall -q harness loaderbench benchmarks scripts
	$(BIN)/python -m scripts.fetch_for_tests

test: fetch
	$(PYTEST) -m 'not slow'

# These need a real clock or the network.
test-slow: fetch
	$(PYTEST) -m slow

# These need another torch and the training frameworks: 7 GB, in an environment of their own.
test-frameworks: .venv/.frameworks
	.venv/frameworks/bin/pytest tests/frameworks

.venv/.frameworks: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/frameworks
	.venv/frameworks/bin/pip install --disable-pip-version-check --editable '.[frameworks]'
	@touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("loaderbench needs Python 3.11 or later. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One marker file for each extra.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
