"""Limits for the whole tree."""

from __future__ import annotations

from sandbox_platform.contract import Backend, Refused, Request


def enforce(backend: Backend, request: Request) -> None:
    raise Refused("limits are not built yet")
