"""Protection by putting back: a protected path that the seal could not guard is restored.

The run's version stays in the checkpoint's `after`, from which it can be applied.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sandbox.changes import manifest
from sandbox.changes.checkpoints import Folder
from sandbox.changes.manifest import Manifest, Reader, Selection, are_alike, folders_above
from sandbox.changes.merge import merge
from sandbox.changes.restore import restore
from sandbox.changes.scan import Progress, scan
from sandbox.changes.store import Store
from sandbox.changes.summary import kind_of, real_path
from sandbox_platform.posix import pathrules
from sandbox_platform.posix.pathrules import is_within

# A protected path as it was named -> its real path, and then each link on the way to that.
Unguarded = Mapping[str, Sequence[str]]


class Outcome(NamedTuple):
    put_back: list[str]  # real paths
    failed: set[str]  # the names of protected paths that may still be as the run left them


def locate(names: Collection[str]) -> Unguarded:
    return {name: [real, *links] for name in names for real, links in [pathrules.follow(name)]}


def record_elsewhere(
    store: Store, folders: list[Folder], unguarded: Unguarded, lifted: Sequence[str], tell: Progress
) -> None:
    """Add those that lie in none of the folders. A missing one is recorded from where it ends."""
    for path in sorted(path for paths in unguarded.values() for path in paths):
        if not any(holds(folder, path) for folder in folders):
            top = path
            while not os.path.isdir(os.path.dirname(top)):
                top = os.path.dirname(top)
            skipped = [os.path.relpath(each, top) for each in lifted if is_within(each, top)]
            before = scan(store, top, skipped, is_whole=False, progress=tell).manifest
            folders.append(Folder(top, before, skipped=skipped, is_project=False))


def holds(folder: Folder, path: str) -> bool:
    is_skipped = any(is_within(path, real_path(folder, each)) for each in folder.skipped)
    return is_within(path, folder.path) and not is_skipped


def put_back(
    store: Store,
    folder: Folder,
    present: Manifest,
    unguarded: Unguarded,
    lifted: Sequence[str],
    bookkeeping: Mapping[str, str],
) -> Outcome:
    """Of those that lie in this folder, whose fresh scan is `present`."""

    def inside(paths: Sequence[str]) -> list[str]:
        return [os.path.relpath(path, folder.path) for path in paths if holds(folder, path)]

    was, now = Reader(store, folder.before), Reader(store, present)
    selected, excluded = {}, inside(lifted)
    for name, paths in unguarded.items():
        for path in inside(paths):
            selected[_planted_link(path, was, now) or path] = name
            if harmless := bookkeeping.get(os.path.basename(name.rstrip("/"))):
                changes = manifest.differences(store, folder.before, present, Selection([path]))
                start = len(manifest.join(path, ""))
                excluded += [c.path for c in changes if re.fullmatch(harmless, c.path[start:])]
    selection = Selection(selected, set(excluded) - selected.keys())
    merged = merge(store, base=present, target=folder.before, present=present, selection=selection)
    changed = [c.path for c in manifest.differences(store, present, merged.wanted) if kind_of(c)]
    failures = list(merged.unstored)
    if changed:
        failures += [
            each.path for each in restore(store, folder.path, present=present, wanted=merged.wanted)
        ]
    failed = Selection(failures)
    return Outcome(
        [real_path(folder, path) for path in changed if not failed.covers(path)],
        {name for path, name in selected.items() if failed.covers(path) or failed.divides(path)},
    )


def _planted_link(path: str, was: Reader, now: Reader) -> str | None:
    """One on the way to the path, through which its name would mean a file of the run's."""
    for above in folders_above(path):
        if (entry := now.entry(above)) and entry.is_link and not are_alike(entry, was.entry(above)):
            return above
    return None
