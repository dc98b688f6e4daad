"""The `session` backend: a new session, killpg, and a search for whatever left them.

To end a tree, its group and each member are stopped, and the search is repeated until no process
has been born unseen: a stopped tree cannot fork ahead. Only then are they signalled. The command is
not reaped until the end, so its group's id cannot go to a stranger.

No search finds a daemon that forks twice, calls setsid and executes with an empty environment,
unless it has the Seatbelt mark. If it holds the sentinel, the verdict is `unknown`. If it has
closed that too, as Python's `subprocess` and Node do for their children, macOS still shows that it
came from the same app as the run, and the verdict is `unknown` as well. On Linux, and for a single
command of an open sandbox, it is `clean`. That is why the guarantee is `best_effort`, and why each
run without the mark gets a notice.
"""

from __future__ import annotations

import os
import signal as signals
import time
from collections.abc import Sequence

from sandbox_platform import host
from sandbox_platform.contract import (
    COMMAND_ID_VARIABLE,
    RUN_ID_VARIABLE,
    Backend,
    Events,
    Lineage,
    Member,
    ProcessReading,
    Request,
    RunLocation,
)
from sandbox_platform.scan.family import Family
from sandbox_platform.scan.readings import table
from sandbox_platform.scan.sentinel import Sentinel

NOTICE = "processes are found by a scan, which a daemon that clears its environment can escape"
_COMMANDS_NOTICE = (
    "the Seatbelt mark does not tell one command from another, so a daemon can outlive its "
    "command's verdict; it is ended with the sandbox"
)

_HANDLES_AT_ONCE = 32  # a library's caller may have few descriptors to spare
_SETTLING_PASSES = 5
_LOOK_ON_FOR = 1.0  # while nothing is found, but something suggests that there is more

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_SHARE_OF_A_CORE = 0.003
_BURST = 0.02  # CPU seconds that a quiet spell saves up, for looks in quick succession
_MOST_OVERHEAD = 8


class SessionBackend(Backend):
    name = "session"
    proof = "by a scan of all processes"
    guarantee = "best_effort"
    adopts_orphans = False

    def __init__(
        self, run_id: str, sentinel: Sentinel | None, variable: str = RUN_ID_VARIABLE
    ) -> None:
        super().__init__()
        self._family = Family(run_id, variable)
        self._sentinel = sentinel
        self._leader: ProcessReading | None = None
        self._tracker: Tracker | None = None
        self._refused: set[tuple[int, int]] = set()
        self._doubtful_since: float | None = None
        self._stays_open = False
        self._is_whole_run = variable == RUN_ID_VARIABLE

    @classmethod
    def create(cls, request: Request) -> SessionBackend:
        table.require()
        backend = cls(request.run_id, Sentinel.hand_out(request))
        backend.notices.append(NOTICE)
        backend._stays_open = request.stays_open
        return backend

    @classmethod
    def recover(cls, run_id: str, location: RunLocation) -> SessionBackend:
        """What is left of a run whose keeper has died.

        The location's pids are acted on: leave them out unless they are the keeper's own word.
        """
        backend = cls(run_id, Sentinel.recover(location))
        family = backend._family
        family.has_seatbelt_mark = location.get("seatbelt_mark") is True
        match location.get("leader"):
            case [int(leader), int(birth)]:
                family.began = birth
                backend._leader = backend._admit(leader, birth)
                match location.get("init"):
                    case [int(init), int(birth)] if backend._admit(init, birth):
                        family.roots.add(init)
                if isinstance(session := location.get("session"), int):
                    family.sessions.add(session)
        return backend

    def for_command(self, command_id: str, fds: dict[int, int]) -> Backend:
        return SessionBackend(command_id, Sentinel.for_command(fds), COMMAND_ID_VARIABLE)

    def trust_seatbelt_mark(self, trusted: bool) -> None:
        """Say whether members carry the Seatbelt mark.

        No process can shed that mark, so with it the notice does not hold.
        """
        self._family.has_seatbelt_mark = trusted
        self.notices[:] = [text for text in self.notices if text not in (NOTICE, _COMMANDS_NOTICE)]
        if not trusted:
            self.notices.append(NOTICE)
        elif self._stays_open:
            self.notices.append(_COMMANDS_NOTICE)

    def follow(self, lineage: Lineage) -> None:
        is_first = self.lineage.leader is None
        super().follow(lineage)
        if not is_first or lineage.leader is None:
            return  # only before the launch are these pids sure to be ours
        family, init = self._family, lineage.init or os.getpid()
        if root := table.read(init):  # it has executed nothing, so it cannot be stuck
            family.admit(root)
            family.roots.add(init)
            family.began = root.birth
        # With a terminal the session is init's, and the command leads only a group. Either way
        # it is one that a known process began, and so is counted.
        leader = family.read([lineage.leader]).get(lineage.leader)
        if leader and leader.ppid == init:
            family.admit(leader)
            self._leader = leader
        if lineage.spawner and (spawner := table.read(lineage.spawner)):
            family.admit(spawner)

    def watch(self, loop: Events) -> None:
        self._tracker = Tracker(loop, self._family)

    def init_fds(self) -> Sequence[int]:
        return self._sentinel.fds() if self._sentinel else ()

    def members(self) -> list[Member]:
        self._family.search_thoroughly()
        return self._as_members()

    def terminate(self, signal: int) -> list[Member]:
        # Signalling a running tree would miss a child forked meanwhile, or else hit the helper
        # that a handler starts to save its work. Children go first, so that no parent sees a
        # stopped child, and no stopped group is orphaned, which would bring it a HUP.
        try:
            self._stop_all()
        finally:
            found = self._family.living()
            self._send(found[::-1], signal, signals.SIGCONT)
            self._send_to_group(signals.SIGCONT)
        return self._as_members(found)

    def kill(self) -> list[Member]:
        try:
            self._stop_all()
        finally:
            found = self._family.living()
            self._send_to_group(signals.SIGKILL)
            self._send(found[::-1], signals.SIGKILL)
        return self._as_members(found)

    def is_empty(self) -> bool:
        self._family.refresh()
        if not self._family.living():
            self._family.search_thoroughly()
        if self._family.living():
            self._doubtful_since = None
            return False
        if not self._family.unread and not (self._sentinel and self._sentinel.is_held()):
            return True
        # A process that keeps changing its pid may be met yet, and an exit may still finish.
        self._doubtful_since = self._doubtful_since or host.now()
        return host.now() > self._doubtful_since + _LOOK_ON_FOR

    def doubt(self) -> str | None:
        if self._family.unread:
            return f"process {min(self._family.unread)} could not be read, and may be the run's"
        if self._is_whole_run and (stray := self._family.stray()):
            return f"process {stray.pid} ({stray.name}) is a new orphan, and may be the run's"
        return self._sentinel.doubt() if self._sentinel else None

    def release(self) -> None:
        if self._tracker:
            self._tracker.stop()
        if self._sentinel:
            self._sentinel.close()

    def _admit(self, pid: int, birth: int) -> ProcessReading | None:
        process = self._family.read([pid]).get(pid)
        if process is None or process.birth != birth:
            return None
        self._family.admit(process)
        return process

    def _stop_all(self) -> None:
        """Stop members until the set holds still.

        A stop does not cut short a fork that is under way.
        """

        def stop(found: list[ProcessReading]) -> None:
            self._send(found, signals.SIGSTOP)

        family = self._family
        self._send_to_group(signals.SIGSTOP)
        stop(family.living())
        give_up = host.now() + _LOOK_ON_FOR
        for _ in range(_SETTLING_PASSES):
            family.refresh()
            busy = [p for p in family.living() if p.state == "R" and not self._has_refused(p)]
            before = set(family.known)
            family.search(stop, self._stop_newborn)
            if (not busy and family.known.keys() <= before) or host.now() > give_up:
                return
            time.sleep(0.001)

    def _stop_newborn(self, pids: set[int]) -> None:
        """Stop those of these new processes that carry the run's id.

        A process that forks and exits all the time is gone before it has been judged in full. So
        the mark alone is read first. It is that of the handle's process, if that still lives.
        """
        handles = _open(sorted(pids)[-_HANDLES_AT_ONCE:])
        try:
            for pid in self._family.carrying_run_id(reversed(handles)):
                handles[pid].send(signals.SIGSTOP)
        finally:
            _close(handles)

    def _send_to_group(self, number: int) -> None:
        """Signal the command's process group.

        The group's id is ours for as long as the leader, dead or alive, has not been reaped.
        """
        if self._leader and self._confirmed([self._leader]):
            try:
                os.killpg(self._leader.pid, number)
            except (ProcessLookupError, PermissionError):
                pass  # macOS answers EPERM for a group of zombies; a real refusal shows in `_send`

    def _send(self, processes: Sequence[ProcessReading], *numbers: int) -> None:
        for start in range(0, len(processes), _HANDLES_AT_ONCE):
            batch = processes[start : start + _HANDLES_AT_ONCE]
            handles = _open([each.pid for each in batch])
            try:
                # Read with the handle open: if the birth still fits, the handle is that process.
                for process in self._confirmed([each for each in batch if each.pid in handles]):
                    for number in numbers:
                        if not handles[process.pid].send(number) and number != signals.SIGCONT:
                            self._refused.add((process.pid, process.birth))
            finally:
                _close(handles)

    def _confirmed(self, processes: Sequence[ProcessReading]) -> list[ProcessReading]:
        now = self._family.read(each.pid for each in processes)
        return [each for each in processes if (it := now.get(each.pid)) and it.birth == each.birth]

    def _has_refused(self, process: ProcessReading) -> bool:
        return (process.pid, process.birth) in self._refused

    def _as_members(self, found: list[ProcessReading] | None = None) -> list[Member]:
        processes = self._family.living() if found is None else found
        return [each.as_member(self._has_refused(each)) for each in processes]


def _open(pids: list[int]) -> dict[int, host.Handle]:
    handles = {}
    for pid in pids:
        try:
            handles[pid] = host.Handle(pid)
        except OSError:
            pass  # gone; or no descriptor is free, and the next round tries again
    return handles


def _close(handles: dict[int, host.Handle]) -> None:
    for handle in handles.values():
        handle.close()


class Tracker:
    """Follows a run's lineage while it goes on: once a parent exits, nothing leads to its child.

    It looks often while the tree changes, seldom while it does not, and within a CPU budget.
    """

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
