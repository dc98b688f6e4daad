"""What the tests share. Nothing here imports the product: it is the independent witness."""

import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LINUX = sys.platform == "linux"
BACKENDS = ("systemd", "cgroup", "subreaper", "session")
IN_GUEST = os.environ.get("SANDBOX_TEST_GUEST") == "1" and Path("/etc/sandbox-test-guest").exists()
SHAPE = os.environ.get("SANDBOX_TEST_SHAPE")
FULL = bool(os.environ.get("SANDBOX_TEST_FULL"))  # the long versions of tests
SLOWDOWN = float(os.environ.get("SANDBOX_TEST_SLOWDOWN", "1"))

# An interpreter that any user can run, for the programs that tests start.
_SYSTEMS = "/usr/bin/python3"
PYTHON = _SYSTEMS if LINUX and os.path.exists(_SYSTEMS) else os.path.realpath(sys.executable)

LIFE = 55  # seconds after which every test process ends by itself


def scaled(seconds):
    """A time that something must be given to happen in. Every allowance goes through here."""
    return min(seconds * SLOWDOWN, LIFE - 5)


PATIENCE = scaled(25)  # for what should happen at once; reaching it means failure


def wait_for(condition, what, seconds=PATIENCE, every=0.01):
    """Poll until `condition()` is true, and return its value."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(every * SLOWDOWN)
    return value
