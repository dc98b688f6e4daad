"""Run one tree under the wrapper, and print what is left of it. The order comes on stdin.

It imports nothing of `sandbox`, looks at no process list, and signals nothing.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

_LAST_WORDS = 600


class Pulses:
    """The reading ends of the levels' FIFOs."""

    def __init__(self, folder: str, levels: int) -> None:
        self.began = time.monotonic()
        self.grew_at: float | None = None
        self._fifos = []
        for level in range(1, levels + 1):
            os.mkfifo(path := f"{folder}/level-{level}")
            os.chmod(path, 0o622)
            self._fifos.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def living_levels(self) -> list[int]:
        # From the top down, since a new process takes the next level before it leaves the last.
        return [level for level, fd in enumerate(self._fifos, 1) if self._has_writer(fd)]

    def _has_writer(self, fd: int) -> bool:
        try:
            while data := os.read(fd, 1 << 16):
                if b"R" in data:
                    self.grew_at = time.monotonic() - self.began
        except BlockingIOError:
            return True
        return False

    def watch_until(self, done: Callable[[list[int]], bool], seconds: float) -> list[int]:
        give_up = time.monotonic() + seconds
        while not done(living := self.living_levels()) and time.monotonic() < give_up:
            time.sleep(0.02)
        return living


def try_wrapper(order: dict[str, Any]) -> dict[str, Any]:
    pulses = Pulses(order["folder"], order["levels"])
    # Not a pipe: a wrapper may wait for what has leaked to close one.
    with open(f"{order['folder']}/output", "a+b") as output:
        try:
            wrapper = subprocess.Popen(
                order["argv"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,  # as a shell's job; a wrapper may signal its own group
            )
        except OSError as error:
            said = f"cannot execute {order['argv'][0]}: {error.strerror}"
            return {"grew_at": None, "exit_code": None, "living": [], "said": said}
        pulses.watch_until(lambda living: wrapper.poll() is not None, order["patience"])
        exit_code, took = wrapper.returncode, time.monotonic() - pulses.began
        living = pulses.watch_until(lambda living: not living, order["settle"])
        output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS))
        said = output.read(_LAST_WORDS).decode(errors="replace").strip()
    return {
        "grew_at": pulses.grew_at,
        "exit_code": exit_code,
        "took": took,
        "living": living,
        "said": said,
    }


if __name__ == "__main__":
    json.dump(try_wrapper(json.load(sys.stdin)), sys.stdout)
