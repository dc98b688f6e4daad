"""The keeper's children (init, the sides, and any orphans of init's), and what they prove."""

from __future__ import annotations

import os
import signal

from sandbox.supervisor.sides import Sides
from sandbox.supervisor.staging import Stage
from sandbox_platform import host
from sandbox_platform.contract import Backend


class Children:
    def __init__(self, backend: Backend, stage: Stage, sides: Sides) -> None:
        self._backend = backend
        self._stage = stage
        self._init = stage.init
        self._sides = sides
        self._init_reaped = False

    def reap(self) -> bool:
        """True on ECHILD. One of ours that has been stopped is continued."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | host.WAIT_ALL))[0]:
                self._note(*found)
        except ChildProcessError:
            return True
        return False

    def _note(self, pid: int, status: int) -> None:
        is_init = pid == self._stage.init_pid and not self._init_reaped
        if os.WIFSTOPPED(status):
            if is_init or pid in self._sides.pids:
                os.kill(pid, signal.SIGCONT)
        elif is_init:
            self._init_reaped = True
            self._backend.follow(self._backend.lineage._replace(init=None))
        elif pid in self._sides.pids:
            self._sides.pids.remove(pid)
        elif pid == self._stage.leader and self._init.status is None:
            self._init.status = status  # we adopted it when init died

    def descendants_are_gone(self) -> bool:
        if self._init.empty or not self._backend.adopts_orphans:
            return self._init.status is not None or self._init.channel.ended
        return self._init_reaped and set(host.children(os.getpid())) <= self._sides.pids

    def missing_proof(self) -> str | None:
        """The proof is init's ECHILD or, if init has died, our own, once the sides have gone."""
        if self._init.empty or not self._backend.adopts_orphans or self.reap():
            return None
        return "a descendant is left, but it cannot be seen in /proc"

    def kill_init(self) -> None:
        if not self._init_reaped:
            os.kill(self._stage.init_pid, signal.SIGKILL)

    def ours_are_reaped(self) -> bool:
        return self._init_reaped and not self._sides.pids
