"""Putting a run on macOS under Seatbelt, or saying what it lacks without."""

from __future__ import annotations

from sandbox_platform.contract import Backend, Refused, Request, Seal, Unavailable
from sandbox_platform.darwin.layer import Seatbelt, SeatbeltLayer
from sandbox_platform.posix.pathrules import unprotected
from sandbox_platform.scan import SessionBackend


def create(seal: str, request: Request, backend: Backend, seatbelt: Seatbelt) -> Seal:
    assert isinstance(backend, SessionBackend)
    if request.user:
        raise Refused("--user is not available on macOS; use `sudo -u NAME sandbox run ...`")
    if request.explain:
        raise Refused(
            "--explain is not available on macOS, where no process can watch another's calls; "
            "ask `sandbox why PATH`"
        )
    if seal == "seatbelt":
        return Seal("seatbelt", [SeatbeltLayer(request, backend, seatbelt)])
    if request.confines_files or request.confines_network:
        raise Unavailable("on macOS only Seatbelt confines files and the network")
    if request.protect:
        backend.notices.append(unprotected(request.protect, "without a seal"))
    return Seal("off")
