"""Carrying the step from one manifest to another over to a folder that may have moved on.

It touches no real file. An undo steps from a run's "after" to its "before", and an apply the other
way round. It is exact about owners, attributes, times and hard links, which a checkpoint restores.
A file that both have edited is settled by the carry.
"""

from __future__ import annotations

import stat
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sandbox.features.changes import git, manifest
from sandbox.features.changes.carry.files import settle
from sandbox.features.changes.manifest import (
    EVERYTHING,
    TOP,
    UNSTORED,
    Descent,
    Entry,
    Manifest,
    Merged,
    Reader,
    Selection,
    are_alike,
    are_identical,
    have_same_attributes,
    is_folder,
    join,
)
from sandbox.features.changes.store import Store

# Given a path, a recorded entry and the present one: whether their difference is nobody's work.
Excuse = Callable[[str, Entry, Entry], bool]
# Given a file's entries in `base` and `present`, where its content is not stored: whether it stays.
Spares = Callable[[Entry | None, Entry], bool]


def merge(
    store: Store,
    *,
    base: Manifest,
    target: Manifest,
    present: Manifest,
    selection: Selection = EVERYTHING,
    excuse: Excuse | None = None,
    spares: Spares | None = None,
) -> Merged:
    """`present`, but as in `target` at each selected path where that differs from `base`."""
    walk = _Merge(store, Reader(store, target), selection, excuse, spares)
    tops = (manifest.top_of(store, each) for each in (base, target, present))
    wanted = manifest.descend(walk.entry(TOP, _Above(), *tops))
    return Merged(manifest.save(store, wanted), sorted(set(walk.conflicts)), walk.unstored)


def _onto(present: Entry, base: Entry, target: Entry | None) -> tuple[Entry, Entry | None]:
    """A file's step, in which what the step does not change is as in the present file."""
    if target is None:
        return base._replace(attributes=present.attributes), None
    bare = present._replace(attributes=UNSTORED)
    if not (are_alike(bare, base) or are_alike(bare, target)):
        return base, target
    kept: dict[str, Any] = {}
    if have_same_attributes(base, target) and stat.S_IFMT(base.mode) == stat.S_IFMT(target.mode):
        kept["attributes"] = present.attributes
    if (base.uid, base.gid) == (target.uid, target.gid):
        kept |= {"uid": present.uid, "gid": present.gid}
    # A restore changes a file that has other names in place only if it is the wanted inode.
    if present.inode != base.inode or not target.inode:
        kept["inode"] = present.inode
    return base._replace(**kept), target._replace(**kept)


class _Above(NamedTuple):
    """What holds for the folder above a path."""

    is_selected: bool = False
    is_going: bool = False


class _Merge:
    """One walk through the three manifests."""

    def __init__(
        self,
        store: Store,
        target: Reader,
        selection: Selection,
        excuse: Excuse | None,
        spares: Spares | None,
    ) -> None:
        self._store, self._target = store, target
        self._selection = selection
        self._excuse = excuse or (lambda path, base, present: False)
        self._spares = spares or (lambda base, present: False)
        self.conflicts: list[str] = []
        self.unstored: list[str] = []

    def entry(
        self,
        path: str,
        above: _Above,
        base: Entry | None,
        target: Entry | None,
        present: Entry | None,
    ) -> Descent[Entry | None]:
        is_selected = self._selection.covers(path, above.is_selected)
        is_unchanged = are_identical(base, target) and not above.is_going
        if is_unchanged or not (is_selected or self._selection.divides(path)):
            return present
        is_shut = any(each and each.is_folder and not each.is_stored for each in (base, present))
        is_spared = present and not present.is_stored and self._spares(base, present)
        if is_shut or is_spared or (target and not target.is_stored):
            if is_selected and not are_alike(present, target):
                self.unstored.append(path)
            return present
        if not is_folder(target) and not (is_folder(present) and is_folder(base)):
            return self._leaf(path, base, target, present) if is_selected else present

        here = _Above(
            is_selected,
            is_going=is_selected and not is_folder(target),
        )
        bases, targets, presents = (
            manifest.listing_of(self._store, each) for each in (base, target, present)
        )
        listing = dict(presents)
        for name in sorted({*bases, *targets, *(presents if here.is_going else ())}):
            three = bases.get(name), targets.get(name), presents.get(name)
            if here.is_going or three[0] != three[1]:
                listing.pop(name, None)
                if entry := (yield self.entry(join(path, name), here, *three)):
                    listing[name] = entry
        if here.is_going and not listing:
            return target
        if not (folder := self._folder(path, is_selected, bool(listing), base, target, present)):
            return present
        return folder._replace(content=manifest.save_listing(self._store, listing))

    def _leaf(
        self, path: str, base: Entry | None, target: Entry | None, present: Entry | None
    ) -> Entry | None:
        if base and present:
            base, target = _onto(present, base, target)
        if base and are_alike(base, target):  # only its time or its owner is at stake
            return target if are_identical(present, base) else present
        if are_alike(present, target) or self._is_as(path, base, present):
            return target
        if self._is_as(path, target, present):
            return present  # the step has been taken before
        if base and target and present and (merged := self._by_lines(path, base, target, present)):
            return merged
        self._check_untouched(path, base, target, present)
        return target

    def _by_lines(self, path: str, base: Entry, target: Entry, present: Entry) -> Entry | None:
        """A text file is in conflict only if the same lines have changed. Git's are not text."""
        are_files = all(each.is_file and each.is_stored for each in (base, target, present))
        if not (are_files and have_same_attributes(base, target)):
            return None
        if git.folder_around(self._target, path):
            return None
        merged, _, has_conflict = settle(self._store, base, target, present, force=False)
        if has_conflict or not merged:
            return None
        return present if are_alike(merged, present) else merged._replace(mtime=time.time_ns())

    def _folder(
        self,
        path: str,
        is_selected: bool,
        holds_some: bool,
        base: Entry | None,
        target: Entry | None,
        present: Entry | None,
    ) -> Entry | None:
        """The entry whose mode, owner and time the folder is to have, if there is to be one."""
        if not (present and present.is_folder):
            if not holds_some and (is_folder(base) or not is_selected):
                return None
            self._check_untouched(path, base, target, present)
            return target
        if not (is_selected and target and target.is_folder):
            return present
        if not (base and base.is_folder):
            return target
        if (base.uid, base.gid) == (target.uid, target.gid):
            target = target._replace(uid=present.uid, gid=present.gid)
        if have_same_attributes(base, target):
            target = target._replace(attributes=present.attributes)
        elif not any(have_same_attributes(present, each) for each in (base, target)):
            self.conflicts.append(path)
        if base.mode == target.mode:
            return target._replace(mode=present.mode)
        if present.mode not in (base.mode, target.mode):
            self.conflicts.append(path)
        return target

    def _check_untouched(
        self, path: str, base: Entry | None, target: Entry | None, present: Entry | None
    ) -> None:
        # A folder and a file cannot be exchanged in one step, so a kill may leave neither. The
        # same goes for a file that is not stored, which is renamed before another takes its place.
        takes_two_steps = is_folder(base) != is_folder(target) or (base and not base.is_stored)
        is_half_done = present is None and takes_two_steps
        if not (is_half_done or self._is_as(path, base, present)):
            self.conflicts.append(path)

    def _is_as(self, path: str, recorded: Entry | None, present: Entry | None) -> bool:
        if are_alike(present, recorded):
            return True
        return bool(recorded and present and self._excuse(path, recorded, present))
