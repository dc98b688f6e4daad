"""Following a run's lineage while it goes on: once a parent exits, nothing leads to its child."""

from __future__ import annotations

import time

from sandbox_platform import host
from sandbox_platform.contract import Events
from sandbox_platform.scan import table
from sandbox_platform.scan.family import Family

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_SHARE_OF_A_CORE = 0.003
_BURST = 0.02  # CPU seconds that a quiet spell saves up, for looks in quick succession
_MOST_OVERHEAD = 8


class Tracker:
    """Looks often while the tree changes, seldom while it does not, and within a CPU budget."""

    def __init__(self, loop: Events, family: Family) -> None:
        self._loop = loop
        self._family = family
        self._pause = _SHORTEST_PAUSE
        self._paid_until = 0.0  # when the budget will have covered all looks so far
        self._counted_until = time.process_time()
        self._watch_forks_of = table.cue_on_forks(loop, lambda: self._look_in(0))
        for pid in family.known:
            self._watch_forks_of(pid)
        self._look_in(self._pause)

    def stop(self) -> None:
        self._paid_until = float("inf")
        self._loop.at(None, self._look)

    def _look(self) -> None:
        began = time.process_time()
        found = self._family.follow_lineage()
        for process in found:
            self._watch_forks_of(process.pid)
        # Waking up, and the exits of the reading threads, cost more than the look itself. So
        # all time since the last look counts, short of what must have been other work.
        ended = time.process_time()
        cost = min(ended - self._counted_until, (ended - began) * _MOST_OVERHEAD)
        self._counted_until = ended
        self._paid_until = max(self._paid_until, host.now()) + cost / _SHARE_OF_A_CORE
        self._pause = _SHORTEST_PAUSE if found else min(self._pause * 1.5, _LONGEST_PAUSE)
        self._look_in(0 if found else self._pause)  # the new ones may have children already

    def _look_in(self, pause: float) -> None:
        when = max(host.now() + pause, self._paid_until - _BURST / _SHARE_OF_A_CORE)
        self._loop.at(None if when == float("inf") else when, self._look)
