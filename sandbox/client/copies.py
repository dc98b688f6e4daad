"""`apply`, `discard` and the copies' part of `gc`, for the command line and the library alike."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from sandbox.client import pairs, review
from sandbox.errors import SandboxError
from sandbox.features.changes import checkpoints, keeping, recording, undo
from sandbox.features.changes.carry import journal
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.checkpoints import Checkpoint
from sandbox.features.changes.copies import apply as applying
from sandbox.features.changes.copies import freeing, slots
from sandbox.features.changes.copies.freeing import Usage
from sandbox.features.changes.recording import Tell
from sandbox.features.changes.store import Store
from sandbox.policy.user import current_folder
from sandbox.records.runs import Runs
from sandbox.records.values import Applied
from sandbox.text import quoted, well_formed
from sandbox_platform.posix.pathrules import is_within


class Discarded(NamedTuple):
    id: str
    had_work: bool = True
    left_in_home: Sequence[str] = ()  # what the run wrote in its private home, and is still there


def runs_and_paths(
    store: Store, first: str, words: Sequence[str], whole_runs: bool = False
) -> tuple[list[Checkpoint], Sequence[str]]:
    """`RUN [RUN... | PATH...]`. A word that could be either is refused, unless it is a whole id."""
    try:
        run = review.find(store, first)
    except SandboxError as error:
        if not os.path.lexists(first):
            raise
        raise SandboxError(f"the run comes before the paths, and {error}") from None
    runs, paths = {run.id: run}, []
    for word in words:
        if other := review.run_meant_by(store, word, run):
            runs[other.id] = other
        else:
            paths.append(word)
    if paths and whole_runs:
        raise SandboxError(f"{quoted(paths[0])} is no run, so nothing was done; name only runs")
    if paths and len(runs) > 1:
        raise SandboxError(f"{quoted(paths[0])} is no run; to apply only some paths, name one run")
    return list(runs.values()), paths


def apply(
    store: Store,
    wanted: str,
    paths: Sequence[str],
    start: str | None,
    *,
    branch: str | None,
    force: bool,
    tell: Tell,
    joins: bool = False,
) -> Applied:
    """`paths` are meant from `start`, or else from the run's working folder.

    With `joins`, the `branch` has just been given another run's work.
    """
    if not all(paths):
        raise SandboxError("a path cannot be empty")
    if branch is not None and not all(".git/" in path for path in paths):
        raise SandboxError("--branch brings only commits; name the files in another apply")
    if branch == "":
        raise SandboxError("--branch needs a name")
    with undo.one_at_a_time(store):
        run = review.find(store, wanted)
        start = start or run.cwd
        named = [recording.without_links_above(os.path.join(start, path)) for path in paths]
        elsewhere = [each.path for each in run.folders if not each.is_project]
        was_put_back = named and all(any(is_within(p, e) for e in elsewhere) for p in named)
        if (pair := pairs.of(store, run)) and not was_put_back:
            review.refuse_while_in_use([pair.project], force, but_for=pair.run_id)
            return pairs.apply(pair, pairs.inside(pair, paths, start), branch, force, tell, joins)
        run = _finished(store, wanted, force)
        if pair:  # those paths lie outside its copy, and were recorded as by a checkpoint
            outside = [run.folders[0], *(each for each in run.folders if not each.is_project)]
            outside[0] = replace(outside[0], copy=None)
            details: dict[str, object] = {"moved_in": {}}
            run = replace(run, mode="checkpoint", folders=outside, is_pinned=False, details=details)
        review.refuse_while_in_use([each.path for each in run.folders if each.is_project], force)
        if run.mode == "copy" and not all(each.after for each in run.folders):
            recording.record_after(store, run, tell)  # its keeper and its client were killed
        progress = recording.progress_of(tell, f"applying run {run.id}")
        return applying.apply(store, run, applying.Wish(named, branch, force), progress)


def discard(store: Store, wanted: str) -> Discarded:
    with undo.one_at_a_time(store):
        on_disk = keeping.on_disk(store.state_folder)
        if run_id := _meant_among(on_disk, wanted):
            _refuse_while_live(store, run_id, force=False)
            keeping.remove(store, run_id)
            return Discarded(run_id)
        has_freed = _make_room(store, wanted)
        if pair := pairs.of(store, run := _finished(store, wanted, force=False)):
            had_work = has_freed or pairs.may_have_work(pair)
            changes, left = pairs.discard(pair)
            return Discarded(pair.run_id, had_work or bool(changes), list(map(well_formed, left)))
        if run.mode != "copy":
            raise SandboxError(f"run {run.id} had no --copy; `sandbox undo` takes its changes back")
        keeping.remove(store, run.id)
    return Discarded(run.id)


def _make_room(store: Store, wanted: str) -> bool:
    """The store's index cannot be opened while a copy fills the disk, so then that goes first."""
    if store.has_room():
        return False
    by_run = {slot.run: slot for slot in slots.every(store.state_folder)}
    if run_id := _meant_among(by_run, wanted):
        _refuse_while_live(store, run_id, force=False)
        slots.remove(by_run[run_id])
    return bool(run_id)


def _meant_among(run_ids: Collection[str], wanted: str) -> str | None:
    """Without the store's index. That alone knows a run's project, so a name means only a run
    that started in the working folder or above it.
    """
    if wanted in run_ids or not (run_ids and wanted):
        return wanted if wanted in run_ids else None
    here = current_folder()
    with Runs(lambda text: None) as runs:
        fitting = runs.fitting(wanted)
        if any(record.report["name"] == wanted for record in fitting):
            ids = [
                record.id
                for record in chain(reversed(runs.open()), runs.finished())
                if record.report["name"] == wanted and (cwd := record.report["cwd"])
                if here and is_within(here, os.path.realpath(cwd))
            ][:1]
        else:  # on a full disk, the run's record may not have been written either
            ids = [each.id for each in fitting] or [i for i in run_ids if i.startswith(wanted)]
    return ids[0] if len(ids) == 1 and ids[0] in run_ids else None


def _finished(store: Store, wanted: str, force: bool) -> Checkpoint:
    run = review.find(store, wanted)
    _refuse_while_live(store, run.id, force)
    return review.find(store, run.id)  # its end may have been recorded meanwhile


def _refuse_while_live(store: Store, run_id: str, force: bool) -> None:
    if pairs.is_live(run_id):
        raise SandboxError(
            f"run {run_id} is still live; "
            f"`sandbox wait {run_id}` waits for it, and `sandbox kill` ends it"
        )
    holders = keeping.holders(store.state_folder, run_id)
    holders += [slot.holder for slot in slots.every(store.state_folder) if slot.run == run_id]
    review.refuse_while_in_use(holders, force, are_copies=True)


def collect(store: Store, runs: Runs, removes_work: bool, dry_run: bool) -> list[Usage]:
    """The copies, but for those of runs that may still have processes."""

    def is_in_use(run_id: str) -> bool:
        return runs.is_locked(run_id) or run_id in runs.open_ids()

    def reclaim(slot: slots.Slot) -> bool:
        return Pair.release_copy(store, slot.copy)

    with undo.one_at_a_time(store):
        state = store.state_folder
        for slot in () if dry_run or not store.has_room() else slots.every(state):
            if slot.status == "used" and not is_in_use(slot.run):
                _give_back_if_spent(store, slot)
        found = list(
            freeing.collect(state, is_in_use, reclaim, removes_work=removes_work, dry_run=dry_run)
        )
        found += _collect_earlier(store, runs, removes_work, dry_run)
        for run in checkpoints.pinned(store) if removes_work and not dry_run else ():
            if not is_in_use(run.id) and (pair := pairs.of(store, run)):
                pairs.discard(pair)
    return [usage for usage in found if not usage["live"]]


def _give_back_if_spent(store: Store, slot: slots.Slot) -> None:
    """A run that is not verified gone keeps its copy, until `gc` has found nothing of it."""
    with suppress(OSError, SandboxError):
        if pair := Pair.load(store, slot.run):
            with pair.locked():
                is_carried = pair.carries and pair.state.is_closed
            if is_carried or not pairs.may_have_work(pair):
                slots.give_back(slot)


def _collect_earlier(store: Store, runs: Runs, removes: bool, dry_run: bool) -> list[Usage]:
    """The copies of releases that made one for each run."""

    def usage(run_id: str, project: str | None, copy: str) -> Usage:
        return Usage(
            id=run_id, project=project and well_formed(project), copy=well_formed(copy),
            size=slots.size_of(copy), live=False, holds_work=True, stayed={}, removed=removes,
        )  # fmt: skip

    unwanted = keeping.unwanted(store.state_folder)
    # A copy outlasts a store that has been removed, which then knows nothing of it.
    on_disk = keeping.on_disk(store.state_folder)
    found = {run_id: usage(run_id, None, path) for run_id, path in on_disk.items()}
    for run_id in found.keys() - runs.open_ids() if removes and not dry_run else ():
        keeping.remove_files(store.state_folder, run_id)  # first, as they may fill the disk
    for run in checkpoints.pinned(store):
        if not journal.has_pair(store, run.id):
            found[run.id] = usage(run.id, run.folders[0].path, run.folders[0].written_path)
    for run_id in (*runs.open_ids(), *unwanted):
        found.pop(run_id, None)
    for run_id in found if removes and not dry_run else ():
        keeping.remove(store, run_id)
    if not dry_run:
        keeping.remove_unwanted(store, runs.is_locked)
    return list(found.values())
