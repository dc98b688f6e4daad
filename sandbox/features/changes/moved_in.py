"""Files that a run did not make, but moved into its folder. An undo must not delete them.

An old modification time proves nothing, since `tar` and `cp -p` give one to new files. A file that
was renamed into the folder is known by its inode, which is older than the run. A move from another
mount makes a new inode, and a seal may mount each writable path by itself. So before the launch
the *surroundings* are listed: the places that the run can write and that its checkpoint lacks. A
file that has gone from there is known by its size and modification time, or else by its name.

Editors replace a file with a new inode, so all in a folder that was renamed here counts as moved.
"""

from __future__ import annotations

import json
import os
import stat
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from sandbox.features.changes import checkpoints, manifest
from sandbox.features.changes.checkpoints import Checkpoint, Folder
from sandbox.features.changes.manifest import (
    Change,
    Entry,
    Manifest,
    Reader,
    are_alike,
    folders_above,
    join,
)
from sandbox.features.changes.scan import is_before
from sandbox.features.changes.store import Store, StoreError
from sandbox_platform.posix import pathrules

MOST_LISTED = 20_000  # entries of the surroundings, which every launch pays for

_ASIDE = ".moved-in"
_LONGEST_NAME = 230  # bytes, which leave room for that suffix and a number

_Mark = tuple[int, int]  # a file's size, or -1 for a folder, and its modification time


class Kept(NamedTuple):
    """What a plan becomes once it keeps those files."""

    first: Manifest  # the present state, with a second name for each whose own is needed
    wanted: Manifest
    paths: list[str]


def list_surroundings(
    state_folder: str, run_id: str, writable: Sequence[str], is_confined: bool
) -> None:
    """Add them to a run's checkpoint: its skipped paths, and these real ones."""
    with Store(state_folder) as store:
        if not (checkpoint := checkpoints.load(store, run_id)):
            return
        projects = [folder for folder in checkpoint.folders if folder.is_project]
        recorded = {path for each in projects for path in (each.path, each.written_path)}
        recorded.add(os.path.realpath(state_folder))
        others = [p for p in writable if not any(pathrules.is_within(p, r) for r in recorded)]
        skipped = checkpoint.details.get("skipped", [])
        listed, unlisted = _list([*others, *skipped], recorded)
        top = manifest.top_of(store, projects[0].before)
        if top and top.born:
            if not listed:
                return
            # Within one mount, a moved file is known by its inode.
            apart = others + [p for p in skipped if _device(p) != _device(projects[0].path)]
            unlisted = [p for p in unlisted if any(pathrules.is_within(p, a) for a in apart)]
        data = json.dumps([listed, unlisted, others, sorted(recorded), is_confined]).encode()
        checkpoint.surroundings = store.add(zlib.compress(data, 1)).hex()
        store.commit()
        checkpoints.save(store, checkpoint)


def _list(tops: Sequence[str], recorded: Collection[str]) -> tuple[dict[str, _Mark], list[str]]:
    """The nearest entries first. Also returns the folders for which there was no more room."""
    listed: dict[str, _Mark] = {}
    folders, unlisted = deque[str](), []

    def note(path: str) -> None:
        if path not in recorded and path not in listed and (mark := _mark_at(path)):
            listed[path] = mark
            if mark[0] < 0:
                folders.append(path)

    for top in tops:
        note(top)
    while folders and len(listed) < MOST_LISTED:
        with suppress(OSError), os.scandir(folder := folders.popleft()) as entries:
            for entry in islice(entries, MOST_LISTED - len(listed)):
                note(entry.path)
            if next(entries, None):
                unlisted.append(folder)
    return listed, [*unlisted, *folders]


def _device(path: str) -> int | None:
    try:
        return os.lstat(path).st_dev
    except OSError:
        return None


def _mark_at(path: str) -> _Mark | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return -1 if stat.S_ISDIR(found.st_mode) else found.st_size, found.st_mtime_ns


class Origins:
    """Tells where the files in one of a checkpoint's folders came from."""

    def __init__(self, store: Store, checkpoint: Checkpoint, folder: Folder) -> None:
        self._store, self._checkpoint, self._folder = store, checkpoint, folder
        self._began = int(checkpoint.made_at * 1e9)

    def may_be_older(self, entry: Entry) -> bool:
        """Than the run, as a file that was moved in would be."""
        if self._is_old(entry.mtime):
            return True
        return self._is_old_inode(entry) and entry.inode not in self._recorded[0]

    def moved_in(self, left: Manifest) -> set[str]:
        """The paths in `left`, a scan of what the run has left, that exist nowhere else."""
        found, renamed, renamed_folders = set[str](), dict[str, int](), set[str]()
        for change in manifest.differences(self._store, self._folder.before, left):
            path, old, new = change
            if not new or (old and old.is_folder and new.is_folder):
                continue
            is_old, is_in_place = self._is_old_inode(new), old and old.inode == new.inode
            if is_old and not (is_in_place or self._was_here(change)):
                renamed[path] = new.inode
                if new.is_folder:
                    renamed_folders.add(path)
                continue
            came_with_folder = not renamed_folders.isdisjoint(folders_above(path))
            if self._came_from_surroundings(change) or (
                not is_old and (came_with_folder or self._is_unclear(change))
            ):
                found.add(path)
        names = Counter(renamed.values())
        return found | {p for p, inode in renamed.items() if self._links(p, inode) <= names[inode]}

    def _is_old(self, file_time: int) -> bool:
        return is_before(file_time, self._began)

    def _is_old_inode(self, entry: Entry) -> bool:
        return entry.born != 0 and self._is_old(entry.born)

    def _was_here(self, change: Change) -> bool:
        path, _, new = change
        assert new
        inodes, others = self._recorded
        if new.is_folder and not inodes.isdisjoint((new.inode, None)):
            return True
        return new.inode in inodes or path in others or new.content in others

    @cached_property
    def _recorded(self) -> tuple[set[int | None], set[str | bytes]]:
        """The inodes before the run, and the paths and contents of the files that lack one.

        None among the inodes says that those of folders are not known.
        """
        inodes, others = set[int | None](), set[str | bytes]()
        top = manifest.top_of(self._store, self._folder.before)
        for path, entry in manifest.entries(self._store, top):
            if entry.inode or entry.is_folder:
                inodes.add(entry.inode or None)
            else:
                others |= {path, entry.content}
        return inodes, others

    def _links(self, path: str, inode: int) -> int:
        """A package manager may link old files from its cache, where they then still are."""
        with suppress(OSError):
            found = os.lstat(os.path.join(self._folder.written_path, path))
            if found.st_ino == inode and not stat.S_ISDIR(found.st_mode):
                return found.st_nlink
        return 1

    def _came_from_surroundings(self, change: Change) -> bool:
        path, old, new = change
        assert new
        name, mark, now = path.rpartition("/")[2], _mark_of(new), self._surroundings
        if (name, mark) in now.stayed:
            return False
        if mark in now.gone:
            return not self._was_copied_here(change)
        if new.is_folder or self._is_old(new.mtime) or self._is_old_inode(new):
            return False  # a move from another mount makes a new inode
        return name in now.names_taken_singly or (not old and name in now.names)

    def _is_unclear(self, change: Change) -> bool:
        """It looks old, and may have come from a place of which nothing is known."""
        path, _, new = change
        assert new
        if new.is_folder or not self._is_old(new.mtime):
            return False
        if (path.rpartition("/")[2], _mark_of(new)) in self._surroundings.stayed:
            return False
        if self._surroundings.is_all or (new.born and not self._surroundings.is_lost):
            has_changed, marks = self._unlisted
            if not has_changed or _mark_of(new) in marks:
                return False
        return not self._was_copied_here(change)

    def _was_copied_here(self, change: Change) -> bool:
        """From a file that the checkpoint holds."""
        assert change.new
        return (change.new.content, change.new.mtime) in self._recorded_files

    @cached_property
    def _recorded_files(self) -> set[tuple[bytes, int]]:
        top = manifest.top_of(self._store, self._folder.before)
        entries = (entry for _, entry in manifest.entries(self._store, top))
        return {(entry.content, entry.mtime) for entry in entries if entry.is_stored}

    @cached_property
    def _surroundings(self) -> _Surroundings:
        return _Surroundings(self._store, self._checkpoint.surroundings)

    @cached_property
    def _unlisted(self) -> tuple[bool, set[_Mark]]:
        """Whether a file may have left the folders that were not listed, and what they hold now."""
        has_changed, marks = False, set[_Mark]()
        for top in self._surroundings.unlisted:
            beneath = pathrules.walk(top, self._surroundings.recorded)
            for path in (top, *(each.path for each in beneath if not isinstance(each, OSError))):
                if (mark := _mark_at(path)) is None or mark[0] < 0:
                    has_changed |= mark is None or not self._is_old(mark[1])
                else:
                    marks.add(mark)
        return has_changed, marks


class _Surroundings:
    """What was listed before the run, compared with what is there now."""

    def __init__(self, store: Store, digest: str | None) -> None:
        listed, unlisted, others, recorded = {}, [], [], []
        self.is_lost = False
        self.is_all = False  # the run could write nowhere else
        try:
            if digest:
                data = zlib.decompress(store.read(bytes.fromhex(digest)))
                listed, unlisted, others, recorded, self.is_all = json.loads(data)
        except StoreError:
            self.is_lost = True
        self.unlisted: list[str] = unlisted
        self.recorded: set[str] = set(recorded)
        self.gone: set[_Mark] = set()
        self.stayed: set[tuple[str, _Mark]] = set()
        self.names: set[str] = set()  # of files gone from other mounts, for those edited since
        # Of files gone from a folder that is still there. A tree that was deleted, such as
        # node_modules, has too many common names for them to tell anything.
        self.names_taken_singly: set[str] = set()
        marks = set[tuple[str, _Mark]]()
        for path, (size, mtime) in listed.items():
            name, now = os.path.basename(path), _mark_at(path)
            if now == (size, mtime):
                self.stayed.add((name, now))
            elif now is None or size >= 0:
                marks.add((name, (size, mtime)))
            if now is None and size >= 0:
                if any(pathrules.is_within(path, top) for top in others):
                    self.names.add(name)
                if os.path.isdir(os.path.dirname(path)):
                    self.names_taken_singly.add(name)
        self.gone = {mark for _, mark in marks}
        self.stayed -= marks


def _mark_of(entry: Entry) -> _Mark:
    return -1 if entry.is_folder else entry.size, entry.mtime


def keep(store: Store, present: Manifest, wanted: Manifest, paths: Collection[str]) -> Kept:
    """`wanted`, but with what is now at these paths. It gets another name if its own is taken."""
    now, then = Reader(store, present), Reader(store, wanted)
    in_place: dict[str, Entry | None] = {}
    aside: dict[str, Entry | None] = {}
    kept, empty = [], manifest.save_listing(store, {})
    for path in sorted(paths):
        if not (entry := now.entry(path)) or are_alike(entry, then.entry(path)):
            continue
        edits, place = in_place, manifest.TOP
        for step in _way_to(path):
            found, other = now.entry(step), then.entry(step)
            assert found
            place = join(place, step.rpartition("/")[2])
            if edits is in_place and other and not (other.is_folder and found.is_folder):
                if not entry.is_stored:  # it cannot be written under another name
                    in_place[place], place = found, path
                    break
                edits, place = aside, free_name(step, _ASIDE, found, now, then)
            if not then.entry(place):
                edits[place] = found._replace(content=empty) if found.is_folder else found
        if not entry.is_folder:
            kept.append(place)
    first = manifest.edited(store, present, aside) if aside else present
    edits = in_place | aside
    return Kept(first, manifest.edited(store, wanted, edits) if edits else wanted, kept)


def _way_to(path: str) -> Iterator[str]:
    return reversed([path, *folders_above(path)][:-1])


def free_name(taken: str, suffix: str, entry: Entry, now: Reader, then: Reader) -> str:
    """A path beside `taken`, which may be the one that an interrupted undo has given the entry."""
    folder, name = manifest.parent_of(taken), taken.rpartition("/")[2]
    stem = os.fsencode(name)[:_LONGEST_NAME].decode(errors="ignore")
    path, number = join(folder, stem + suffix), 1
    while any((other := each.entry(path)) and not are_alike(other, entry) for each in (now, then)):
        path = join(folder, f"{stem}{suffix}-{(number := number + 1)}")
    return path
