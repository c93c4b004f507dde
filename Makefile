PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= install -q
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all environments lint

demo: .venv/.installed data/demo
	$(BIN)/python run_train_tokenizer.py args/demo.json
	$(BIN)/python run_encode.py args/demo.json
	$(BIN)/python run_validate.py args/demo.json

test: .venv/.installed-dev
	$(PYTEST) -m 'not slow'

# The slow tests need these environments, and Chromium on PATH.
test-all: environments test
	$(PYTEST) -m slow

environments: .venv/.installed-dev .envs/full/.installed .envs/space/.installed .envs/transformers4/.installed

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip $(INSTALL) -e '.[dev]'
	touch $@

# torch goes first, so that nothing else picks a build of it.
.envs/full/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) torch==2.13.0
	$(@D)/bin/pip $(INSTALL) -e '.[distributed,ray,s3]' megatron-core datatrove orjson trl ai2-olmo-core
	touch $@

.envs/transformers4/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) 'transformers==4.57.*'
	touch $@

.envs/space/.installed: pyproject.toml tools/make_space.py
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) tools/make_space.py $(@D)/space
	$(@D)/bin/pip $(INSTALL) -r $(@D)/space/requirements.txt
	touch $@

data/demo: | .venv/.installed
	$(BIN)/python tools/copy_demo_corpus.py $@
