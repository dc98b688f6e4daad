"""Taking a run's changes back, and taking that back in turn.

Nothing is touched until every folder has been merged, and the store has shown that it holds both
what is to be written and what that replaces.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from sandbox.errors import ConflictError, SandboxError
from sandbox.features.changes import checkpoints, git, manifest, moved_in, summary, unstored
from sandbox.features.changes.checkpoints import Checkpoint, Folder, Undo
from sandbox.features.changes.manifest import (
    EVERYTHING,
    Change,
    Entry,
    Manifest,
    Merged,
    Reader,
    Selection,
    are_alike,
)
from sandbox.features.changes.merge import Spares, merge
from sandbox.features.changes.moved_in import Origins
from sandbox.features.changes.recording import Tell, progress_of
from sandbox.features.changes.repositories.recorded import Step, by_meaning, under_gits_locks
from sandbox.features.changes.restore import restore, unsound
from sandbox.features.changes.scan import scan
from sandbox.features.changes.store import Store
from sandbox.records.values import Restored
from sandbox.text import count, printable, well_formed

Selections = Mapping[str, Selection]  # by a folder's path. One that is left out is not touched.

_MOST_NAMED = 20
_IN_AN_UNDO = {"added": "restored", "modified": "changed", "deleted": "removed"}


class _Plan(NamedTuple):
    folder: Folder
    present: Manifest
    merged: Merged
    first: Manifest | None = None  # a state on the way, which only adds files
    renames: Mapping[str, str] = {}  # to be made before all else; `present` has them already


@contextmanager
def one_at_a_time(store: Store) -> Iterator[None]:
    """Hold this from loading a checkpoint until its folders have been restored."""
    lock = os.open(f"{store.path}/journals", os.O_RDONLY)  # a new file would need room on the disk
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def undo(
    store: Store,
    checkpoint: Checkpoint,
    chosen: Selections,
    force: bool,
    tell: Tell,
    dry_run: bool = False,
) -> Restored:
    """Raises `ConflictError` unless forced, and `SandboxError` if some path could not be done."""
    plans, scanned = [], {}
    for folder, present in _scans(store, checkpoint, chosen, tell):
        base, scanned[folder.path] = folder.after or present, present
        origins = Origins(store, checkpoint, folder)
        spares = partial(_is_not_the_runs, origins)
        step = Step(folder.path, base, folder.before, present, chosen[folder.path])
        merged = _step(store, checkpoint, step, spares)
        if "applied" in checkpoint.details:
            moved = checkpoint.details.get("moved_in", {}).get(folder.path, [])
        else:
            top = manifest.top_of(store, base)
            moved = origins.moved_in(base if top and top.born else present)
        plans.append(_losing_nothing(store, _Plan(folder, present, merged), moved))
    if not force:
        _refuse_conflicts(checkpoint, plans, "the run ended", "add --force, or name other paths")
    _refuse_unsound(store, checkpoint, plans)
    if dry_run:
        return _outcome(store, checkpoint, plans, dry_run)
    for plan in plans:
        plan.folder.after = plan.folder.after or scanned[plan.folder.path]
    steps = {plan.folder.path: [scanned[plan.folder.path], plan.merged.wanted] for plan in plans}
    has_work = any(
        change
        for step in steps.values()
        for change in manifest.differences(store, step[0], step[1])
    )
    if has_work or not (checkpoint.undos and checkpoint.undos[-1].is_finished):  # not a repeat
        checkpoint.undos.append(Undo(steps))
    checkpoints.save(store, checkpoint)
    done = _carry_out(store, checkpoint, plans, tell)
    checkpoint.undos[-1].is_finished = True
    checkpoints.save(store, checkpoint)
    return done


def redo(
    store: Store,
    checkpoint: Checkpoint,
    chosen: Selections,
    is_whole: bool,
    tell: Tell,
    dry_run: bool = False,
) -> Restored:
    """Take back the last undo, with the interrupted attempts that led up to it.

    It cannot be forced, since nothing would keep what it overwrote.
    """
    if not checkpoint.undos:
        raise SandboxError(f"run {checkpoint.id} has no undo to take back")
    attempts = checkpoint.undos[-1:]
    for earlier in reversed(checkpoint.undos[:-1]):
        if earlier.is_finished:
            break
        attempts.append(earlier)
    plans = []
    for folder, present in _scans(store, checkpoint, chosen, tell):
        whole = Merged(present, [], [])
        for target, base in (a.steps[folder.path] for a in attempts if folder.path in a.steps):
            back = Step(folder.path, base, target, whole.wanted, chosen[folder.path])
            step = _step(store, checkpoint, back, lambda *_: True)
            whole = Merged(
                step.wanted, whole.conflicts + step.conflicts, whole.unstored + step.unstored
            )
        plans.append(_Plan(folder, present, _without_harmless(store, present, whole)))
    _refuse_conflicts(checkpoint, plans, "the undo", "name the other paths")
    _refuse_unsound(store, checkpoint, plans)
    if dry_run:
        return _outcome(store, checkpoint, plans, dry_run)
    done = _carry_out(store, checkpoint, plans, tell)
    if is_whole:
        del checkpoint.undos[-len(attempts) :]
        checkpoints.save(store, checkpoint)
    return done


def reset(store: Store, point: Checkpoint, tell: Tell) -> Restored:
    """Make the folders as they were at that checkpoint, whatever has happened since."""
    plans = []
    everything = {folder.path: EVERYTHING for folder in point.folders}
    for folder, present in _scans(store, point, everything, tell):
        origins = Origins(store, point, folder)
        spares = partial(_is_not_the_runs, origins)
        step = Step(folder.path, present, folder.before, present, EVERYTHING)
        merged = _step(store, point, step, spares)
        plans.append(_keeping(store, _Plan(folder, present, merged), origins.moved_in(present)))
    _refuse_unsound(store, point, plans)
    return _carry_out(store, point, plans, tell)


def _scans(
    store: Store, checkpoint: Checkpoint, chosen: Selections, tell: Tell
) -> Iterator[tuple[Folder, Manifest]]:
    for folder in checkpoint.folders:
        if folder.path in chosen:
            progress = progress_of(tell, f"looking at {folder.path}")
            top = folder.written_path
            yield (
                folder,
                scan(store, top, folder.skipped, is_whole=False, progress=progress).manifest,
            )


def _step(store: Store, checkpoint: Checkpoint, step: Step, spares: Spares | None = None) -> Merged:
    merged = merge(
        store,
        base=step.base,
        target=step.target,
        present=step.present,
        selection=step.selection,
        excuse=partial(git.is_only_refreshed, store),
        spares=spares,
    )
    return by_meaning(store, step, merged, [folder.path for folder in checkpoint.folders])


def _is_not_the_runs(origins: Origins, left: Entry | None, present: Entry) -> bool:
    """Of a file that no redo could bring back: it may be older than the run, or is later work."""
    return origins.may_be_older(present) or not are_alike(left, present)


def _keeping(store: Store, plan: _Plan, moved: Collection[str]) -> _Plan:
    """The plan, but without the loss of these paths, which the run has moved in."""
    kept = moved_in.keep(store, plan.present, plan.merged.wanted, moved)
    stays = set(kept.paths)
    conflicts = [path for path in plan.merged.conflicts if path not in stays]
    merged = Merged(kept.wanted, conflicts, sorted({*plan.merged.unstored, *stays}))
    return plan._replace(merged=merged, first=kept.first)


def _losing_nothing(store: Store, plan: _Plan, moved: Collection[str]) -> _Plan:
    """As `_keeping`, and also without the loss of any file whose content is not stored."""
    saved = unstored.rescue(store, plan.present, plan.merged.wanted)
    left = [*plan.merged.unstored, *saved.renames.values()]
    rest = _Plan(plan.folder, saved.present, Merged(saved.wanted, plan.merged.conflicts, left))
    rest = _keeping(store, rest, {*moved, *saved.staying})
    return rest._replace(renames=saved.renames)


def _refuse_unsound(store: Store, checkpoint: Checkpoint, plans: Sequence[_Plan]) -> None:
    paths = [
        _shown(checkpoint, plan, path)
        for plan in plans
        for path in unsound(
            store, plan.folder.written_path, present=plan.present, wanted=plan.merged.wanted
        )
    ]
    if paths:
        raise SandboxError(
            f"nothing was done, as the store {printable(store.path)} is damaged and has lost the "
            f"content of {_named(paths)}; name the other paths to take back only those"
        )


def _without_harmless(store: Store, present: Manifest, merged: Merged) -> Merged:
    """A path that an interrupted redo has already finished is no conflict."""
    now, wanted = Reader(store, present), Reader(store, merged.wanted)
    left = {path for path in merged.conflicts if not are_alike(now.entry(path), wanted.entry(path))}
    return merged._replace(conflicts=sorted(left))


def _refuse_conflicts(
    checkpoint: Checkpoint, plans: Sequence[_Plan], since: str, way_out: str
) -> None:
    paths = [_shown(checkpoint, plan, path) for plan in plans for path in plan.merged.conflicts]
    if paths:
        raise ConflictError(
            f"nothing was done, as {count(len(paths), 'path')} changed after {since}: "
            f"{_named(paths)}; {way_out}",
            paths,
        )


def _carry_out(
    store: Store, checkpoint: Checkpoint, plans: Sequence[_Plan], tell: Tell
) -> Restored:
    failures, done = [], _outcome(store, checkpoint, plans, dry_run=False)
    with ExitStack() as locks:
        for folder, present, merged, *_ in plans:
            top = folder.written_path
            locks.enter_context(under_gits_locks(store, top, present, merged.wanted))
        for plan in plans:
            folder, present, merged, first, renames = plan
            progress = progress_of(tell, f"restoring {folder.path}")
            step = partial(restore, store, folder.written_path, progress=progress)
            failed = unstored.rename(store, folder.written_path, renames)
            if first and first != present and not failed:
                failed = step(present=present, wanted=first)
            for path, cause in failed or step(present=first or present, wanted=merged.wanted):
                failures.append(f"{_shown(checkpoint, plan, path)} ({cause})")
    if failures:
        raise SandboxError(
            f"could not restore {_named(failures)}; the rest is done: mend that, and do it again"
        )
    return done


def _outcome(
    store: Store, checkpoint: Checkpoint, plans: Sequence[_Plan], dry_run: bool
) -> Restored:
    changes = (
        change._replace(path=_shown(checkpoint, plan, change.path))
        for plan in plans
        for change in manifest.differences(store, plan.present, plan.merged.wanted)
    )
    left = [_shown(checkpoint, plan, path) for plan in plans for path in plan.merged.unstored]
    return restored(checkpoint.id, changes, left, dry_run)


def restored(
    run_id: str,
    changes: Iterable[Change],
    left: list[str],
    dry_run: bool,
    git: Sequence[str] = (),
    ignored: Sequence[str] = (),
) -> Restored:
    files, paths = 0, {}
    for change in changes:
        if kind := summary.kind_of(change):
            files += 1
            if dry_run:
                paths[well_formed(change.path)] = _IN_AN_UNDO[kind]
    return Restored(
        id=run_id, files=files, not_stored=left, git=[*git], ignored=[*ignored], paths=paths
    )


def _shown(checkpoint: Checkpoint, plan: _Plan, path: str) -> str:
    return summary.shown(checkpoint, summary.real_path(plan.folder, path))


def _named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return printable(", ".join(name[:300] for name in names[:_MOST_NAMED]) + more)
