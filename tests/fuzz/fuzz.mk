# The gateway's parsers under a coverage-guided fuzzer, on Linux: see docs/tokens.md.

FUZZ_SECONDS ?= 60

.PHONY: fuzz

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python tests/fuzz/fuzz.py $(FUZZ_SECONDS) $(ONLY)
