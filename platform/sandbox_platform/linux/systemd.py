"""The `systemd` backend."""

from __future__ import annotations

from typing import Self

from sandbox_platform.contract import Request, Unavailable
from sandbox_platform.linux.cgroup import CgroupBackend


class SystemdBackend(CgroupBackend):
    @classmethod
    def create(cls, request: Request) -> Self:
        raise Unavailable("not built yet")
