"""The rules of `--allow-host`."""

from __future__ import annotations

from typing import Any


def normalise(rule: str) -> str:
    """The rule in a form that normalises to itself. Raises `ValueError`, naming the way out."""
    raise ValueError("not built yet")


def denial_lines(network: dict[str, Any]) -> list[str]:
    """From the report's `network`: what was denied, with the flag that would allow it."""
    return []
