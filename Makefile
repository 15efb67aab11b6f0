# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test bench lint docs setup

demo: setup
	$(BIN)/python -m paddle_moe demo $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 2 $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find custom_ops $(wildcard benchmarks/*.c[cu] benchmarks/*.h) -type f | xargs $(BIN)/clang-format --dry-run --Werror

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

setup: $(VENV)/installed-test
	$(BIN)/python tools/ensure_paddle.py

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
