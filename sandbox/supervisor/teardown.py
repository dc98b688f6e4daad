"""Ending a tree and verifying that it is gone. Keeper, init, client and `gc` all do it so."""

from __future__ import annotations

import signal as signals
from collections.abc import Callable, Mapping
from typing import Any

from sandbox.report import model as report
from sandbox_platform import host
from sandbox_platform.contract import Backend, Member, RunLocation
from sandbox_platform.posix.loop import Loop

KILL_PATIENCE = 4.0  # KILL is repeated until the tree has not shrunk for this long,
KILL_LIMIT = 60.0  # or for this long in all
_LAST_RESORT_AFTER = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1

_WHY_IT_SURVIVED = {
    "D": "it is in uninterruptible sleep (state D), and will die when its kernel call returns",
    "Z": "its main thread has exited (state Z), and the other threads have not",
    "t": "a tracer is holding it (state t)",
}


class Teardown:
    """`descendants_gone` is the half of the evidence that lies with the tree's ancestors."""

    def __init__(self, loop: Loop, backend: Backend, descendants_gone: Callable[[], bool]) -> None:
        self._loop = loop
        self._backend = backend
        self._descendants_gone = descendants_gone
        self._found: dict[int, Member] = {}
        self._killed: set[int] = set()
        self._refused: set[int] = set()
        self._survivors: list[Member] = []
        self.kill_at = 0.0  # may be brought forward during the grace period

    def is_over(self) -> bool:
        return self._descendants_gone() and self._backend.is_empty()

    def terminate(self, signal: int) -> None:
        """The first signal and CONT to every member, then the grace period."""
        if signal != signals.SIGKILL:
            self._note(self._backend.terminate(signal))
            self._wait_out_grace()

    def kill(self, last_resort: Callable[[list[Member]], object] = lambda left: None) -> None:
        """KILL, again and again, until the tree is empty or it is plain that it will not be."""
        began = host.now()
        give_up = began + KILL_PATIENCE
        fewest: int | None = None
        pause = _FIRST_PAUSE * 5
        if not self.is_over():  # a cgroup's members may be dead before `kill` can list them
            self._note(doomed := self._backend.first_members(report.MOST_LISTED))
            self._killed.update(member.pid for member in doomed)
        while not self.is_over() and host.now() < min(give_up, began + KILL_LIMIT):
            left = self._backend.kill()
            self._note(left)
            self._killed.update(member.pid for member in left)
            self._refused = {member.pid for member in left if member.refused}
            if fewest is None or len(left) < fewest:
                fewest, give_up = len(left), host.now() + KILL_PATIENCE
            if host.now() > began + _LAST_RESORT_AFTER:
                last_resort(left)
            self._loop.run_until(self.is_over, host.now() + pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def verify(self, missing_proof: str | None) -> tuple[str, str]:
        """The verdict and its evidence, from a fresh reading: never from signals sent.

        `missing_proof` says why the ancestors' half is lacking, if it is.
        """
        self._survivors = self._backend.members()
        if self._survivors:
            return "leaked", "processes were still there after KILL"
        if not self._backend.is_empty():
            return "unknown", "the container is not empty, but no process in it can be named"
        if doubt := missing_proof or self._backend.doubt():
            return "unknown", doubt
        return "clean", self._backend.proof

    def account(
        self,
        verdict: str,
        evidence: str,
        details: Mapping[int, Mapping[str, Any]],
        site: RunLocation,
    ) -> dict[str, Any]:
        """The `cleanup` part of the report."""
        alive = {member.pid: member for member in self._survivors}
        ended, survivors = [], []
        for entry in report.describe((self._found | alive).values(), details, site):
            if member := alive.get(entry["pid"]):
                survivors.append(entry | {"state": member.state, "why": self._why(member)})
            else:
                ended.append(entry | {"killed": entry["pid"] in self._killed})
        return report.cleanup(verdict, self._backend.guarantee, evidence, ended, survivors)

    def _why(self, member: Member) -> str:
        if member.pid in self._refused:
            return "we may not signal it, since it has become another user"
        if member.pid not in self._killed:
            return "it was born after the last KILL"
        return _WHY_IT_SURVIVED.get(member.state, f"it outlasted KILL (state {member.state})")

    def _note(self, members: list[Member]) -> None:
        for member in members:
            self._found.setdefault(member.pid, member)

    def _wait_out_grace(self) -> None:
        # Init's word wakes the loop at once. A scan, or a cgroup without init, has to be asked.
        pause = _FIRST_PAUSE
        while not self.is_over() and host.now() < self.kill_at:
            self._loop.turn(min(self.kill_at, host.now() + pause))
            pause = min(pause * 1.5, _LONGEST_PAUSE)
