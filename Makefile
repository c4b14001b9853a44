PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py $(wildcard src/netfit/inference_engine/loops/*)

.PHONY: demo test lint docs

demo: .venv/.base
	$(BIN)/netfit compare zoo:squeezenet-1.0 zoo:caffenet zoo:squeezenet-1.1 --device cuda --batch 10

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python -m tools.command_reference > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.base
