PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

export AWS_EC2_METADATA_DISABLED := true
export MLFLOW_DISABLE_TELEMETRY := true
# Many images set it, and each launch would then compile anew whatever pip has not.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all conformance lint soak bench install

demo: .venv/has-expmgr
	$(BIN)/python scripts/demo.py

test: .venv/has-dev
	$(PYTEST) -m 'not slow and not system' $(ARGS)

# A third worker keeps the cores busy while the Slurm tests wait.
test-all: .venv/has-dev
	$(PYTEST) -n 3 $(ARGS)

conformance: .venv-conformance/has-libraries
	.venv-conformance/bin/python -m pytest -n 2 tests/conformance/test_*.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/has-dev
	$(BIN)/python -m tests.helpers.soak $(ARGS)

bench: .venv/has-dev
	$(BIN)/python -m scripts.bench $(ARGS)

install: .venv/has-dev

# The demo imports a small part of what pip would compile.
.venv/has-expmgr: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PIP_INSTALL) --no-compile --editable .
	touch $@

.venv/has-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PIP_INSTALL) --editable '.[dev]'
	touch $@ .venv/has-expmgr

# It borrows torch and the rest from .venv through a .pth file, and its own packages come first.
SITE := -c 'import site; print(site.getsitepackages()[0])'
.venv-conformance/has-libraries: tests/conformance/requirements.txt | .venv/has-dev
	$(PYTHON) -m venv --clear --without-pip .venv-conformance
	$(BIN)/python $(SITE) > "$$(.venv-conformance/bin/python $(SITE))/borrowed.pth"
	.venv-conformance/bin/python -m pip install --quiet --no-compile --no-deps --ignore-installed --requirement $<
	touch $@
