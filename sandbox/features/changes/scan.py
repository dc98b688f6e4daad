"""Recording a real folder as a manifest.

A file is read only if it differs from the folder's latest manifest in inode, size, mode or either
time. One of those is the change time, which no user can set back. Where a write can leave even that
alone, every file is read. Elsewhere one write is missed: through an `mmap` that had already been
written through when the folder was last scanned, since only the first write to a page sets a time.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from sandbox.errors import SandboxError
from sandbox.features.changes import attributes, manifest
from sandbox.features.changes.cursor import Cursor, is_temporary
from sandbox.features.changes.manifest import TOP, UNSTORED, Descent, Entry, Manifest, folded, join
from sandbox.features.changes.store import LARGE, Store, StoreError
from sandbox.text import printable
from sandbox.units import format_size
from sandbox_platform import host
from sandbox_platform.posix import metadata
from sandbox_platform.posix.pathrules import NOWHERE, PLACEHOLDER_SOCKET

MOST_ENTRIES = 1_000_000
MOST_BYTES = 10 << 30
LARGEST_NEW_FILE = 1 << 30

# A scan that has read this much first makes sure that the whole folder is within the limits.
_UNMEASURED_FILES, _UNMEASURED_BYTES = 20_000, 256 << 20
# Nanoseconds within which two changes may get one time: by the kernel's tick, and on a file
# system that keeps only seconds.
_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # removed or replaced while we looked
_SHUT = (errno.EACCES, errno.EPERM, errno.ENOTCONN, errno.ESTALE)
_NO_SUCH_ATTRIBUTE = getattr(errno, "ENOATTR", errno.ENODATA)

Progress = Callable[[int, int], object]  # is told the entries and the bytes so far
Skips = Callable[[str, bool], bool]  # is asked of a path, and told whether that is a folder
# Whether a changed file, by its real path and size, keeps its old entry for now.
Defers = Callable[[str, int], bool]


class TooLarge(SandboxError):
    """A folder is beyond the limits of a checkpoint."""


class Scanned(NamedTuple):
    manifest: Manifest
    unstored: list[str]  # paths whose content could not be read, or was too large


def scan(
    store: Store,
    top: str,
    skipped: Collection[str] = (),
    *,
    is_whole: bool = True,
    progress: Progress | None = None,
    skips: Skips | None = None,
) -> Scanned:
    """Record what is at the real path `top`, but for the `skipped` paths in it.

    A scan that `is_whole` stores all that can be read, or raises `TooLarge`. Any other takes what a
    run has left, however large: a file past the limits is listed without its content.
    """
    store.check_packs()
    store.make_durable(at_once=False)

    def walk(known: Manifest | None) -> tuple[Entry | None, list[str]]:
        with Cursor(store, top) as cursor:
            one = _Scan(store, cursor, skipped, is_whole, progress, skips)
            return one.run(manifest.top_of(store, known) if known else None), one.unstored

    try:
        entry, unstored = walk(_latest(store, top))
    except StoreError:  # the latest manifest is damaged
        entry, unstored = walk(None)
    made = manifest.save(store, entry)
    remember(store, top, made)
    return Scanned(made, unstored)


def rescan(
    store: Store,
    top: str,
    known: Manifest,
    skips: Skips,
    folders: Collection[str] | None = None,
    defers: Defers | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Bring a manifest up to date. With `folders`, only those and new ones in them are listed."""
    if folders is not None and not folders:
        return known
    with Cursor(store, top) as cursor:
        one = _Scan(store, cursor, (), False, progress, skips, folders, defers)
        return manifest.save(store, one.run(manifest.top_of(store, known)))


def remember(store: Store, top: str, made: Manifest) -> None:
    """As the manifest from which the folder's next `scan` starts."""
    with store.transaction() as index:
        index.execute("INSERT OR REPLACE INTO latest VALUES (?, ?)", [os.fsencode(top), made])


def is_before(file_time: int, moment: int) -> bool:
    """Whether it is certainly earlier, although a file's times trail the clock."""
    return file_time < moment - (_TICK if file_time % 1_000_000_000 else _COARSE_TICK)


def _latest(store: Store, top: str) -> Manifest | None:
    query = "SELECT manifest FROM latest WHERE folder = ?"
    row = store.index.execute(query, [os.fsencode(top)]).fetchone()
    return row[0] if row else None


class _Scan:
    """One walk that records a folder."""

    def __init__(
        self,
        store: Store,
        cursor: Cursor,
        skipped: Collection[str],
        is_whole: bool,
        progress: Progress | None,
        skips: Skips | None,
        folders: Collection[str] | None = None,
        defers: Defers | None = None,
    ) -> None:
        self._skips = skips
        self._defers = defers
        self._named = None if folders is None else set(folders)
        above = manifest.all_above(folders or ())
        self._leading_there = _by_folder({*above, *(folders or ())} - {TOP})
        self._store = store
        self._cursor = cursor
        self._skipped = skipped
        self._skipped_names = _by_folder(skipped)
        self._is_whole = is_whole
        self._progress = progress or (lambda entries, size: None)
        self._entries = self._bytes = self._files_read = self._bytes_read = 0
        self._is_measured = not is_whole
        self._is_dated: dict[int, bool] = {}  # by device
        self.unstored: list[str] = []

    def run(self, known: Entry | None) -> Entry | None:
        name = self._cursor.name
        try:
            found = os.lstat(name, dir_fd=self._cursor.fd)
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(found.st_mode):
            return manifest.descend(self._folder(TOP, name, found, known))
        return self._leaf(TOP, name, found)

    def _folder(
        self, path: str, own_name: str, own: os.stat_result, known: Entry | None
    ) -> Descent[Entry | None]:
        cursor = self._cursor
        is_known = known and known.is_stored and known.inode == own.st_ino
        has_same_names = False
        if known and is_known and (known.ctime, known.mtime) == (own.st_ctime_ns, own.st_mtime_ns):
            made, has_same_names = known, True
        else:
            made = self._entry(own_name, own, 0)
        try:
            cursor.enter(own_name)
        except OSError as error:
            return self._unreadable(path, own_name, own, error)
        if made.attributes == UNSTORED:
            made = made._replace(attributes=self._attributes(own_name, own, cursor.fd))
        olds = manifest.listing_of(self._store, known)
        fd, on_the_way = cursor.fd, self._leading_there.get(path, set())
        is_partial = self._named is not None and bool(is_known)
        if is_partial and has_same_names and path not in (self._named or ()):
            listing = {name: old for name, old in olds.items() if name not in on_the_way}
            names = list(on_the_way)
        else:
            listing, names = {}, os.listdir(fd)
        if skipped := self._skipped_names.get(path):
            names = [name for name in names if name not in skipped]
        if (is_dated := self._is_dated.get(own.st_dev)) is None:
            is_dated = self._is_dated[own.st_dev] = host.dates_every_write(fd)
        folders, size = [], 0
        for name in names:
            try:
                found = os.lstat(name, dir_fd=fd)
            except OSError as error:
                if error.errno in _SHUT:  # such as another user's mount
                    self.unstored.append(join(path, name))
                    if self._skips and name in olds:  # or it would be carried as deleted
                        listing[name] = olds[name]
                elif error.errno not in _GONE:
                    raise
                continue
            if self._skips and _is_skipped(self._skips, path, name, found):
                continue
            old = olds.get(name)
            if stat.S_ISDIR(found.st_mode):
                if is_partial and name not in on_the_way and old and _is_as_it_was(old, found):
                    listing[name] = old
                else:
                    folders.append((name, found))
                continue
            size += found.st_size
            if (
                old
                and is_dated
                and old.ctime == found.st_ctime_ns
                and old.inode == found.st_ino
                and old.mtime == found.st_mtime_ns
                and old.size == found.st_size
                and old.mode == found.st_mode
                and old.content != UNSTORED
            ) or (old and self._is_deferred(join(path, name), old, found)):
                listing[name] = old
            elif entry := self._leaf(join(path, name), name, found):
                listing[name] = entry
        self._count(len(names), size)
        for name, found in folders:
            if entry := (yield self._folder(join(path, name), name, found, olds.get(name))):
                listing[name] = entry
        cursor.leave()
        if known and listing and listing == olds:
            return made if made is known else made._replace(content=known.content)
        return made._replace(content=manifest.save_listing(self._store, listing))

    def _is_deferred(self, path: str, old: Entry, found: os.stat_result) -> bool:
        is_rewritten = (old.size, old.mtime) != (found.st_size, found.st_mtime_ns)
        real = f"{self._cursor.top}/{path}"
        return bool(self._defers and is_rewritten and self._defers(real, found.st_size))

    def _leaf(self, path: str, name: str, found: os.stat_result) -> Entry | None:
        """None for what has gone, and for what another run's seal has put in a file's place."""
        entry = self._entry(name, found, found.st_size)
        try:
            if stat.S_ISLNK(found.st_mode):
                target = os.readlink(os.fsencode(name), dir_fd=self._cursor.fd)
                if target == os.fsencode(NOWHERE):
                    return None
                return entry._replace(size=len(target), content=self._store.add(target))
            if found.st_mode == PLACEHOLDER_SOCKET:
                return None
            if not stat.S_ISREG(found.st_mode):
                if node := attributes.node(name, self._cursor.fd):
                    entry = entry._replace(attributes=self._attributes(name, found, node))
                return entry._replace(size=found.st_rdev, content=self._store.add(b""))
            has_room = self._has_room_for(found)
            may_be_known = has_room or self._store.may_have(found.st_size)
            if not (may_be_known and self._may_read(found.st_size)):
                return self._without_content(path, name, found)
            fd = self._cursor.open_file(name, found)
        except OSError as error:
            return self._unreadable(path, name, found, error)
        try:
            if has_room:
                content, size = self._store.add_file(fd, found.st_size, self._tell)
            elif stored := self._store.find_file(fd, size := found.st_size, self._tell):
                content = stored
            else:
                return self._without_content(path, name, found)
            extended = self._attributes(name, found, fd)
        finally:
            os.close(fd)
        return entry._replace(size=size, content=content, attributes=extended)

    def _entry(self, name: str, found: os.stat_result, size: int) -> Entry:
        """Without its content and attributes, which must be read after this."""
        return Entry(
            found.st_mode,
            found.st_uid,
            found.st_gid,
            size,
            manifest.storable_time(found.st_mtime_ns),
            found.st_ctime_ns if is_before(found.st_ctime_ns, time.time_ns()) else 0,
            found.st_ino,
            UNSTORED,
            UNSTORED,
            metadata.birth_time(name, self._cursor.fd),
            found.st_blocks * 512 < size,
        )

    def _attributes(self, name: str, found: os.stat_result, file: metadata.File) -> bytes:
        try:
            if found.st_mode & 0o400 or not stat.S_ISREG(found.st_mode):
                return attributes.record(self._store, file)
            with self._cursor.opened_up(name, found, 0o400):
                return attributes.record(self._store, file)
        except OSError as error:
            if error.errno not in (*_GONE, *_SHUT, _NO_SUCH_ATTRIBUTE):
                raise
            return UNSTORED

    def _unreadable(
        self, path: str, name: str, found: os.stat_result, error: OSError
    ) -> Entry | None:
        if error.errno in _GONE:
            return None
        if error.errno not in _SHUT:
            raise error
        return self._without_content(path, name, found)

    def _without_content(self, path: str, name: str, found: os.stat_result) -> Entry:
        """Only its times can tell whether such a file has changed."""
        self.unstored.append(path)
        return self._entry(name, found, found.st_size)._replace(ctime=found.st_ctime_ns)

    def _has_room_for(self, found: os.stat_result) -> bool:
        """The run may have all but filled the disk."""
        if self._is_whole or found.st_size < LARGE:
            return True
        taken = min(found.st_size, found.st_blocks * 512)
        return found.st_size <= LARGEST_NEW_FILE and taken <= self._store.room() // 2

    def _may_read(self, size: int) -> bool:
        if not self._is_whole and size >= LARGE and self._bytes_read + size > MOST_BYTES:
            return False
        self._files_read += 1
        self._bytes_read += size
        if self._files_read > _UNMEASURED_FILES or self._bytes_read > _UNMEASURED_BYTES:
            self._check_size()
        self._tell(size)
        return True

    def _count(self, entries: int, size: int) -> None:
        self._entries += entries
        self._bytes += size
        if self._entries > MOST_ENTRIES or self._bytes > MOST_BYTES:
            self._check_size()
        self._tell(0)

    def _tell(self, bytes_to_come: int) -> None:
        size = max(self._bytes, self._bytes_read) - bytes_to_come
        self._progress(max(self._entries, self._files_read), size)

    def _check_size(self) -> None:
        if not self._is_measured:
            self._is_measured = True
            check_size(self._cursor.top, self._skipped, self._skips)


def _is_skipped(skips: Skips, folder: str, name: str, found: os.stat_result) -> bool:
    """Sockets and devices cannot be carried, and our own temporary files must not be."""
    if stat.S_IFMT(found.st_mode) in (stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK):
        return True
    return bool(is_temporary(name)) or skips(join(folder, name), stat.S_ISDIR(found.st_mode))


def _is_as_it_was(folder: Entry, found: os.stat_result) -> bool:
    """Whether the folder itself is, whatever has become of the files in it."""
    facts = found.st_mode, found.st_ino, found.st_ctime_ns
    return folder.is_stored and facts == (folder.mode, folder.inode, folder.ctime)


def check_size(top: str, skipped: Collection[str] = (), skips: Skips | None = None) -> None:
    """Raises `TooLarge`, naming the largest parts. It reads no file, and stops at the limit."""
    counts, sizes = Counter[str](), Counter[str]()
    skipped_names, total = _by_folder(skipped), 0
    pending = [(TOP, "")]
    while pending and total <= MOST_ENTRIES:
        path, part = pending.pop()
        try:
            with os.scandir(f"{top}/{path}") as listing:
                for entry in listing:
                    if entry.name in skipped_names.get(path, ()):
                        continue
                    if skips and skips(join(path, entry.name), entry.is_dir(follow_symlinks=False)):
                        continue
                    counts[part or entry.name] += 1
                    if (total := total + 1) > MOST_ENTRIES:
                        break
                    if entry.is_dir(follow_symlinks=False):
                        pending.append((join(path, entry.name), part or entry.name))
                    else:
                        sizes[part or entry.name] += entry.stat(follow_symlinks=False).st_size
        except OSError:
            pass  # the scan deals with what cannot be listed
    if total > MOST_ENTRIES:
        limit = f"{MOST_ENTRIES:,} files"
        parts = [(name, f"{number:,} so far") for name, number in counts.most_common(3)]
    elif sizes.total() > MOST_BYTES:
        limit = format_size(MOST_BYTES)
        parts = [(name, format_size(size)) for name, size in sizes.most_common(3)]
    else:
        return
    named = ", ".join(f"{name} ({amount})" for name, amount in parts)
    raise TooLarge(
        printable(
            f"{top} holds more than {limit}, the limit of a checkpoint; its largest parts are "
            f"{named}; leave some out with --checkpoint-skip PATH"
        )
    )


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        names.setdefault(folder or TOP, set()).add(name)
    return names


def as_listed(path: str) -> str:
    """A real path as its folders spell it. On a Mac, `.ENV` may be a name for `.env`."""
    above, name = os.path.split(path)
    if not name:
        return path
    above = as_listed(above)
    with suppress(OSError):
        if os.path.lexists(f"{above}/{name}") and name not in (names := os.listdir(above)):
            name = next((each for each in names if folded(each) == folded(name)), name)
    return os.path.join(above, name)
