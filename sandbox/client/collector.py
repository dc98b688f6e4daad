"""`sandbox gc`: ending what is left of runs that have no keeper, and tidying the state folder.

A process is taken for a run's only if it is in a cgroup named for that run, or carries the
run's mark. The pids in a record are never signalled: they may date from another boot, or
from another container that shares the folder.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import NotRequired, TypedDict

from sandbox import atomic
from sandbox.client.recovery import Recovery
from sandbox.core import timing
from sandbox.features import closing
from sandbox.records import folder as state_folder
from sandbox.records import model as report
from sandbox.records import scratch
from sandbox.records.folder import StateFolder
from sandbox.records.model import EXIT_FAILED, Cleanup, Ending, Process
from sandbox.records.processes import describe
from sandbox.records.runs import Damaged, Record, Runs, keeper_is_alive
from sandbox.removal import remove_tree
from sandbox_platform import host, remains
from sandbox_platform.contract import RunLocation
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix.loop import Loop

_MOST_PASSES = 8
_TEMPORARY_FILE_AGE = 600


class Remnant(TypedDict):
    """What `gc` found of one run. A dry run has no `cleanup`, and settles nothing."""

    id: str
    found: list[Process]
    cleanup: Cleanup | None
    settled: NotRequired[bool]


class Collector:
    """One pass of `gc` over a state folder."""

    def __init__(self, runs: Runs, dry_run: bool, complain: Callable[[str], object]) -> None:
        assert runs.folder
        self._runs = runs
        self._folder: StateFolder = runs.folder
        self._dry_run = dry_run
        self._complain = complain
        self._large: dict[str, RunLocation] = {}  # temporary folders, left until the end
        self.has_failed = runs.is_damaged

    def collect_all(self) -> list[Remnant]:
        findings: dict[str, Remnant] = {}
        for _ in range(_MOST_PASSES):  # ending a run loses any run that was started inside it
            marked, kept = self._marked_ids()
            wanted = sorted({*self._runs.open_ids(), *marked} - kept - findings.keys())
            found = {run_id: each for run_id in wanted if (each := self._collect(run_id))}
            findings |= found
            if self._dry_run or not any(each["found"] for each in found.values()):
                break
        self._finish_removals()
        return list(findings.values())

    def collect(self, run_id: str) -> None:
        self._collect(run_id)
        self._finish_removals()

    def _collect(self, run_id: str) -> Remnant | None:
        """None for a live run, and for one of which there was nothing to collect.

        Nothing that goes wrong with one run, or with its files, keeps us from its processes or
        from the other runs.
        """
        lock = None
        try:
            if not self._dry_run and (lock := self._folder.take_over(run_id)) is None:
                return None
        except OSError:
            pass  # its keeper, if it has one, is known by other means
        if lock is None and self._runs.is_locked(run_id):
            return None
        try:
            return self._collect_unowned(run_id)
        except Exception as error:  # a record that a run has written may hold anything
            cause = in_words(error) if isinstance(error, OSError) else "its record is damaged"
            self._fail(f"cannot collect run {run_id}: {cause}")
            return None
        finally:
            self._forget_if_unrecorded(run_id)
            if lock is not None:
                os.close(lock)

    def _forget_if_unrecorded(self, run_id: str) -> None:
        try:
            is_recorded = os.access(f"{run_id}.json", os.F_OK, dir_fd=self._folder.open)
            if not (is_recorded or self._dry_run):
                self._folder.forget(run_id)
        except OSError:
            pass  # the folder is damaged, which has been told

    def _fail(self, text: str) -> None:
        self.has_failed = True
        self._complain(text)

    def _remove_scratch(self, run_id: str, location: RunLocation, seconds: float | None) -> None:
        try:
            if problem := scratch.remove(run_id, location, seconds):
                self._fail(problem)
        except TimeoutError:
            self._large[run_id] = location

    def _finish_removals(self) -> None:
        while self._large:
            self._remove_scratch(*self._large.popitem(), seconds=None)

    def remove_stale_files(self) -> int:
        """Records past their number or age, and what an interrupted write left."""
        try:
            expired = self._folder.expired()
            stale = [(self._folder.done, name) for name in expired]
            for folder in (self._folder.open, self._folder.done):
                for name in os.listdir(folder):
                    if name.endswith(".tmp") and _age(folder, name) > _TEMPORARY_FILE_AGE:
                        stale.append((folder, name))
        except OSError as error:
            if not self._runs.is_damaged:
                self._fail(f"cannot tidy {self._folder.path}: {in_words(error)}")
            return 0
        if not self._dry_run:
            for folder, name in stale:
                atomic.remove(folder, name)
            for run_id in filter(state_folder.is_run_id, map(state_folder.id_in, expired)):
                remove_tree(f"{state_folder.STEPS}/{run_id}.jsonl", within=self._folder.done)
        return len(stale)

    def _marked_ids(self) -> tuple[set[str], set[str]]:
        """Runs of this folder whose mark some process carries, and those that have a keeper."""
        ours = _ancestors(os.getpid())
        marks = {
            pid: run_id
            for pid, run_id in remains.carried_run_ids().items()
            if state_folder.is_run_id(run_id) and run_id.endswith(self._folder.tag)
        }
        # Someone may have removed a live run's lock. A keeper above a process still tells.
        kept = {run_id for pid, run_id in marks.items() if pid in ours or _has_keeper(run_id, pid)}
        return set(marks.values()), kept

    def _collect_unowned(self, run_id: str) -> Remnant | None:
        record = self._read(run_id)
        if record and record.state != "finished" and keeper_is_alive(run_id, record.location):
            return None
        if record and record.state != "finished" and self._finished(run_id):
            record = None  # its keeper died between writing the last record and removing this
            if not self._dry_run:
                atomic.remove(self._folder.open, f"{run_id}.json")
        loop = Loop()
        grace = min((record and record.number("grace")) or timing.GC_GRACE, timing.GC_GRACE)
        location = record.location if record else {}
        recovery = Recovery(loop, run_id, location, None, signal.SIGTERM, grace)
        if self._dry_run:
            found = describe(recovery.remains.members(), {})
            return {"id": run_id, "found": found, "cleanup": None} if record or found else None
        try:
            cleanup = recovery.finish()
            is_left = cleanup["verdict"] == "leaked" or not recovery.remains.is_empty()
        finally:
            recovery.remains.release()
            loop.close()
        found = [*cleanup["ended"], *cleanup["survivors"]]
        if record:
            if not is_left:
                remains.clear_placeholders(record.location)
            self._remove_scratch(run_id, record.location, scratch.AT_ONCE)
        if record := record or (self._finished(run_id) if found else None):
            try:
                self._update(record, cleanup, is_left)
            except OSError as error:
                self._fail(f"cannot update the record of run {run_id}: {in_words(error)}")
        if not (record or found):
            return None
        return {"id": run_id, "found": found, "cleanup": cleanup, "settled": not is_left}

    def _read(self, run_id: str) -> Record | None:
        try:
            return self._runs.read_open(run_id)
        except Damaged as error:
            self._complain(f"skipping {error}")
            return None

    def _finished(self, run_id: str) -> Record | None:
        return next(self._runs.finished(run_id), None)

    def _update(self, record: Record, cleanup: Cleanup, is_left: bool) -> None:
        """What a keeper reported stands. What we did is noted beside it."""
        final = record.report
        if final["outcome"] is None:
            final["cleanup"] = cleanup
            ending = Ending("abandoned", EXIT_FAILED, "its keeper and client died")
            if "began" not in record.location and not (is_left or cleanup["ended"]):
                final["cleanup"] = report.nothing_to_clean()
                ending = ending._replace(outcome="not_started")
            report.conclude(final, ending, None, None)
            told = len(final["alerts"])
            closing.finish_features(record.location, final, lambda progress: None, is_late=True)
            for alert in final["alerts"][told:]:
                self._complain(f"run {record.id}: {alert}")
        else:
            final["collected"] = {"at": report.timestamp(time.time()), "cleanup": cleanup}
        if is_left:
            self._folder.save_open(record.location, final)
        else:
            self._folder.settle(record.location, final)


def _has_keeper(run_id: str, pid: int) -> bool:
    return any(state_folder.is_keeper_of(run_id, above) for above in _ancestors(pid))


def _ancestors(pid: int) -> set[int]:
    table, found = host.process_table(), set[int]()
    process = table.read(pid)
    while process and process.ppid not in found and (parent := table.read(process.ppid)):
        if parent.birth > process.birth:
            break  # the parent has gone, and its pid is another's
        found.add(parent.pid)
        process = parent
    return found


def _age(folder: int, name: str) -> float:
    try:
        return time.time() - os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime
    except OSError:
        return 0
