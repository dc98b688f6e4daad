"""Taking a run's changes back, and taking that back in turn.

Nothing is touched until every folder has been merged, and the present state has been saved.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sandbox.changes import checkpoints, git, manifest, summary
from sandbox.changes.checkpoints import Checkpoint, Folder, Undo
from sandbox.changes.manifest import EVERYTHING, Entry, Manifest, Reader, Selection, are_alike, join
from sandbox.changes.merge import Merged, Spares, merge
from sandbox.changes.recording import Tell, progress_of
from sandbox.changes.restore import restore
from sandbox.changes.scan import scan
from sandbox.changes.store import Store
from sandbox.errors import ConflictError, SandboxError
from sandbox.report.result import Restored
from sandbox.text import count, printable

Selections = Mapping[str, Selection]  # by a folder's path. One that is left out is not touched.

_MOST_NAMED = 20
_OBJECT_FOLDERS = ("lfs/objects", "objects/pack", *(f"objects/{byte:02x}" for byte in range(256)))


class _Plan(NamedTuple):
    folder: Folder
    present: Manifest
    merged: Merged


@contextmanager
def one_at_a_time(store: Store) -> Iterator[None]:
    """Hold this from loading a checkpoint until its folders have been restored."""
    with open(f"{store.path}/restoring", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def undo(
    store: Store, checkpoint: Checkpoint, chosen: Selections, force: bool, tell: Tell
) -> Restored:
    """Raises `ConflictError` unless forced, and `SandboxError` if some path could not be done."""
    plans = []
    for folder, present in _scans(store, checkpoint, chosen, tell):
        base = folder.after or present
        spares = partial(_is_not_the_runs, checkpoint)
        merged = _step(store, base, folder.before, present, chosen[folder.path], spares)
        plans.append(_Plan(folder, present, merged))
    if not force:
        _refuse_conflicts(checkpoint, plans, "the run ended", "add --force, or name other paths")
        _refuse_to_remove_skipped(store, checkpoint, plans)
    for plan in plans:
        plan.folder.after = plan.folder.after or plan.present
    steps = {plan.folder.path: [plan.present, plan.merged.wanted] for plan in plans}
    has_work = any(
        change
        for step in steps.values()
        for change in manifest.differences(store, step[0], step[1])
    )
    if has_work or not (checkpoint.undos and checkpoint.undos[-1].is_finished):  # not a repeat
        checkpoint.undos.append(Undo(steps))
    checkpoints.save(store, checkpoint)
    restored = _carry_out(store, checkpoint, plans, tell)
    checkpoint.undos[-1].is_finished = True
    checkpoints.save(store, checkpoint)
    return restored


def redo(
    store: Store, checkpoint: Checkpoint, chosen: Selections, is_whole: bool, tell: Tell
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
            step = _step(store, base, target, whole.wanted, chosen[folder.path])
            whole = Merged(
                step.wanted, whole.conflicts + step.conflicts, whole.unstored + step.unstored
            )
        plans.append(_Plan(folder, present, _without_harmless(store, present, whole)))
    _refuse_conflicts(checkpoint, plans, "the undo", "name the other paths")
    restored = _carry_out(store, checkpoint, plans, tell)
    if is_whole:
        del checkpoint.undos[-len(attempts) :]
        checkpoints.save(store, checkpoint)
    return restored


def reset(store: Store, point: Checkpoint, tell: Tell) -> Restored:
    """Make the folders as they were at that checkpoint, whatever has happened since."""
    plans = []
    everything = {folder.path: EVERYTHING for folder in point.folders}
    for folder, present in _scans(store, point, everything, tell):
        merged = merge(store, base=present, target=folder.before, present=present)
        plans.append(_Plan(folder, present, merged))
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


def _step(
    store: Store,
    base: Manifest,
    target: Manifest,
    present: Manifest,
    selection: Selection,
    spares: Spares | None = None,
) -> Merged:
    """Git's objects stay if the repository has been used since, as that work may build on them."""
    excuse = partial(git.is_only_refreshed, store)
    wanted, used = Reader(store, target), set[str]()
    for path, old, new in manifest.differences(store, base, present):
        repository = git.folder_around(wanted, path)
        if not repository or repository in used or are_alike(new, wanted.entry(path)):
            continue
        if not (old and new and excuse(path, old, new)):
            used.add(repository)
    return merge(
        store,
        base=base,
        target=target,
        present=present,
        selection=selection,
        only_growing={join(repository, name) for repository in used for name in _OBJECT_FOLDERS},
        excuse=excuse,
        spares=spares,
    )


def _is_not_the_runs(checkpoint: Checkpoint, left: Entry | None, present: Entry) -> bool:
    """Of a file that no redo could bring back: the run only moved it here, or it is later work."""
    return _is_older(present, checkpoint) or not are_alike(left, present)


def _is_older(entry: Entry | None, checkpoint: Checkpoint) -> bool:
    return bool(entry and entry.is_file and entry.mtime < checkpoint.made_at * 1e9)


def _refuse_to_remove_skipped(store: Store, checkpoint: Checkpoint, plans: Sequence[_Plan]) -> None:
    """A skipped path that the run has moved looks like new files, and cannot be put back."""
    gone = [path for path in checkpoint.details.get("skipped", []) if not os.path.lexists(path)]
    moved = [
        _shown(checkpoint, plan, path)
        for plan in (plans if gone else ())
        for path, old, new in manifest.differences(store, plan.present, plan.merged.wanted)
        if not new and _is_older(old, checkpoint)
    ]
    if moved:
        names = _named([summary.shown(checkpoint, path) for path in gone])
        raise ConflictError(
            f"nothing was done, as {names} has gone, which the checkpoint skips, and an undo would "
            f"remove files that may have come from there: {_named(moved)}; "
            "move them back, or add --force",
            moved,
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
    failures, files, left = [], 0, []
    for plan in plans:
        folder, present, merged = plan
        changes = manifest.differences(store, present, merged.wanted)
        files += sum(1 for change in changes if summary.kind_of(change))
        left += [_shown(checkpoint, plan, path) for path in merged.unstored]
        progress = progress_of(tell, f"restoring {folder.path}")
        for path, cause in restore(
            store, folder.written_path, present=present, wanted=merged.wanted, progress=progress
        ):
            failures.append(f"{_shown(checkpoint, plan, path)} ({cause})")
    if failures:
        raise SandboxError(
            f"could not restore {_named(failures)}; the rest is done: mend that, and do it again"
        )
    return Restored(id=checkpoint.id, files=files, not_stored=left)


def _shown(checkpoint: Checkpoint, plan: _Plan, path: str) -> str:
    return summary.shown(checkpoint, summary.real_path(plan.folder, path))


def _named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return printable(", ".join(name[:300] for name in names[:_MOST_NAMED]) + more)
