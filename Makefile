PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

export AWS_EC2_METADATA_DISABLED := true
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test lint soak bench install

demo: $(INSTALLED)
	$(BIN)/python scripts/demo.py

test: $(INSTALLED)
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(INSTALLED)
	EXPMGR_SOAK=200 $(BIN)/pytest -s --timeout 0 tests/test_soak.py

bench: $(INSTALLED)
	$(BIN)/python -m scripts.bench $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
