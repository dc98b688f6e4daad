"""The client's watch on its keeper, which tells one that hangs from one that only lacks a CPU."""

from __future__ import annotations

import signal

from sandbox.supervisor import rescue
from sandbox_platform import host
from sandbox_platform.posix.loop import Loop

PATIENCE = 5.0  # how long an overdue keeper gets to show life, after a CONT, before it is killed
_LOOKS = 50  # in that time. A keeper that is runnable at any of them gets its time anew,
_LONGEST_STARVATION = 120.0  # up to this much in all.


class Watchdog:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.keeper: list[int] | None = None  # its pid and birth, once it has told them
        self._overdue_since = 0.0
        self._idle_looks = 0
        self.has_given_up = False

    def expect_word_by(self, when: float | None) -> None:
        self._loop.at(None, self._look)
        self._loop.at(None if when is None else when + 1, self._nudge)

    def _nudge(self) -> None:
        self._signal(signal.SIGCONT)
        self._overdue_since, self._idle_looks = host.now(), 0
        self._loop.at(host.now() + PATIENCE / _LOOKS, self._look)

    def _look(self) -> None:
        """Looks are counted and not timed, as we may lack a CPU too."""
        keeper = self.keeper
        is_runnable = keeper and host.is_runnable(keeper[0]) and rescue.is_alive(keeper)
        self._idle_looks = 0 if is_runnable else self._idle_looks + 1
        if self._idle_looks < _LOOKS and host.now() < self._overdue_since + _LONGEST_STARVATION:
            self._loop.at(host.now() + PATIENCE / _LOOKS, self._look)
        else:
            self._signal(signal.SIGKILL)
            self.has_given_up = True

    def _signal(self, number: int) -> None:
        if self.keeper:
            rescue.send(self.keeper, number)
