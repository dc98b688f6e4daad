"""Run the guest's tests on each host shape, and print a table of the results."""

import os
import shlex
import subprocess
import sys
import time

SHAPES = ("root", "user", "no-manager", "runner", "container", "hybrid")
NO_TESTS_COLLECTED = 5


def chosen_shapes() -> list[str]:
    shapes = os.environ.get("VM_TEST_SHAPES", "").replace(",", " ").lower().split()
    for shape in shapes:
        if shape not in SHAPES:
            sys.exit(
                f"VM_TEST_SHAPES: no shape is named {shape!r}; choose from {', '.join(SHAPES)}"
            )
    return shapes or list(SHAPES)


def passes(depth: str, shape: str) -> list[tuple[str, list[str]]]:
    """The markers and the options of each call of pytest."""
    if depth == "full":
        return [("contract or smoke or rough", [])]
    # Rough tests change the host, so they run alone. The rest mostly wait for deadlines.
    rough = "rough" if shape == "root" else "smoke and rough"
    if shape in ("root", "user"):
        return [(rough, []), ("(smoke or default_setup) and not rough", ["-n", "3"])]
    return [(rough, []), ("smoke and not rough", ["-n", "2"])]


def run_pytest(shape: str, selection: str, extra: list[str]) -> int:
    print(f"\n=== {shape}: {selection}", flush=True)
    # Several accounts share the checkout, and only one of them can write to it.
    cache = f"/tmp/test-cache-{shape}"
    pytest = ["env", f"HYPOTHESIS_STORAGE_DIRECTORY={cache}", "python3", "-m", "pytest"]
    options = ["-o", f"cache_dir={cache}", "-m", f"({selection}) and not agents"]
    return subprocess.call(["in-shape", shape, *pytest, *options, *extra])


def main() -> int:
    extra = shlex.split(os.environ.get("PYTEST_ARGS", ""))
    rows, statuses = [], []
    for shape in chosen_shapes():
        for selection, options in passes(sys.argv[1], shape):
            started = time.monotonic()
            status = run_pytest(shape, selection, [*options, *extra])
            result = {0: "passed", NO_TESTS_COLLECTED: "no tests"}.get(status, f"FAILED ({status})")
            rows.append(f"{shape:<12}{result:<14}{time.monotonic() - started:5.0f} s  {selection}")
            statuses.append(status)
    print("", *rows, sep="\n")
    # A narrowed run may leave some shapes without tests, but not all of them.
    accepted = {0, NO_TESTS_COLLECTED} if extra else {0}
    return 0 if 0 in statuses and accepted.issuperset(statuses) else 1


if __name__ == "__main__":
    sys.exit(main())
