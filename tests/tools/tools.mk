# Real tools in small projects, under `sandbox agent`: see docs/profiles.md.

TOOLS ?=

.PHONY: tools-test tools-test-quick

tools-test: $(VENV)/.dev
	$(BIN)/python tests/tools/toolchains.py $(TOOLS)
	SANDBOX_TEST_TOOLS='$(TOOLS)' $(BIN)/python -m pytest tests/tools $(PYTEST_ARGS)

# The part that CI runs: the toolchains that are quick to install.
tools-test-quick:
	$(MAKE) tools-test TOOLS='uv npm make' PYTEST_ARGS='-k no_flag $(PYTEST_ARGS)'
