"""Which processes belong to a run, where the kernel keeps no list of them.

Any one sign makes a member, and a member stays one for life:

    lineage     its parent is a member, or our init
    session     it is in a session that a member began
    marks       it carries the run's id in its environment, or the run's Seatbelt mark

A number proves nothing by itself, since it is used again. So a parent or a session counts only
while a process known by pid and birth, if only as a zombie, still keeps that number taken.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable

from sandbox_platform import host
from sandbox_platform.contract import ProcessReading
from sandbox_platform.scan.readings import BoundedReader, Environments, table

_MOST_PASSES = 50
_LONGEST_SEARCH = 1.0  # a tree may grow as fast as we look; later rounds find the rest
_MOST_FOREBEARS = 1 << 16

OnFound = Callable[[list[ProcessReading]], object]


class Family:
    def __init__(self, run_id: str, variable: str) -> None:
        """`variable` is the one in which members carry that id."""
        self._run_id = run_id
        self._environments = Environments(variable)
        self._unmarked: set[tuple[int, int]] = set()
        self._forebears: dict[int, None] = {}  # the births of members, dead ones too
        self.read = BoundedReader(table.read)
        self.known: dict[int, ProcessReading] = {}  # parents before children; roots and zombies too
        self.roots: set[int] = set()  # ours: searched below, and never members
        self.sessions: set[int] = set()
        self.began = 0  # no process with an earlier birth descends from the command
        self.has_seatbelt_mark = False
        self.unread: set[int] = set()  # those that the last search could not judge

    def admit(self, process: ProcessReading) -> None:
        self.known[process.pid] = process
        self.sessions.add(process.pid)  # the id of any session that it has begun, or will
        if process.parent_birth is not None:
            self._forebears[process.birth] = None
            if len(self._forebears) > _MOST_FOREBEARS:
                del self._forebears[next(iter(self._forebears))]

    def living(self) -> list[ProcessReading]:
        """The members as last read."""
        return self._members_among(self.known.values())

    def refresh(self) -> None:
        """Read the known ones again. One that is stuck stays as it was."""
        for pid, process in self.read(self.known).items():
            if process and process.birth == self.known[pid].birth:
                # macOS does not tell the session of a process that has begun to exit.
                self.admit(process._replace(sid=process.sid or self.known[pid].sid))
            else:
                del self.known[pid]
                self.roots.discard(pid)
        self.sessions &= {each.sid for each in self.known.values()} | self.known.keys()

    def follow_lineage(self) -> list[ProcessReading]:
        """Admit the members' new children. The cost does not grow with the machine's load."""
        if not (young := table.children(self.known) - self.known.keys()):
            return []
        readings = [process for process in self.read(young).values() if process]
        self.refresh()  # after those readings, so that a parent seen now had its pid then
        return self._admit_kin(readings)

    def search(
        self,
        on_found: OnFound = lambda found: None,
        on_born: Callable[[set[int]], object] = lambda pids: None,
    ) -> None:
        """Judge every process, then those born meanwhile, until none of them could have forked
        unseen. `on_born` hears of those at once, and `on_found` of each pass's new members."""
        give_up = host.now() + _LONGEST_SEARCH
        listed: set[int] = set()
        self.unread = set()
        for _ in range(_MOST_PASSES):
            fresh = set(table.pids()) - listed
            is_first, listed = not listed, listed | fresh
            if fresh and not is_first:
                on_born(fresh)
            is_settled = self._judge(fresh, on_found)
            if (is_settled and not is_first) or host.now() > give_up:
                return

    def search_thoroughly(self) -> None:
        """Search for a verdict: if there is nobody to end, wait a little for the unread."""
        give_up = host.now() + _LONGEST_SEARCH
        self.search()
        while self.unread and not self.living() and host.now() < give_up:
            time.sleep(0.02)
            self.search()

    def stray(self) -> ProcessReading | None:
        """An orphan that shows no sign, and yet may have begun as a member. It gets no signal."""
        if self.has_seatbelt_mark or not self.began:
            return None
        everyone = self.read(set(table.pids()) - {0, 1})
        for process in filter(None, everyone.values()):
            leader = everyone.get(process.sid) or process  # a member cannot join an older session
            is_young = min(process.birth, leader.birth) >= self.began
            is_unknown = process.pid not in self.known and not process.is_dead
            if is_young and is_unknown and table.may_be_our_orphan(process):
                return process
        return None

    def carrying_run_id(self, pids: Iterable[int]) -> list[int]:
        run_ids = self._environments.run_ids(pids)
        return [pid for pid in run_ids if run_ids[pid] == self._run_id]

    def _judge(self, pids: set[int], on_found: OnFound) -> bool:
        """Admit the members among these. True if each of them is plainly a stranger."""
        pids = pids - {0, 1, os.getpid()}
        readings = self.read(sorted(pids, reverse=True))  # the young ones are the short-lived
        self.unread |= pids - readings.keys() - self.known.keys()
        self.refresh()
        present = [each for each in readings.values() if each]
        others = [p for p in present if p.birth >= self.began and p.pid not in self.known]
        found = self._admit_kin(others)
        on_found(self._members_among(found))
        marked, all_were_plain = self._sort_by_marks([p for p in others if p.pid not in self.known])
        for process in marked:
            self.admit(process)
        marked += self._admit_kin(others)
        on_found(self._members_among(marked))
        return all_were_plain and len(present) == len(readings) and not found and not marked

    def _admit_kin(self, candidates: Collection[ProcessReading]) -> list[ProcessReading]:
        admitted: list[ProcessReading] = []
        waiting = sorted(candidates, key=lambda each: (each.birth, each.pid))
        while True:
            before = len(admitted)
            for process in waiting:
                if process.pid not in self.known and self._is_kin(process):
                    self.admit(process)
                    admitted.append(process)
            if len(admitted) == before:
                return admitted

    def _is_kin(self, process: ProcessReading) -> bool:
        parent = self.known.get(process.ppid)
        return (
            process.sid in self.sessions
            or (parent is not None and parent.birth <= process.birth)
            or process.parent_birth in self._forebears
        )

    def _sort_by_marks(self, candidates: list[ProcessReading]) -> tuple[list[ProcessReading], bool]:
        """Those with a mark, and whether all the others were seen to have none."""
        unjudged = [each for each in candidates if (each.pid, each.birth) not in self._unmarked]
        alive = {each.pid: each for each in unjudged if not each.is_dead}
        marked = set()
        if self.has_seatbelt_mark:
            marked = {pid for pid in alive if table.is_marked(self._run_id, pid)}
        run_ids = self._environments.run_ids(pid for pid in alive if pid not in marked)
        self.unread |= alive.keys() - marked - run_ids.keys()
        marked |= {pid for pid in run_ids if run_ids[pid] == self._run_id}
        plain = [pid for pid in run_ids if run_ids[pid] is not None and pid not in marked]
        self._unmarked.update((pid, alive[pid].birth) for pid in plain)
        # A mark is read by pid alone. Should that be a new owner's, the birth that we hold is
        # the old owner's, and no signal gets past the check of it.
        return [alive[pid] for pid in marked], len(plain) + len(marked) == len(unjudged)

    def _members_among(self, processes: Iterable[ProcessReading]) -> list[ProcessReading]:
        ours = {*self.roots, os.getpid()}
        return [each for each in processes if not each.is_dead and each.pid not in ours]
