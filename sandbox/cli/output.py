"""Our own words, on stderr."""

from __future__ import annotations

import os
import select
from collections.abc import Iterable

from sandbox.text import printable

_PATIENCE = 2.0


def tell(lines: Iterable[str]) -> None:
    write_patiently(2, "".join(f"sandbox: {printable(line)}\n" for line in lines).encode())


def write_patiently(fd: int, data: bytes) -> None:
    """A closed stream, or one that nobody reads, must not hold up or fail the run."""
    try:
        while data and select.select([], [fd], [], _PATIENCE)[1]:
            try:
                data = data[os.write(fd, data[: select.PIPE_BUF]) :]
            except BlockingIOError:
                pass  # another writer took the room
    except OSError:
        pass
