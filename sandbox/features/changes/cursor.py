"""A place in a real folder, reached through no link, at any depth and despite any modes.

It keeps one descriptor in all. A folder or file of our own that shuts us out is opened up for a
moment. That, and each temporary file, is first written to a journal; so what a kill leaves is
tidied by the next cursor in that folder, and never taken for someone's edit.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple, Self

from sandbox import atomic
from sandbox.errors import SandboxError
from sandbox.features.changes.store import Store, write_all
from sandbox_platform import host
from sandbox_platform.posix import swapping

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # it may have become a FIFO

is_temporary = re.compile(r"\.sandbox-[0-9a-f]{16}\.(?:tmp|out)\Z").match


class _Level:
    """A folder that has been entered."""

    def __init__(self, name: str, found: os.stat_result, mode_to_restore: int | None) -> None:
        self.name = name
        self.found = found  # after it was opened up
        self.mode_to_restore = mode_to_restore
        self.is_writable = False


class _Note(NamedTuple):
    """A line of a journal: a temporary file to remove, or else a mode to put back.

    With `known`, it is of what a swap took from the name `origin`, which may be someone's work.
    """

    names: list[str]  # the way from the folder above the top
    passing_mode: int | None = None
    lasting_mode: int = 0
    origin: str = ""
    known: Collection[str] = ()  # the digests, in hex, of the contents that may be dropped
    folder: int = 0  # the inode of a temporary file's folder, which someone may move


class Cursor:
    """For `with`. It starts in the folder above `top`, a real path whose last part is `name`."""

    def __init__(self, store: Store, top: str) -> None:
        above, self.name = os.path.split(top)
        self.top = top
        self._journals = f"{store.path}/journals"
        self._prefix = sha256(os.fsencode(top)).hexdigest()[:16]
        token = os.urandom(8).hex()
        self._journal_path = f"{self._journals}/{self._prefix}-{token}"
        self._journal: int | None = None
        self.temporary = f".sandbox-{token}.tmp"  # a name for use after `make_writable`
        self.outgoing = f".sandbox-{token}.out"  # a name for use within `swapping`
        self._levels: list[_Level] = []
        self._above = self.fd = _open_without_links(above)

    def __enter__(self) -> Self:
        try:
            for name in os.listdir(self._journals):
                if name.startswith(self._prefix):
                    self._tidy_after(f"{self._journals}/{name}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._leave_all()
            if self._journal is not None:
                os.unlink(self._journal_path)
        finally:
            for fd in {self.fd, self._above, self._journal}:
                if fd is not None:
                    os.close(fd)

    def enter(self, name: str) -> None:
        """Raises `OSError`, and has then not moved."""
        found = os.lstat(name, dir_fd=self.fd)
        mode = self._open_up(name, found, 0o500) if stat.S_ISDIR(found.st_mode) else None
        fd = os.open(name, _FOLDER, dir_fd=self.fd)
        try:
            found = os.lstat(".", dir_fd=fd)  # one that can only be listed has no way back
        except OSError:
            os.close(fd)
            raise
        self._move_to(fd)
        self._levels.append(_Level(name, found, mode))

    def make_and_enter(self, name: str, mode: int, may_exist: bool = False) -> None:
        """The new folder gets its mode when it is left."""
        self._note(_Note(self._way_to(name), 0o700, mode))
        try:
            os.mkdir(name, 0o700, dir_fd=self.fd)
        except FileExistsError:
            if not may_exist:
                raise
        self.enter(name)
        self._levels[-1].mode_to_restore = mode

    def leave(self, mode: int | None = None) -> None:
        """Go up, and give the folder that mode, or else the one that it had."""
        level, fd = self._levels[-1], self.fd
        if len(self._levels) == 1:
            self.fd = self._above
        else:
            self.fd = os.open("..", _FOLDER, dir_fd=fd)
        self._levels.pop()
        try:
            if self._levels and not os.path.samestat(os.fstat(self.fd), self._levels[-1].found):
                self._levels.clear()
                raise SandboxError(f"folders in {self.top} are being moved about; try again")
            if (mode := level.mode_to_restore if mode is None else mode) is not None:
                os.fchmod(fd, mode)
        finally:
            os.close(fd)

    def make_writable(self) -> None:
        """Before anything in the present folder is made or removed."""
        level = self._levels[-1] if self._levels else None
        if level and level.is_writable:
            return
        self._note(_Note(self._way_to(self.temporary), folder=os.fstat(self.fd).st_ino))
        if level:
            level.is_writable = True
            if _shuts_us_out(level.found, 0o700):
                if (mode := level.mode_to_restore) is None:
                    mode = level.mode_to_restore = stat.S_IMODE(level.found.st_mode)
                self._note(_Note(self._way_to(), mode | 0o700, mode))
                os.fchmod(self.fd, mode | 0o700)

    @contextmanager
    def swapping(self, name: str, known: Collection[bytes]) -> Iterator[None]:
        """What lies at `outgoing` afterwards is dropped if it is `known`, and else keeps a name."""
        digests = [each.hex() for each in known]
        way, folder = self._way_to(self.outgoing), os.fstat(self.fd).st_ino
        self._note(_Note(way, origin=name, known=digests, folder=folder))
        try:
            yield
        finally:
            self._drop_or_keep(self.outgoing, name, digests)

    def digest_of(self, name: str) -> bytes | None:
        """As a scan would have it. None for a folder."""
        found = os.lstat(name, dir_fd=self.fd)
        if stat.S_ISLNK(found.st_mode):
            return sha256(os.readlink(os.fsencode(name), dir_fd=self.fd)).digest()
        if not stat.S_ISREG(found.st_mode):
            return None if stat.S_ISDIR(found.st_mode) else sha256().digest()
        with open(self.open_file(name, found), "rb", buffering=0) as file:
            digest = sha256()
            while chunk := file.read(1 << 16):
                digest.update(chunk)
            return digest.digest()

    def _drop_or_keep(self, name: str, origin: str, known: Collection[str]) -> None:
        try:
            digest = self.digest_of(name)
        except FileNotFoundError:
            return
        if digest and digest.hex() in known:
            os.unlink(name, dir_fd=self.fd)
            return
        try:
            swapping.rename_to_new(self.fd, name, origin)
        except FileExistsError:
            swapping.rename_to_new(self.fd, name, f"{origin[:50]}.kept-{os.urandom(4).hex()}")

    def open_file(self, name: str, found: os.stat_result) -> int:
        """To read it."""
        mode = None if found.st_mode & 0o400 else self._open_up(name, found, 0o400)
        fd = os.open(name, _FILE, dir_fd=self.fd)
        if mode is not None:
            os.fchmod(fd, mode)
        return fd

    @contextmanager
    def opened_up(self, name: str, found: os.stat_result, rights: int) -> Iterator[None]:
        """For a file's attributes, which take these rights even of an open file."""
        mode = self._open_up(name, found, rights)
        try:
            yield
        finally:
            if mode is not None:
                set_mode(name, mode, self.fd)

    def _open_up(self, name: str, found: os.stat_result, rights: int) -> int | None:
        """Returns the mode to put back, if it was changed."""
        if not _shuts_us_out(found, rights):
            return None
        mode = stat.S_IMODE(found.st_mode)
        self._note(_Note(self._way_to(name), mode | rights, mode))
        set_mode(name, mode | rights, self.fd)
        return mode

    def _move_to(self, fd: int) -> None:
        if self.fd != self._above:
            os.close(self.fd)
        self.fd = fd

    def _leave_all(self) -> None:
        while self._levels:
            self.leave()

    def _way_to(self, *name: str) -> list[str]:
        return [*(level.name for level in self._levels), *name]

    def _note(self, note: _Note) -> None:
        while self._journal is None:
            self._journal = os.open(self._journal_path, os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._journal, fcntl.LOCK_EX)
            if not os.fstat(self._journal).st_nlink:  # another has tidied it before we locked it
                os.close(self._journal)
                self._journal = None
        # The newline comes first, to end a line that a full disk has cut short.
        write_all(self._journal, b"\n" + json.dumps(note).encode())

    def _tidy_after(self, journal: str) -> None:
        try:
            with open(journal, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # All swaps use one name, so the last one's note is about what lies there.
                moved: dict[str, _Note] = {}
                for line in reversed(file.readlines()):
                    with suppress(ValueError, TypeError):  # it was cut short
                        note = _Note(*json.loads(line))
                        if not self._tidy(note) and note.folder:
                            moved.setdefault(note.names[-1], note)
                for way in self._ways_to(moved):
                    self._tidy(moved[way[-1]]._replace(names=way))
                if os.fstat(file.fileno()).st_nlink:  # or the name may be a new journal's
                    os.unlink(journal)
        except (BlockingIOError, FileNotFoundError):
            pass  # its writer lives, or has just finished

    def _ways_to(self, names: Collection[str]) -> list[list[str]]:
        """Wherever beneath the top they are by now."""
        found, pending = [], [list[str]()] if names else []
        while pending:
            way = pending.pop()
            with suppress(OSError), os.scandir("/".join([self.top, *way])) as entries:
                for entry in entries:
                    if entry.name in names:
                        found.append([self.name, *way, entry.name])
                    elif entry.is_dir(follow_symlinks=False):
                        pending.append([*way, entry.name])
        return found

    def _tidy(self, note: _Note) -> bool:
        """Returns whether the note's folder was still in its place."""
        names, passing_mode, lasting_mode, origin, known, folder = note
        is_in_place = False
        try:
            if ".." in names or "/" in "".join([*names, origin]):
                return True
            for name in names[:-1]:
                self.enter(name)
            is_in_place = os.fstat(self.fd).st_ino == folder
            found = os.lstat(names[-1], dir_fd=self.fd)
            if origin:
                self.make_writable()
                self._drop_or_keep(names[-1], origin, known)
            elif passing_mode is None:
                self.make_writable()
                atomic.remove(self.fd, names[-1])
            elif (found.st_mode ^ passing_mode) & 0o777 == 0:
                set_mode(names[-1], lasting_mode, self.fd)
        except (OSError, ValueError, TypeError):
            pass  # it was tidied in time, or never came to be
        finally:
            self._leave_all()
        return is_in_place


def set_mode(name: str, mode: int, folder: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    except (NotImplementedError, ValueError):  # Python's words for "it is a link"
        raise OSError(errno.ELOOP, "its mode cannot be set without following links") from None


def _shuts_us_out(found: os.stat_result, rights: int) -> bool:
    return bool(~found.st_mode & rights) and 0 != found.st_uid == os.geteuid()


def _open_without_links(path: str) -> int:
    fd = os.open("/", host.OPEN_FOLDER)
    for name in filter(None, path.split("/")):
        try:
            inner = os.open(name, host.OPEN_FOLDER | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(fd)
        fd = inner
    return fd
