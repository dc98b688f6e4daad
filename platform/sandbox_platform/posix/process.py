"""One reading of one process, as each platform's table gives it."""

from __future__ import annotations

from typing import NamedTuple

from sandbox_platform.contract import Member


class Process(NamedTuple):
    pid: int
    birth: int  # with the pid, its identity; one started later never has a smaller one
    ppid: int
    pgid: int
    sid: int
    name: str
    state: str
    is_dead: bool  # a zombie, which keeps its pid from being used again
    parent_birth: int | None = None  # where births are unique, and the kernel remembers it

    def as_member(self, refused: bool = False) -> Member:
        return Member(self.pid, self.ppid, self.pgid, self.sid, self.name, self.state, refused)
