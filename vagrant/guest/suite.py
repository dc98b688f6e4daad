"""Run the guest's tests on each host shape, and print a table of the results."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

SHAPES = ("root", "user", "no-manager", "runner", "container", "hybrid")
NO_TESTS_COLLECTED = 5
NEED_A_HARNESS = "tests/adapters/harnesses"


def chosen_shapes() -> list[str]:
    shapes = os.environ.get("VM_TEST_SHAPES", "").replace(",", " ").lower().split()
    for shape in shapes:
        if shape not in SHAPES:
            sys.exit(
                f"VM_TEST_SHAPES: no shape is named {shape!r}; choose from {', '.join(SHAPES)}"
            )
    return shapes or list(SHAPES)


def files_with(*words: str) -> set[str]:
    """Under emulation, collecting every file takes longer than most passes' tests.

    tests/conftest.py checks that the file of each marked test has its mark's word.
    """
    pattern = re.compile(rf"\b({'|'.join(words)})\b")
    paths = set(Path("tests").rglob("test_*.py")) - set(Path(NEED_A_HARNESS).iterdir())
    return {str(path) for path in paths if pattern.search(path.read_text())}


def passes(depth: str, shape: str) -> list[tuple[str, list[str]]]:
    """The markers and the further arguments of each call of pytest."""
    if depth == "full":
        return [("contract or smoke or rough", [])]
    # Rough tests change the host, so they run alone. The rest mostly wait for deadlines.
    if (depth, shape) == ("short", "root"):
        return [("rough and not long", sorted(files_with("rough")))]
    if shape == "root":
        rough = ("rough", sorted(files_with("rough")))
    else:
        rough = ("smoke and rough", sorted(files_with("smoke") & files_with("rough")))
    if depth == "quick" and shape in ("root", "user"):
        files = sorted(files_with("smoke", "backend"))
        return [rough, ("(smoke or default_setup) and not rough", ["-n", "3", *files])]
    return [rough, ("smoke and not rough", ["-n", "2", *sorted(files_with("smoke"))])]


def run_pytest(shape: str, selection: str, extra: list[str]) -> int:
    print(f"\n=== {shape}: {selection}", flush=True)
    # Several accounts share the checkout, and only one of them can write to it.
    cache = f"/tmp/test-cache-{shape}"
    pytest = ["env", f"HYPOTHESIS_STORAGE_DIRECTORY={cache}", "python3", "-m", "pytest"]
    options = ["-o", f"cache_dir={cache}", "-m", f"({selection}) and not agents"]
    return subprocess.call(["in-shape", shape, *pytest, *options, *extra])


def main() -> int:
    extra = shlex.split(os.environ.get("PYTEST_ARGS", ""))
    names_files = any(word.startswith("tests") for word in extra)
    rows, statuses = [], []
    for shape in chosen_shapes():
        for selection, arguments in passes(sys.argv[1], shape):
            started = time.monotonic()
            options = [word for word in arguments if not (names_files and word.endswith(".py"))]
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
