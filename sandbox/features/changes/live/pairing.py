"""A run's pair, from its start to its end, and as the live service drives it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from sandbox.features.changes import apart, checkpoints, recording, repositories
from sandbox.features.changes.carry import journal
from sandbox.features.changes.carry.pair import Exchanged, Pair
from sandbox.features.changes.checkpoints import Checkpoint, Folder
from sandbox.features.changes.copies import freeing, ignored, slots
from sandbox.features.changes.copies.placing import WorkCopy
from sandbox.features.changes.copies.slots import Slot
from sandbox.features.changes.gate import Gate
from sandbox.features.changes.manifest import TOP
from sandbox.features.changes.scan import Defers, Progress
from sandbox.features.changes.store import Store, StoreError
from sandbox.records.folder import StateFolder
from sandbox.text import well_formed
from sandbox_platform.contract import Request, RunLocation
from sandbox_platform.posix.pathrules import is_within, listed


def begin(
    copy: WorkCopy,
    request: Request,
    state: StateFolder,
    kept: Sequence[tuple[int, str, str]] | None,
    carries: bool,
    progress: Progress,
    confinement: dict[str, Any],
) -> list[str]:
    """Bring the copy up to date, and claim the run's checkpoint. Returns notices."""
    assert request.state_folder
    state_folder, run_id, notices = request.state_folder, request.run_id, list[str]()

    def write(slot: Slot, tell: Progress) -> tuple[dict[str, Any], RunLocation, list[str]] | None:
        with Store(state_folder) as store:
            if not Pair.release_copy(store, slot.copy):
                return None
            gate = Gate.learn(copy.project, request, copy.left_out, kept, copy.hidden)
            repositories.check_keys(copy.project, gate.real_keys, copy.left_out, state_folder)
            if carries:
                gate.confine(request)
            pair = Pair.begin(store, run_id, copy.project, slot.copy, gate, carries, tell)
            folders = [Folder(copy.project, pair.state.start, copy=slot.copy)]
            details = {"cwd": os.path.realpath(request.cwd), "confinement": confinement}
            checkpoint = Checkpoint(run_id, folders, "copy", is_pinned=True, details=details)
            checkpoints.save(store, checkpoint)
        if pair.unread:
            gate.notices.append(f"the copy lacks what cannot be read: {listed(pair.unread)}")
        return gate.saved(), recording.location_of(store.state_folder, checkpoint), gate.notices

    def fill(slot: Slot) -> Gate | None:
        if not (written := apart.call(partial(write, slot), progress)):
            return None
        saved, location, said = written
        request.claim(location)
        notices.extend(said)
        return Gate(saved)

    with recording.refusing():
        copy.make(fill, is_live=state.is_live, progress=progress)
    return [*notices, *copy.notices]


def of_lost_runs(own: Slot, lost: Sequence[str]) -> list[str]:
    """Notices. Such a run may still have processes, so its copy is neither reused nor carried."""
    return [
        f"run {slot.run} was lost, and its last work is kept in its copy; `sandbox gc` collects it"
        for slot in (slots.every(own.state) if lost else ())
        if slot.run in lost and slot.project == own.project and slot.status == "used"
    ]


def end(store: Store, checkpoint: Checkpoint, tell: recording.Tell) -> None:
    """The last exchange. The copy of a run that is gone may then serve the next."""
    pair = _load(store, checkpoint.id)
    pair.progress = recording.progress_of(tell, "carrying the last changes")
    pair.close()
    pair.describe(checkpoint)
    if slot := slots.held_by(store.state_folder, checkpoint.id):
        checkpoint.details["stayed"] = stayed = list(
            map(well_formed, ignored.collect(slot, pair.gate))
        )
        checkpoints.save(store, checkpoint)
        if checkpoint.is_settled and (pair.carries or not (stayed or pair.holds_work())):
            slots.give_back(slot)
    freeing.free_forgotten(store.state_folder, lambda old: Pair.release_copy(store, old.copy))


def abandon(store: Store, run_id: str) -> None:
    """For a run whose command never started."""
    if slot := slots.held_by(store.state_folder, run_id):
        slots.give_back(slot)
    with store.transaction():
        journal.forget(store, run_id)


def _load(store: Store, run_id: str) -> Pair:
    if not (pair := Pair.load(store, run_id)):
        raise StoreError(f"the store {store.path} has lost run {run_id}")
    return pair


class LivePair:
    """Made in the keeper, which does not open the store for it, and used in the helper."""

    def __init__(self, state_folder: str, run_id: str, project: str, copy: str) -> None:
        self._state_folder, self._run_id = state_folder, run_id
        self._sides = project, copy
        self._opened = ExitStack()
        self._pair: Pair | None = None
        self._git_folders: set[str] = set()
        self._git_base: repositories.Base = {}  # as it was when those were listed

    @property
    def pair(self) -> Pair:
        if not self._pair:
            store = self._opened.enter_context(Store(self._state_folder))
            self._pair = _load(store, self._run_id)
        return self._pair

    def rest(self) -> None:
        """The store cannot be pruned while anyone has it open."""
        self._pair = None
        self._opened.close()

    def tops(self) -> set[str]:
        return {*self._sides, *self._git_folders}

    def is_watched(self, folder: str) -> bool:
        return any(self._inside(top, [folder]) for top in self._sides)

    def exchange(self, changed: set[str] | None, defers: Defers | None) -> Exchanged | None:
        """Look at these real folders, or with None at all. None if they are of no concern."""
        self.pair.defers = defers
        if changed is None:
            done = self.pair.exchange()
        else:
            in_project, in_copy = (self._inside(top, changed) for top in self._sides)
            is_quiet = changed.isdisjoint(self._git_folders)
            if is_quiet and not (in_project or in_copy):
                return None
            done = self.pair.exchange(in_project, in_copy, git_is_quiet=is_quiet)
        base = self.pair.state.git_base
        if changed is None or changed & self._git_folders or base != self._git_base:
            self._git_base, self._git_folders = base, set(repositories.watched(*self._sides, base))
        return done

    def _inside(self, top: str, folders: Iterable[str]) -> list[str]:
        """Those that are carried, as a manifest of `top` names them."""
        paths = (each[len(top) + 1 :] or TOP for each in folders if is_within(each, top))
        return [
            path
            for path in paths
            if path == TOP or not (".git" in path.split("/") or self.pair.gate.skips(path, True))
        ]
