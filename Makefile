PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test studies check benchmark

demo: .venv/installed
	$(BIN)/latentkit fit experiments/data/penguins.csv --components 1:9 \
		--columns bill_length_mm bill_depth_mm flipper_length_mm body_mass_g

test: .venv/installed-test
	$(BIN)/pytest -n auto --dist loadfile

studies: .venv/installed-test
	$(BIN)/pytest -m study

check: .venv/installed-test .venv/installed-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

benchmark: .venv/installed-benchmark
	$(BIN)/python experiments/benchmarks/run.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(PIP) --editable ".[$*]"
	@touch $@
