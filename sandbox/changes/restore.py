"""Making a real folder as it is in a manifest.

No link is followed, and no file is written in place, since it may have another name elsewhere: a
new one is made beside it and renamed. So after a kill each file is whole, in one state or the
other, and the same merge and restore finish the job.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from typing import NamedTuple

from sandbox import atomic
from sandbox.changes import manifest
from sandbox.changes.cursor import Cursor, set_mode
from sandbox.changes.manifest import TOP, Descent, Entry, Manifest, are_identical, is_folder, join
from sandbox.changes.scan import Progress
from sandbox.changes.store import Store, StoreError, write_all
from sandbox_platform.posix.pathrules import is_placeholder

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Failure(NamedTuple):
    path: str
    cause: str


def restore(
    store: Store, top: str, *, present: Manifest, wanted: Manifest, progress: Progress | None = None
) -> list[Failure]:
    """Turn what is at the real path `top` from `present`, its fresh scan, into `wanted`.

    A path that fails, or that has changed since the scan, is left as it is and the rest goes on.
    """
    store.make_durable(at_once=True)  # it is about to hold the only copy of what is replaced
    with Cursor(store, top) as cursor:
        walk = _Restore(store, cursor, progress)
        tops = manifest.top_of(store, present), manifest.top_of(store, wanted)
        manifest.descend(walk.entry(TOP, cursor.name, *tops))
    return walk.failures


class _Restore:
    """One walk that changes a folder."""

    def __init__(self, store: Store, cursor: Cursor, progress: Progress | None) -> None:
        self._store = store
        self._cursor = cursor
        self._progress = progress or (lambda entries, size: None)
        self._entries = self._bytes = 0
        self.failures: list[Failure] = []

    def entry(
        self, path: str, name: str, present: Entry | None, wanted: Entry | None
    ) -> Descent[None]:
        if are_identical(present, wanted):
            return
        self._entries += 1
        self._progress(self._entries, self._bytes)
        try:
            if present and present.is_folder:
                self._cursor.enter(name)
                yield from self._fill_and_leave(path, present, wanted)
                if is_folder(wanted) or not self._remove_folder(name, wanted):
                    return
                present = None
            self._cursor.make_writable()
            if not present and is_placeholder(name, self._cursor.fd):  # a scan passes over those
                os.unlink(name, dir_fd=self._cursor.fd)
            if wanted and not wanted.is_folder:
                self._put(name, present, wanted)
                return
            if present:
                self._check_unchanged(name, present)
                os.unlink(name, dir_fd=self._cursor.fd)
            if wanted:
                self._cursor.make_and_enter(name, stat.S_IMODE(wanted.mode))
                yield from self._fill_and_leave(path, None, wanted)
        except OSError as error:
            self.failures.append(Failure(path, error.strerror or str(error)))
        except StoreError as error:
            self.failures.append(Failure(path, str(error)))

    def _fill_and_leave(
        self, path: str, present: Entry | None, wanted: Entry | None
    ) -> Descent[None]:
        cursor, mode = self._cursor, None
        try:
            presents = manifest.listing_of(self._store, present)
            wanteds = manifest.listing_of(self._store, wanted)
            # Removals come first. They free room, and a name that differs only in letter case.
            for name in [*sorted(presents.keys() - wanteds.keys()), *wanteds]:
                if (one := presents.get(name)) != (other := wanteds.get(name)):
                    yield self.entry(join(path, name), name, one, other)
            if wanted and wanted.is_folder:
                if not present or present.mode != wanted.mode:
                    mode = stat.S_IMODE(wanted.mode)
                _set_owner_and_time(".", cursor.fd, wanted)
        except (OSError, StoreError):
            cursor.leave()
            raise
        cursor.leave(mode)

    def _remove_folder(self, name: str, wanted: Entry | None) -> bool:
        self._cursor.make_writable()
        try:
            os.rmdir(name, dir_fd=self._cursor.fd)
        except OSError as error:
            if wanted or error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False  # it holds what the scan has skipped, or what has been told as a failure
        return True

    def _put(self, name: str, present: Entry | None, wanted: Entry) -> None:
        folder, temporary = self._cursor.fd, self._cursor.temporary
        try:
            self._make(temporary, folder, wanted)
            self._check_unchanged(name, present)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            atomic.remove(folder, temporary)
            raise

    def _make(self, name: str, folder: int, wanted: Entry) -> None:
        """The mode comes after the owner, a change of which clears the set-id bits."""
        if wanted.is_file:
            fd = os.open(name, _NEW_FILE, 0o600, dir_fd=folder)
            try:
                for chunk in self._store.chunks(wanted.content):
                    write_all(fd, chunk)
                    self._bytes += len(chunk)
                    self._progress(self._entries, self._bytes)
                _set_owner_and_time(name, folder, wanted)
                is_theirs = os.fstat(fd).st_uid == wanted.uid
                os.fchmod(fd, wanted.mode & (0o7777 if is_theirs else 0o1777))
            finally:
                os.close(fd)
        elif wanted.is_link:
            os.symlink(self._store.read(wanted.content), name, dir_fd=folder)
            _set_owner_and_time(name, folder, wanted)
        else:
            if stat.S_ISFIFO(wanted.mode):
                os.mkfifo(name, 0o600, dir_fd=folder)
            else:
                os.mknod(name, stat.S_IFMT(wanted.mode) | 0o600, wanted.size, dir_fd=folder)
            _set_owner_and_time(name, folder, wanted)
            set_mode(name, stat.S_IMODE(wanted.mode), folder)

    def _check_unchanged(self, name: str, present: Entry | None) -> None:
        """Not by the change time, which we move ourselves when we remove a file's other name."""
        try:
            found = os.lstat(name, dir_fd=self._cursor.fd)
        except FileNotFoundError:
            return
        if (
            present is None
            or found.st_mode != present.mode
            or (present.is_file and found.st_size != present.size)
            or manifest.storable_time(found.st_mtime_ns) != present.mtime
        ):
            raise OSError(errno.EBUSY, "it was changed a moment ago")


def _set_owner_and_time(name: str, folder: int, wanted: Entry) -> None:
    """As far as we may: only root gives files away, and only an owner sets times."""
    found = os.lstat(name, dir_fd=folder)
    try:
        os.utime(name, ns=(time.time_ns(), wanted.mtime), dir_fd=folder, follow_symlinks=False)
        if (found.st_uid, found.st_gid) != (wanted.uid, wanted.gid):
            os.chown(name, wanted.uid, wanted.gid, dir_fd=folder, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL):  # EINVAL: an id that has no mapping
            raise
