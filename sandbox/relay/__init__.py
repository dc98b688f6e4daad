"""Standing between the command and its output, for the options that need to see it."""

from __future__ import annotations

from sandbox.launch import Launch
from sandbox_platform.contract import Part, Refused


def interpose(launch: Launch) -> Part:
    """In the keeper: point `launch.fds` at pipes, and return the part whose service reads them."""
    raise Refused("not built yet")
