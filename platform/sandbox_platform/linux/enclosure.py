"""Choosing the layers that seal and confine a run."""

from __future__ import annotations

from sandbox_platform.contract import Backend, Enclosure, Request, Unavailable


def create(seal: str, request: Request, backend: Backend) -> Enclosure:
    if seal != "off" or request.confines_files or request.confines_network or request.user:
        raise Unavailable("not built yet")
    return Enclosure("off")


def explain_refusal(error: OSError) -> Unavailable:
    return Unavailable(f"namespaces are refused: {error.strerror}")
