PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := install --quiet --constraint constraints.txt
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadgroup

export AWS_EC2_METADATA_DISABLED := true
export MLFLOW_DISABLE_TELEMETRY := true
# Many images set it, and each launch would then compile anew whatever pip has not.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: trainers-pinned trainers-oldest stack-oldest stack-newest stack-python-3.14 stack-upgrade
.PHONY: demo test test-all conformance trainers deepspeed gpu stacks lint soak bench install

demo: .venv/has-expmgr
	$(BIN)/python scripts/demo.py

test: .venv/has-dev
	$(PYTEST) -m 'not slow and not system' $(ARGS)

# A third worker keeps the cores busy while the Slurm tests wait.
test-all: .venv/has-dev
	$(PYTEST) -n 3 $(ARGS)

# The Trainer's cases run apart, since they run on the oldest transformers too.
CONFORMANCE := .venv-conformance/bin/python -m pytest -n $(WORKERS)
TRAINERS := tests/conformance/test_trainers.py
conformance: .venv-conformance/has-libraries .tools/apart/has-libraries
	$(CONFORMANCE) $(filter-out $(TRAINERS),$(wildcard tests/conformance/test_*.py)) $(ARGS)

trainers: trainers-pinned trainers-oldest
trainers-pinned: .venv-conformance/has-libraries .tools/apart/has-libraries
	$(CONFORMANCE) $(TRAINERS) $(ARGS)
trainers-oldest: .venv-conformance/has-libraries .tools/oldest-transformers/has-libraries
	PYTHONPATH=$(CURDIR)/.tools/oldest-transformers $(CONFORMANCE) -p no:huggingface_hub $(TRAINERS) $(ARGS)

# DeepSpeed lies apart, since transformers and accelerate import it wherever they find it.
deepspeed: .tools/deepspeed/has-libraries
	PYTHONPATH=$(CURDIR)/.tools/deepspeed $(PYTEST) tests/zero $(ARGS)

gpu: .venv-conformance/has-libraries .tools/deepspeed/has-libraries
	.venv-conformance/bin/python -m scripts.gpu $(ARGS)

# Exactness, ranks and tracking, on the oldest and the newest versions that expmgr supports.
ON_EACH_STACK := tests/frontends/lightning/test_exact_resume.py tests/frontends/lightning/test_versions.py \
	tests/frontends/loop/test_loop.py tests/frontends/loop/test_variables.py tests/distributed \
	tests/runs/test_training_code.py tests/engine/test_edits.py tests/interpreter \
	tests/tracking/test_tracking.py tests/tracking/test_living_with_mlflow.py
stacks: stack-oldest stack-newest stack-python-3.14 stack-upgrade
stack-oldest stack-newest: stack-%: .tools/%/has-expmgr
	.tools/$*/bin/pytest -n $(WORKERS) -m 'not slow and not system' $(ON_EACH_STACK) $(ARGS)
# conda-forge builds the newest torch only for an earlier Python, so what depends on the interpreter runs apart.
stack-python-3.14: .tools/python-3.14/has-expmgr
	.tools/python-3.14/bin/pytest -n $(WORKERS) -m 'not slow and not system' tests/interpreter \
		tests/frontends/loop/test_loop.py tests/frontends/loop/test_variables.py tests/runs/test_training_code.py $(ARGS)
stack-upgrade: .tools/oldest/has-expmgr .tools/newest/has-expmgr .venv/has-dev
	$(BIN)/pytest tests/stacks/test_upgrade.py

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

# Only a small part of what pip would compile is ever imported.
.venv/has-expmgr: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PIP_INSTALL) --no-compile --editable .
	touch $@

.venv/has-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PIP_INSTALL) --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import tests.helpers.warm, mlflow.store.tracking.sqlalchemy_store'
	touch $@ .venv/has-expmgr

# It borrows expmgr, torch and the rest through a .pth file, and its own packages come first.
SITE := -c 'import site; print(site.getsitepackages()[0])'
.venv-conformance/has-libraries: tests/conformance/requirements.txt | .venv/has-dev
	$(PYTHON) -m venv --clear --without-pip .venv-conformance
	{ $(BIN)/python $(SITE); echo $(CURDIR); } > "$$(.venv-conformance/bin/python $(SITE))/borrowed.pth"
	.venv-conformance/bin/python -m pip install --quiet --no-compile --no-deps --ignore-installed --requirement $<
	touch $@

.tools/%/has-libraries: tests/conformance/requirements-%.txt | .venv/has-dev
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

# torch comes from conda-forge, whose CPU builds are small. The newest stack installs expmgr from a git URL.
CONDA_oldest := python=3.11 pytorch-cpu=2.6
CONDA_newest := python=3.13 pytorch-cpu
CONDA_python-3.14 := python=3.14 pytorch-cpu
EXPMGR_oldest := --editable .
EXPMGR_python-3.14 := --editable .
EXPMGR_newest := git+file://$(CURDIR)/.tools/source
.tools/%/has-expmgr: pyproject.toml tests/stacks/%.txt tests/stacks/testing.txt | .tools/source
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/$* --channel conda-forge $(CONDA_$*) pip
	.tools/$*/bin/pip install --quiet --no-compile $(EXPMGR_$*) -r tests/stacks/$*.txt -r tests/stacks/testing.txt
	cd / && $(CURDIR)/.tools/$*/bin/python -m expmgr.train +exp=llm --cfg job > /dev/null
	touch $@

# The working tree as a repository of its own, so that what is not yet committed is installed too.
.PHONY: .tools/source
.tools/source:
	rm -rf $@ && mkdir -p $@ && cp -r expmgr conf pyproject.toml README.md LICENSE .gitignore $@
	cd $@ && git init --quiet && git add . && git -c user.name=test -c user.email=test@localhost commit --quiet -m Source
