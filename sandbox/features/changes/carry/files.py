"""`carry`: making in a target what a source has changed since their base.

It serves the live work in both directions, `apply`, `undo` and `redo`. It plans on manifests and
touches no real file. Where both sides changed the same thing, the target keeps its own.
"""

from __future__ import annotations

import re
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sandbox.features.changes.carry import lines
from sandbox.features.changes.carry.draft import Draft, Lookup, are_same
from sandbox.features.changes.manifest import Change, Entry, all_above, folders_above, is_folder
from sandbox.features.changes.store import Store, StoreError

# The files that the target has added since the base, among which it may have renamed one.
Added = Callable[[], Iterable[tuple[str, Entry]]]

_MOST_COMPARED, _LARGEST_COMPARED = 100, 256 << 10  # files and bytes, in the search for a rename
# The bytes that are read in search of single lines. Work that is about to be written can be large
# at every exchange, and there a miss only changes the order of the writes.
_READ_OF_WAITING, _READ_OF_COMING = 32 << 20, 1 << 20
_LEAST_COST = 4 << 10  # of reading a file, in such bytes
_LONGEST_LINE, _WITHIN_LINE = 1024, re.compile(rb"[,;.>]")  # minified text is compared in pieces
_SHORTEST_TELLING = 8  # bytes: a shorter line, such as `else:`, stands in unrelated files too
# An editor that gives a file such a name is saving it, and is about to write the old name again.
_SET_ASIDE = ("~", "___jb_old___")


@dataclass
class Carried:
    bases: dict[str, Entry | None] = field(default_factory=dict)  # the base's new entries
    conflicts: list[str] = field(default_factory=list)
    unstored: list[str] = field(default_factory=list)  # too large or unreadable, on either side
    # A path whose new base holds only if another is written: the target has renamed it.
    ties: dict[str, str] = field(default_factory=dict)
    # The old names of renamed files. They go only once all the rest is written.
    late: set[str] = field(default_factory=set)
    # Paths that keep their old file, since it seems to have moved to this other path, which waits.
    postponed: dict[str, str] = field(default_factory=dict)


class Settled(NamedTuple):
    target: Entry | None
    base: Entry | None
    has_conflict: bool = False


def carry(
    store: Store,
    changes: Sequence[Change],
    target: Draft,
    *,
    source: Lookup = lambda path: None,
    waiting: Collection[str] = (),
    held: Sequence[Change] = (),
    force: bool = False,
    is_cache: Callable[[str], bool] = lambda path: False,
    added: Added = tuple,
    is_copy: bool = False,  # the target is the work copy, which may lack what the project has
) -> Carried:
    """Make the `changes`, from the base to the source and in order, in the `target`.

    `waiting` are the source's other changes, and `held` those of them that may not come. A cache
    is never in conflict: the target's stays.
    """
    one = _Carry(store, target, source, force, is_cache)
    for path in waiting:
        one.keep_folders_above(path)
    changes = one.follow_renames(changes, added)
    deleted, going, replaced = [], [], []
    for change in changes:
        if is_folder(change.old) and not is_folder(change.new):
            going.append(change)
        elif change.new is None:
            deleted.append(change)
        else:
            if change.old and not change.old.is_folder and (present := target.entry(change.path)):
                replaced.append((change, present))
            one.take(change)
    if not is_copy:
        one.keep_replaced(replaced, deleted, [*changes, *held])
    one.delete(deleted, [*changes, *held])
    for change in reversed(going):
        one.take(change)
    return one.done


def settle(
    store: Store, base: Entry | None, source: Entry | None, target: Entry | None, force: bool
) -> Settled:
    """One path's three states. What a folder holds is not looked at."""
    if are_same(source, target):
        return Settled(target, source)
    if not (source and target and stat.S_IFMT(source.mode) == stat.S_IFMT(target.mode)):
        if force or are_same(base, target):
            return Settled(source and source._replace(inode=0, ctime=0), source)
        return Settled(target, base, has_conflict=True)
    old = base if base and stat.S_IFMT(base.mode) == stat.S_IFMT(source.mode) else None
    changed_bits = (old.mode ^ source.mode) if old else 0o7777 * force
    mode = target.mode & ~changed_bits | source.mode & changed_bits
    new = target._replace(mode=mode, inode=0, ctime=0)
    if source.is_folder or source.content in (target.content, old and old.content):
        return Settled(new, source)
    if not (old and old.content == target.content):
        if old and (merged := _merged(store, old, source, target, force)):
            made = new._replace(content=store.add(merged.target), size=len(merged.target))
            if not merged.has_conflict:
                return Settled(made, source)
            rest = source._replace(content=store.add(merged.base), size=len(merged.base), ctime=0)
            return Settled(made, rest, has_conflict=True)
        if not force:
            return Settled(target, base, has_conflict=True)
    new = new._replace(content=source.content, size=source.size, is_sparse=source.is_sparse)
    return Settled(new, source)


def _merged(
    store: Store, base: Entry, source: Entry, target: Entry, force: bool
) -> lines.Merged | None:
    three = base, source, target
    if not all(e.is_file and e.is_stored and e.size <= lines.LARGEST_TEXT for e in three):
        return None
    if not all(store.holds(each.content) for each in three):
        return None
    old, theirs, ours = (store.read(each.content) for each in three)
    return lines.merge(old, theirs, ours, force)


class _Carry:
    def __init__(
        self,
        store: Store,
        target: Draft,
        source: Lookup,
        force: bool,
        is_cache: Callable[[str], bool],
    ) -> None:
        self._store, self._target, self._source = store, target, source
        self._force, self._is_cache = force, is_cache
        self._kept: set[str] = set()  # folders that hold something which waits
        self._blocked: set[str] = set()  # folders that the target could not be given
        self.done = Carried()

    def keep_folders_above(self, path: str) -> None:
        all_above([path], self._kept)

    def take(self, change: Change) -> None:
        path, base, source = change
        present = self._target.entry(path)
        if self._blocked and not self._blocked.isdisjoint(folders_above(path)):
            return
        is_lacking = any(each and not each.is_stored for each in (source, present))
        if is_lacking and not are_same(source, present):
            self._wait(path, self.done.unstored)
            self._blocked.add(path)
        elif is_folder(base) and not is_folder(source) and path in self._kept:
            if source:
                self._wait(path, self.done.conflicts)
        elif is_folder(present) and not is_folder(source) and any(self._target.names_in(path)):
            self._take_over_full_folder(change)
        else:
            self._make(path, source, settle(self._store, base, source, present, self._force))

    def _take_over_full_folder(self, change: Change) -> None:
        path, base, source = change
        if not source:  # it stays, for what the target has put in it
            self.done.bases[path] = None
        elif self._force and all(each.is_stored for _, each in self._target.beneath(path)):
            self._make(path, source, settle(self._store, base, source, None, force=True))
        else:
            self._wait(path, self.done.conflicts)

    def _make(self, path: str, source: Entry | None, settled: Settled) -> None:
        present = self._target.entry(path)
        if settled.target and not present and not self._has_room_for(path):
            settled = Settled(None, None, has_conflict=True)
        if settled.has_conflict and self._is_cache(path) and not is_folder(source):
            settled = Settled(present, source)
        if not are_same(settled.target, present):
            if settled.target:
                self._target.make_folders_above(path, self._source)
            self._target.set(path, settled.target)
        if not settled.has_conflict or (settled.base and not settled.base.is_folder):
            self.done.bases[path] = settled.base
        if not settled.has_conflict:
            return
        if is_folder(source) and not settled.target and self._has_room_for(path):
            self.done.bases[path] = source  # the target has removed it, whatever its mode
            return
        self._wait(path, self.done.conflicts)
        if is_folder(source):
            self._blocked.add(path)

    def _has_room_for(self, path: str) -> bool:
        """Whether each folder above it is there, or can be made."""
        nearest = next(filter(None, map(self._target.entry, folders_above(path))))
        return nearest.is_stored and (nearest.is_folder or self._force)

    def _wait(self, path: str, kind: list[str]) -> None:
        kind.append(path)
        self.keep_folders_above(path)

    # Renames

    def keep_replaced(
        self,
        replaced: Sequence[tuple[Change, Entry]],
        deleted: Sequence[Change],
        others: Sequence[Change],
    ) -> None:
        """Give the target its file back, where the source has moved that to a name which waits
        and used the old name again. What then waits under the old name may have been moved too.
        """
        done, count = self.done, -1
        olds = {path: old for path, old, _ in others if old}
        while replaced and count != (count := len(done.postponed)):
            successors, arrived, waiting, coming = self._whereabouts(deleted, others)
            for (path, base, source), present in replaced:
                assert base and source
                if path in done.postponed or are_same(present, self._target.entry(path)):
                    continue
                name = arrived.get(base.content) or successors.of(base, but_for=path)
                if name in olds and base.content not in arrived:
                    name = None if successors.is_edit(base, olds[name]) else name  # alike before
                if name == path or len(others) == 1 or successors.is_edit(base, source):
                    continue
                name = name or waiting.taker_of(path, base, source)
                if not (name or coming.taker_of(path, base, source)):
                    continue
                if not name or base.content in arrived:
                    done.late |= set() if source.is_folder else {path}
                    continue
                inner = [each for each, _ in self._target.beneath(path)]
                for each in (path, *inner):
                    done.bases.pop(each, None)
                self._target.set(path, present)
                done.postponed |= dict.fromkeys((path, *inner), name)
                self.keep_folders_above(path)

    def _whereabouts(
        self, deleted: Sequence[Change], others: Sequence[Change]
    ) -> tuple[_Successors, dict[bytes, str], _Gains, _Gains]:
        """The source's new files that wait, and by content those that the target has by now.
        Then the lines that wait, and those that are about to be written.
        """
        stuck, arrived = list[tuple[str, Entry]](), dict[bytes, str]()
        waiting, coming = (
            _Gains(self._store, _READ_OF_WAITING),
            _Gains(self._store, _READ_OF_COMING),
        )
        for path, old, new in others:
            if new and not new.is_folder:
                if are_same(self.done.bases.get(path), new):
                    arrived[new.content] = path
                    coming.add(path, new, old)
                elif not is_folder(old) or self._is_crowded(path, deleted):
                    stuck.append((path, new))
                    waiting.add(path, new, old, self._target.entry(path))
                    if self.done.bases.get(path):  # the part of it that is not in conflict
                        coming.add(path, new, old)
        return _Successors(self._store, stuck), arrived, waiting, coming

    def delete(self, deleted: Sequence[Change], others: Sequence[Change]) -> None:
        """A renamed file keeps its old name for as long as it cannot have the new one."""
        if not deleted:
            return
        successors, arrived, waiting, coming = self._whereabouts(deleted, others)
        for change in deleted:
            path, base, _ = change
            assert base
            is_plain = are_same(base, self._target.entry(path))
            name = arrived.get(base.content) if is_plain else None
            if is_plain and not name:
                if name := successors.of(base) or waiting.taker_of(path, base):
                    self.done.postponed[path] = name
                    self.keep_folders_above(path)
                    continue
                name = coming.taker_of(path, base)
            # Where letter case does not count, the two names cannot be there together.
            if name and name.lower() != path.lower():
                self.done.late.add(path)
            self.take(change)

    def _is_crowded(self, folder: str, deleted: Sequence[Change]) -> bool:
        """Whether the target's folder will still hold a file after those deletions."""
        going = {path for path, old, _ in deleted if are_same(old, self._target.entry(path))}
        beneath = self._target.beneath(folder)
        return not self._force and any(not (e.is_folder or p in going) for p, e in beneath)

    def follow_renames(self, changes: Sequence[Change], added: Added) -> Sequence[Change]:
        """Carry each edit of a file that the other side has only renamed. Returns the rest."""
        by_source = _by_content((path, new) for path, old, new in changes if new and not old)
        by_target: dict[bytes, str] | None = None
        sources = {path: new for path, _, new in changes}
        followed = set[str]()
        for path, base, source in changes:
            if not (base and base.is_file):
                continue
            present = self._target.entry(path)
            if source and source.is_file and not present:
                by_target = _by_content(added()) if by_target is None else by_target
                name = by_target.pop(base.content, None)
                if (
                    name
                    and name not in sources
                    and self._edit_renamed(Change(path, base, source), name)
                ):
                    followed.add(path)
            elif present and present.is_file and not source and not are_same(base, present):
                name = by_source.pop(base.content, None)
                new = sources.get(name or "")
                if name and new and self._rename_edited(path, base, present, name, new):
                    followed |= {path, name}
        return [change for change in changes if change.path not in followed]

    def _edit_renamed(self, change: Change, name: str) -> bool:
        path, base, source = change
        renamed = self._target.entry(name)
        if not (source and source.is_stored and renamed and renamed.is_stored):
            return False
        settled = settle(self._store, base, source, renamed, force=False)
        if not settled.has_conflict:
            self._target.set(name, settled.target)
            self.done.bases[path], self.done.ties[path] = source, name
        return not settled.has_conflict

    def _rename_edited(self, path: str, base: Entry, edited: Entry, name: str, new: Entry) -> bool:
        nearest = next(filter(None, map(self._target.entry, folders_above(name))))
        if self._target.entry(name) or not all((nearest.is_folder, nearest.is_stored)):
            return False
        if not edited.is_stored:
            return False
        self._target.make_folders_above(name, self._source)
        self._target.set(name, settle(self._store, base, new, edited, force=False).target)
        self._target.set(path, None)
        self.done.bases |= {path: None, name: new}
        self.done.late.add(path)
        return True


class _Successors:
    """Files among which a deleted one may live on, perhaps with edits."""

    def __init__(self, store: Store, files: Sequence[tuple[str, Entry]]) -> None:
        self._store, self._files = store, files
        self._by_content = {entry.content: path for path, entry in files}
        self._by_inode = {(e.inode, e.born): path for path, e in files if e.inode and e.born}

    def of(self, old: Entry, but_for: str | None = None) -> str | None:
        if not (self._files and old.size):
            return None
        for name in (self._by_content.get(old.content), self._by_inode.get((old.inode, old.born))):
            if name and name != but_for:
                return name
        own = _lines(self._store, old)
        shared = Counter(self._by_line[line] for line in own if line in self._by_line)
        return next((p for p, n in shared.items() if 2 * n >= len(own) and p != but_for), None)

    def is_edit(self, old: Entry, new: Entry) -> bool:
        """Rather than another file under the same name."""
        if old.inode and old.born and (old.inode, old.born) == (new.inode, new.born):
            return True
        own = _lines(self._store, old)
        return 2 * len(own & _lines(self._store, new)) > len(own)

    @cached_property
    def _by_line(self) -> dict[bytes, str]:
        files = self._files[:_MOST_COMPARED]
        return {line: path for path, entry in files for line in _lines(self._store, entry)}


class _Gains:
    """The lines that files have gained. One of them is enough to tell where a file has gone,
    however much else was rewritten under its new name.
    """

    def __init__(self, store: Store, budget: int) -> None:
        self._store, self._budget, self._most = store, budget, budget // 4
        self._files: list[tuple[str, Entry, Sequence[Entry | None]]] = []

    def add(self, path: str, new: Entry, *olds: Entry | None) -> None:
        self._files.append((path, new, olds))

    def taker_of(self, path: str, old: Entry, new: Entry | None = None) -> str | None:
        """Another file that has gained a line which this one loses. Two large files that
        cannot be compared whole are taken to share one.
        """
        if all(name == path for name, _, _ in self._files):
            return None
        by_line, unread = self._read
        lost = _lines(self._store, old, self._most) - _lines(self._store, new, self._most)
        names = [name for line in _telling(lost) for name in by_line.get(line, ()) if name != path]
        if not names and old.size > _LARGEST_COMPARED:
            large = (p for p, each, _ in self._files if p != path and each.size > _LARGEST_COMPARED)
            names = [name for name in large if name in unread or old.size > self._most]
        return min(names, default=None)

    @cached_property
    def _read(self) -> tuple[dict[bytes, list[str]], set[str]]:
        """The files by the lines that they have gained, and those that were not read whole."""
        found, unread, left = dict[bytes, list[str]](), set[str](), self._budget
        for path, new, olds in sorted(self._files, key=lambda each: each[1].size):
            left -= max(min(new.size, self._most), _LEAST_COST)
            if left < 0 or new.size > self._most or not new.is_stored:
                unread.add(path)
            if left >= 0:
                gained, *had = (_lines(self._store, each, self._most) for each in (new, *olds))
                for line in gained.difference(*had):
                    found.setdefault(line, []).append(path)
        return found, unread


def _telling(lost: set[bytes]) -> set[bytes]:
    """Short lines count only in a text that mostly consists of them, such as a list of numbers."""
    long = {line for line in lost if len(line.strip()) >= _SHORTEST_TELLING}
    return long if 2 * sum(map(len, long)) > sum(map(len, lost)) else lost


def _lines(store: Store, entry: Entry | None, most: int = _LARGEST_COMPARED) -> set[bytes]:
    """Those in its first `most` bytes."""
    if not (entry and entry.is_file and entry.is_stored):
        return set()
    start = bytearray()
    with suppress(StoreError):  # whoever needs the content itself tells of the damage
        for chunk in store.chunks(entry.content):
            start += chunk
            if len(start) >= most:
                break
    found = set(bytes(start[:most]).splitlines())
    for line in [line for line in found if len(line) > _LONGEST_LINE]:
        found.update(_WITHIN_LINE.split(line))
    return found - {b""}


def new_names(store: Store, gone: Iterable[tuple[str, Entry]], added: Added) -> dict[str, str]:
    """For those of the files that seem to live on among the added ones."""
    files = list(gone)
    successors = _Successors(store, list(added()) if files else [])
    return {path: name for path, entry in files if (name := successors.of(entry))}


def _by_content(files: Iterable[tuple[str, Entry]]) -> dict[bytes, str]:
    """Only those whose content tells them from all the others."""
    found = [(e.content, path) for path, e in files if e.is_file and e.is_stored and e.size]
    found = [(content, path) for content, path in found if not path.endswith(_SET_ASIDE)]
    numbers = Counter(content for content, _ in found)
    return {content: path for content, path in found if numbers[content] == 1}
