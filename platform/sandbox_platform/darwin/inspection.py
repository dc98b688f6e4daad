"""What a process is doing, as far as psutil can tell on any platform."""

from __future__ import annotations

from typing import Any

import psutil

_COMMAND_LIMIT = 4096


def describe(pid: int) -> dict[str, Any]:
    """Those that can be read of: command, cpu_s and memory_bytes."""
    facts: dict[str, Any] = {}
    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        facts["cpu_s"] = times.user + times.system
        facts["memory_bytes"] = process.memory_info().rss
        if words := "\0".join(process.cmdline())[:_COMMAND_LIMIT]:
            facts["command"] = words.split("\0")
    except (psutil.Error, OSError, RuntimeError):
        pass  # gone, or another user's
    return facts
