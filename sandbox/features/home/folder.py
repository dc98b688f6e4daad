"""Reading and changing a private home from outside the seal.

A run may have planted anything there, and another may be at work. So every step starts from an
open folder, and none follows a link.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from sandbox import atomic
from sandbox.removal import remove_tree
from sandbox_platform.posix.pathrules import follow, is_within

LARGEST_FILE = 16 << 20
NEVER_READ = (".credentials.json", "oauth_creds.json")  # Anthropic's and Google's terms forbid it
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ON_THE_WAY = FOLDER | getattr(os, "O_PATH", 0)  # /home need not be readable


class HomeFolder:
    """An open home. Paths are relative to it, and every method may raise `OSError`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @staticmethod
    @contextmanager
    def at(path: str) -> Iterator[HomeFolder]:
        """Any other folder in which no link is to be followed."""
        fd = os.open(path, FOLDER)
        try:
            yield HomeFolder(fd)
        finally:
            os.close(fd)

    @contextmanager
    def opened(self, path: str, makes: bool = False) -> Iterator[int]:
        """A folder. With `makes`, whatever is in the way of it is replaced."""
        fd = os.dup(self._fd)
        try:
            for name in filter(None, path.split("/")):
                if name == "..":
                    raise OSError(errno.EINVAL, "it leads out of the home", path)
                above, fd = fd, _enter(name, fd) if makes else os.open(name, FOLDER, dir_fd=fd)
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def read(self, path: str) -> bytes | None:
        """None unless it is a regular file of a sensible size."""
        try:
            with self.opened(os.path.dirname(path)) as folder:
                return read_file(os.path.basename(path), os.O_NOFOLLOW, folder)
        except OSError:
            return None

    def write(self, path: str, data: bytes, mode: int = 0o600) -> None:
        if self.read(path) == data:
            return
        with self.opened(os.path.dirname(path), makes=True) as folder:
            try:
                atomic.write(folder, name := os.path.basename(path), data, mode)
            except IsADirectoryError:
                remove_tree(name, within=folder)
                atomic.write(folder, name, data, mode)

    def link(self, path: str, target: str) -> bool:
        """Returns False if the run has put something of its own there, which stays."""
        with self.opened(os.path.dirname(path), makes=True) as folder:
            found = _link_target(name := os.path.basename(path), folder)
            if found == target:
                return True
            try:
                if found is not None:
                    os.unlink(name, dir_fd=folder)
                elif os.access(name, os.F_OK, dir_fd=folder):
                    _remove_empty_folders(name, folder)
            except OSError:
                return False
            os.symlink(target, name, dir_fd=folder)
            return True

    def has_files(self, path: str, but: Container[str]) -> bool:
        """Whether it is a folder with anything in it but folders and these paths."""
        try:
            with self.opened(path) as top:
                for below, folders, files, fd in os.fwalk(dir_fd=top):
                    links = (name for name in folders if _link_target(name, fd) is not None)
                    if any(f"{path}{below[1:]}/{name}" not in but for name in (*files, *links)):
                        return True
        except RecursionError:
            return True
        except OSError:
            pass
        return False

    def remove(self, path: str, if_link_to: str | None = None) -> None:
        """Remove a file or a link, if it can be done."""
        try:
            with self.opened(os.path.dirname(path)) as folder:
                name = os.path.basename(path)
                if if_link_to is None or _link_target(name, folder) == if_link_to:
                    os.unlink(name, dir_fd=folder)
        except OSError:
            pass


def read_file(path: str, flags: int = 0, folder: int | None = None) -> bytes | None:
    """None unless it is a regular file of a sensible size."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=folder)
    except OSError:
        return None
    try:
        found = os.fstat(fd)
        is_fit = stat.S_ISREG(found.st_mode) and found.st_size <= LARGEST_FILE
        return os.read(fd, found.st_size + 1) if is_fit else None
    finally:
        os.close(fd)


def read_users_file(path: str, writable: Sequence[str]) -> bytes | None:
    """A file outside the private home. None if a run could have chosen where its name leads."""
    real, links = follow(path)
    if any(is_within(link, place) for link in links for place in writable):
        return None
    return read_real_file(real)


def read_text_within(path: str, top: str) -> str:
    """Empty if it leads out of that real folder, as by a link that a run has made."""
    real = "" if "\0" in path else os.path.realpath(path)
    data = read_real_file(real) if real and is_within(real, top) else None
    return (data or b"").decode("utf-8-sig", "replace")


def read_real_file(path: str) -> bytes | None:
    """As `read_file`, of a real path. None if a part of that has since become a link."""
    try:
        with real_folder(os.path.dirname(path)) as folder:
            return read_file(os.path.basename(path), os.O_NOFOLLOW, folder)
    except OSError:
        return None


@contextmanager
def real_folder(path: str) -> Iterator[int]:
    """Open it without following a link. Raises `OSError`."""
    fd = os.open("/", _ON_THE_WAY)
    try:
        for name in filter(None, path.split("/")):
            above, fd = fd, os.open(name, _ON_THE_WAY, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


def _enter(name: str, above: int) -> int:
    try:
        fd = os.open(name, FOLDER, dir_fd=above)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            raise
        remove_tree(name, within=above)
        os.mkdir(name, 0o700, dir_fd=above)
        return os.open(name, FOLDER, dir_fd=above)
    if ~os.fstat(fd).st_mode & 0o700:
        os.fchmod(fd, 0o700)
    return fd


def _remove_empty_folders(top: str, above: int) -> None:
    """Raises `OSError` if there is anything else. Links to deeper paths leave such folders."""
    try:
        for _, folders, _, fd in os.fwalk(top, topdown=False, dir_fd=above):
            for name in folders:
                os.rmdir(name, dir_fd=fd)
    except RecursionError:
        pass
    os.rmdir(top, dir_fd=above)


def _link_target(name: str, folder: int) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None
