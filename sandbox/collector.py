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
from typing import Any

import psutil

from sandbox import atomic, records, report
from sandbox.records import StateFolder
from sandbox.report import EXIT_FAILED, Ending
from sandbox.runs import Damaged, Record, Runs
from sandbox.supervisor.rescue import Rescue
from sandbox_platform import host
from sandbox_platform.loop import Loop
from sandbox_platform.session import carried_run_ids

_LONGEST_GRACE = 5.0
_TEMPORARY_FILE_AGE = 600

Finding = dict[str, Any]


class Collector:
    def __init__(self, runs: Runs, dry_run: bool, complain: Callable[[str], object]) -> None:
        assert runs.folder
        self._runs = runs
        self._folder: StateFolder = runs.folder
        self._dry_run = dry_run
        self._complain = complain

    def collect_all(self) -> list[Finding]:
        marked, kept = self._marked_ids()
        wanted = sorted({*self._runs.open_ids(), *marked} - kept)
        return [finding for run_id in wanted if (finding := self.collect(run_id))]

    def collect(self, run_id: str) -> Finding | None:
        """None for a live run, and for one of which there was nothing to collect."""
        if self._dry_run:
            return None if self._folder.is_live(run_id) else self._collect_unowned(run_id)
        if (lock := self._folder.take_over(run_id)) is None:
            return None
        try:
            return self._collect_unowned(run_id)
        finally:
            if not os.access(f"{run_id}.json", os.F_OK, dir_fd=self._folder.open):
                self._folder.forget(run_id)
            os.close(lock)

    def remove_stale_files(self) -> int:
        """Records past their number or age, and what an interrupted write left."""
        stale = [(self._folder.done, name) for name in self._folder.expired()]
        for folder in (self._folder.open, self._folder.done):
            for name in os.listdir(folder):
                if name.endswith(".tmp") and _age(folder, name) > _TEMPORARY_FILE_AGE:
                    stale.append((folder, name))
        if not self._dry_run:
            for folder, name in stale:
                atomic.remove(folder, name)
        return len(stale)

    def _marked_ids(self) -> tuple[set[str], set[str]]:
        """Runs of this folder whose mark some process carries, and those that have a keeper."""
        ours = {process.pid for process in psutil.Process().parents()}
        marks = {
            pid: run_id
            for pid, run_id in carried_run_ids().items()
            if records.is_run_id(run_id) and run_id.endswith(self._folder.tag)
        }
        # Someone may have removed a live run's lock. A keeper above a process still tells.
        kept = {run_id for pid, run_id in marks.items() if pid in ours or _has_keeper(pid, ours)}
        return set(marks.values()), kept

    def _collect_unowned(self, run_id: str) -> Finding | None:
        record = self._read(run_id)
        if record and record.state != "finished" and self._finished(run_id):
            record = None  # its keeper died between writing the last record and removing this
            if not self._dry_run:
                atomic.remove(self._folder.open, f"{run_id}.json")
        loop = Loop()
        rescue = Rescue(loop, run_id, record.site if record else {}, None)
        if self._dry_run:
            found = report.describe(rescue.remains.members(), {}, {})
            return {"id": run_id, "found": found, "cleanup": None} if record or found else None
        grace = record.number("grace") if record else None
        rescue.teardown.kill_at = host.now() + min(grace or _LONGEST_GRACE, _LONGEST_GRACE)
        try:
            cleanup = rescue.finish(signal.SIGTERM)
            remains = cleanup["verdict"] == "leaked" or not rescue.remains.is_empty()
        finally:
            rescue.remains.release()
            loop.close()
        found = cleanup["ended"] + cleanup["survivors"]
        if record := record or (self._finished(run_id) if found else None):
            self._update(record, cleanup, remains)
        if not (record or found):
            return None
        return {"id": run_id, "found": found, "cleanup": cleanup, "settled": not remains}

    def _read(self, run_id: str) -> Record | None:
        try:
            return self._runs.read_open(run_id)
        except Damaged as error:
            self._complain(f"skipping {error}")
            return None

    def _finished(self, run_id: str) -> Record | None:
        return next(self._runs.finished(run_id), None)

    def _update(self, record: Record, cleanup: dict[str, Any], remains: bool) -> None:
        """What a keeper reported stands. What we did is noted beside it."""
        final = record.report
        if final["outcome"] is None:
            final["cleanup"] = cleanup
            ending = Ending("abandoned", EXIT_FAILED, "its keeper and client died")
            if "began" not in record.site and not (remains or cleanup["ended"]):
                final["cleanup"] = report.nothing_to_clean()
                ending = ending._replace(outcome="not_started")
            report.conclude(final, ending, None, None)
        else:
            final["collected"] = {"at": report.timestamp(time.time()), "cleanup": cleanup}
        if remains:
            self._folder.save_open(record.site, final)
        else:
            self._folder.settle(record.site, final)


def _has_keeper(pid: int, our_ancestors: set[int]) -> bool:
    try:
        above = psutil.Process(pid).parents()
        return any(
            each.name() == "sandbox-keeper" for each in above if each.pid not in our_ancestors
        )
    except psutil.Error:
        return False


def _age(folder: int, name: str) -> float:
    try:
        return time.time() - os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime
    except OSError:
        return 0
