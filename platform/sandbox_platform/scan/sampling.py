"""--memory and --pids where the kernel cannot enforce them: look often, and end the run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from sandbox_platform import host
from sandbox_platform.contract import Backend, Lineage, Part, Peer, Service
from sandbox_platform.contract.messages import End

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_REST_FACTOR = 10  # looking at a large tree should take about a tenth of a CPU
_SECOND_LOOK_AFTER = 0.01


class Use(NamedTuple):
    memory: int
    threads: int


def limit_reason(limit: str, value: int) -> str:
    if limit == "memory":
        return f"it needed more than the {value / 2**20:g}M of memory that --memory allows"
    return f"it needed more than the {value} processes and threads that --pids allows"


class Sampler(Part):
    """Measures the members from a helper, and ends the run when they are over a limit.

    `measure` gives None for a process that is gone or hidden.

    It may count shared memory once for each process that shares it. `share`, if given, is the
    slower and fairer figure, and is asked only when the sum is over the limit.
    """

    def __init__(
        self,
        backend: Backend,
        memory: int | None,
        pids: int | None,
        measure: Callable[[int], Use | None],
        share: Callable[[int], int | None] = lambda pid: None,
    ) -> None:
        super().__init__()
        self._backend = backend
        self._measure = measure
        self._share = share
        self._limits = {name: n for name, n in (("memory", memory), ("pids", pids)) if n}
        self.enforcement = dict.fromkeys(self._limits, "sampling")
        options = " and ".join(f"--{name}" for name in self._limits)
        self.notices = [f"only sampling enforces {options} here, so a burst can overshoot"]

    def before_launch(self) -> list[Service]:
        return [Service("sampler", self._serve, self._backend.init_fds())]

    def _serve(self, keeper: Peer) -> None:
        _, init, leader, *_ = self._backend.lineage
        if self._backend.adopts_orphans and init is not None:
            # From the keeper down we would count the helpers that are born after us.
            self._backend.follow(Lineage(init, None, leader, root_birth=host.birth(init)))
        pause = _SHORTEST_PAUSE
        suspected = None
        while keeper.wait(pause) is None and not keeper.ended:
            began = time.process_time()
            passed = self._limit_passed()
            if passed and passed == suspected:
                reason = limit_reason(passed, self._limits[passed])
                keeper.send(End(outcome="limit", limit=passed, reason=reason))
                keeper.wait()
                return
            # One look is no proof: it takes time, and a child of vfork shows its parent's memory.
            suspected = passed
            rest = (time.process_time() - began) * _REST_FACTOR
            pause = _SECOND_LOOK_AFTER if passed else min(_SHORTEST_PAUSE + rest, _LONGEST_PAUSE)

    def _limit_passed(self) -> str | None:
        members = self._backend.members()
        uses = {member.pid: self._measure(member.pid) or Use(0, 1) for member in members}
        pids, memory = self._limits.get("pids"), self._limits.get("memory")
        if pids and sum(use.threads for use in uses.values()) > pids:
            return "pids"
        if memory and sum(use.memory for use in uses.values()) > memory:
            shares = ((self._share(pid), use.memory) for pid, use in uses.items())
            if sum(whole if share is None else share for share, whole in shares) > memory:
                return "memory"
        return None
