PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo picture test slow-test model-test lint format docs clean

demo: $(VENV)/.installed
	@$(BIN)/python examples/demo.py

picture: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.picture

# More than there are processors, as many tests wait for a deadline.
WORKERS := -n 5 --dist worksteal

test: $(VENV)/.dev
	@$(BIN)/python -m compileall -q sandbox platform # the tests start it thousands of times
	$(BIN)/python -m pytest -m 'not (rough or agents or slow)' $(WORKERS) $(PYTEST_ARGS)

slow-test: $(VENV)/.dev
	$(BIN)/python -m pytest -m 'slow and not (rough or agents)' $(WORKERS) $(PYTEST_ARGS)

# The first seed, and the one after the last.
SEEDS ?= 0 10000
model-test: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.carry_model $(SEEDS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.:platform $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --cache-dir .mypy_cache/vagrant vagrant/vm vagrant/guest
	$(BIN)/mypy --cache-dir .mypy_cache/scripts action examples/demo.py
	$(BIN)/mypy --cache-dir .mypy_cache/darwin --platform darwin --exclude sandbox_platform/linux/

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.options_page > docs/options.md

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "sandbox needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@# In place of setuptools' import hook, which slows each start of Python by a quarter.
	@printf '%s\n' '$(CURDIR)' '$(CURDIR)/platform' | tee $(VENV)/lib/*/site-packages/__editable__.sandbox-*.pth >/dev/null
	@touch $@

-include vagrant/vm.mk tests/hosts/hosts.mk tests/agents/agents.mk benchmarks/bench.mk tests/fuzz/fuzz.mk
-include tests/adapters/adapters.mk tests/tools/tools.mk
