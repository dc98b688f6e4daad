"""Run the tests that only a guest can run, one guest for each part, and print a table.

The full suite notes each test as it passes, and a later call leaves those out. The notes hold for
one state of the code, so a change to a test's file repeats that file, and any other starts afresh.
"""

import argparse
import contextlib
import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from payload import CHECKOUT, checkout_files
from systems import DEFAULT

NO_TESTS_COLLECTED = 5
NOTES = CHECKOUT / "build/vm-passed"
NOTES_IN_GUEST = "/srv/checkout/build/vm-passed"
PASSED = "passed: "  # vagrant/guest/resuming.py prints these lines
NEED_A_HARNESS = "tests/adapters/harnesses/"
# What a test's file must say for it to have a mark. tests/conftest.py checks this.
WORDS = {"rough": "rough", "smoke": "smoke", "on_systemd": "backend"}


@dataclass(frozen=True)
class Part:
    name: str
    shape: str
    marks: str
    system: str = DEFAULT
    cores: int = 1  # emulation is quickest with one, but a rough tree needs two to race us


SUITES = {
    "short": [
        Part("rough", "root", "rough and not long", cores=2),
        Part("runner", "runner", "smoke and not long"),
    ],
    # The longest come first.
    "full": [
        Part("rough", "root", "rough", cores=2),
        Part("root", "root", "(smoke or on_systemd) and not rough"),
        Part("user", "user", "smoke or on_systemd"),
        Part("runner", "runner", "smoke or on_systemd"),
        *(Part(shape, shape, "smoke") for shape in ("no-manager", "container", "hybrid")),
        Part("old-landlock", "container", "smoke and not long", system="debian-12"),
    ],
}


def is_test(name: str) -> bool:
    return re.fullmatch(r"tests/(.*/)?test_\w+\.py", name) is not None


def files_for(marks: str) -> list[str]:
    """Under emulation, collecting every file takes longer than most parts' tests."""
    words = [WORDS[mark] for mark in re.findall(r"(?<!not )\b\w+", marks) if mark in WORDS]
    pattern = re.compile(rf"\b({'|'.join(words)})\b")
    tests = [name for name in checkout_files() if is_test(name)]
    tests = [name for name in tests if not name.startswith(NEED_A_HARNESS)]
    return [name for name in tests if pattern.search((CHECKOUT / name).read_text())]


def notes_folder(*settings: object) -> Path:
    """Where this state of the code has its notes."""
    chosen = sorted(item for item in os.environ.items() if item[0].startswith("SANDBOX_TEST_"))
    digest = hashlib.sha256(repr((settings, chosen)).encode())
    for name in checkout_files():
        if name.startswith(("sandbox/", "platform/", "tests/", "vagrant/")) and not is_test(name):
            digest.update(name.encode() + b"\0" + (CHECKOUT / name).read_bytes())
    return NOTES / digest.hexdigest()[:16]


def job(part: Part, extra: list[str]) -> str:
    # Several accounts share the checkout, and only one of them can write to it.
    cache = "/tmp/test-cache"
    pytest = ["env", f"HYPOTHESIS_STORAGE_DIRECTORY={cache}", "python3", "-m", "pytest", "-q"]
    pytest += ["-o", f"cache_dir={cache}", "-m", f"({part.marks}) and not agents"]
    pytest += ["-p", "vagrant.guest.resuming", f"--passed={NOTES_IN_GUEST}/{part.name}"]
    names_files = any(word.startswith("tests") for word in extra)
    files = [] if names_files else files_for(part.marks)
    return shlex.join(["in-shape", part.shape, *pytest, *files, *extra])


def run(part: Part, notes: Path | None, options: list[str], extra: list[str]) -> tuple[int, str]:
    """The status of pytest or of the guest, and the table's row."""
    carry = [f"--carry={notes}:{NOTES_IN_GUEST}"] if notes else []
    # The kernel ends the guest if this process dies.
    command = ["setpriv", "--pdeathsig", "TERM", sys.executable, str(Path(__file__).parent)]
    command += ["--system", part.system, *options, *carry, job(part, extra)]
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        noted = stack.enter_context(open(notes / part.name if notes else os.devnull, "a"))
        guest = subprocess.Popen(
            command,
            env={"VM_CORES": str(part.cores), **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        for line in stack.enter_context(guest).stdout or ():
            print(f"{part.name} | {line}", end="", flush=True)
            if line.startswith(PASSED):
                print(line.removeprefix(PASSED), end="", file=noted, flush=True)
    status = guest.returncode
    result = {0: "passed", NO_TESTS_COLLECTED: "no tests"}.get(status, f"FAILED ({status})")
    return status, f"{part.name:<14}{result:<14}{time.monotonic() - started:5.0f} s  {part.marks}"


def chosen_parts(suite: str) -> list[Part]:
    parts = {part.name: part for part in SUITES[suite]}
    names = os.environ.get("VM_TEST_PARTS", "").replace(",", " ").lower().split()
    if unknown := set(names) - parts.keys():
        sys.exit(
            f"VM_TEST_PARTS: no part is named {min(unknown)!r}; choose from {', '.join(parts)}"
        )
    return [parts[name] for name in names or parts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the guest.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--guests", type=int, default=os.cpu_count(), help="how many run at once")
    arguments, options = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for each part
    extra = shlex.split(os.environ.get("PYTEST_ARGS", ""))
    parts, notes = chosen_parts(arguments.suite), None
    if arguments.suite == "full":
        (notes := notes_folder(options)).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.guests) as pool:
        statuses, rows = zip(*pool.map(lambda p: run(p, notes, options, extra), parts), strict=True)
    print("", *rows, sep="\n")
    # A narrowed run may leave some parts without tests, but not all of them.
    accepted = {0, NO_TESTS_COLLECTED} if extra else {0}
    return 0 if 0 in statuses and accepted.issuperset(statuses) else 1


if __name__ == "__main__":
    sys.exit(main())
