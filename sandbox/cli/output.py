"""Our own words, on stderr."""

from __future__ import annotations

import os
import select
from collections.abc import Iterable

from sandbox.text import printable

_PATIENCE = 2.0


def tell(lines: Iterable[str]) -> None:
    """A closed stderr, or one that nobody reads, must not hold up or fail the run."""
    data = "".join(f"sandbox: {printable(line)}\n" for line in lines).encode()
    try:
        while data and select.select([], [2], [], _PATIENCE)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]
    except OSError:
        pass
