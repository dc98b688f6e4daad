# Benchmarks: see docs/benchmarks.md. Each part keeps its figures in build/bench, and rewrites its
# own tables in that page.

BENCH = VM_TIME_LIMIT=$(VM_TIME_LIMIT) $(BIN)/python benchmarks/bench.py
BENCH_PARTS = bench-peers bench-host bench-guest bench-scripts bench-guest-scripts bench-publish

.PHONY: bench $(BENCH_PARTS)

# One after another, even under -j.
bench:
	$(MAKE) bench-host
	$(MAKE) bench-scripts
	$(MAKE) bench-guest
	$(MAKE) bench-guest-scripts

$(BENCH_PARTS): bench-%: $(VENV)/.installed
	$(BENCH) $* $(ONLY)
