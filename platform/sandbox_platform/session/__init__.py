"""The `session` backend."""

from __future__ import annotations

from sandbox_platform.contract import Backend, Request, Site, Unavailable


class SessionBackend(Backend):
    @classmethod
    def create(cls, request: Request) -> SessionBackend:
        raise Unavailable("not built yet")

    @classmethod
    def recover(cls, run_id: str, site: Site) -> SessionBackend:
        raise Unavailable("not built yet")
