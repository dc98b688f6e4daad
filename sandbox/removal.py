"""Removing a tree that a run has made, of any depth and with any modes.

`shutil.rmtree` recurses, and keeps a descriptor open for each level. This keeps one in all. It
follows no link and enters no mount.
"""

from __future__ import annotations

import errno
import os
import stat
import time

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _OutOfTime(Exception):
    pass


def remove_tree(
    path: str, seconds: float | None = None, within: int | None = None
) -> OSError | None:
    """Returns the first failure, if anything stays. Raises `TimeoutError` after `seconds`."""
    removal = _Removal(float("inf") if seconds is None else time.monotonic() + seconds)
    try:
        if removal.needs_emptying(path, within):
            removal.empty(path, within)
            os.rmdir(path, dir_fd=within)
            return None
    except _OutOfTime:
        raise TimeoutError from None
    except OSError as error:
        return removal.failure or error
    return removal.failure


class _Removal:
    """One walk that removes a tree, deepest first."""

    def __init__(self, give_up: float) -> None:
        self._give_up = give_up
        self.failure: OSError | None = None

    def needs_emptying(self, name: str, folder: int | None) -> bool:
        """Remove it, unless it is a folder with something in it."""
        if time.monotonic() > self._give_up:
            raise _OutOfTime
        try:
            mode = os.lstat(name, dir_fd=folder).st_mode
            # A mount point answers EBUSY here, and so is never entered.
            (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return True
            if error.errno != errno.ENOENT:
                self.failure = self.failure or error
        return False

    def empty(self, path: str, within: int | None) -> None:
        """Raises `OSError` if it loses its way."""
        self._fd = _enter(path, within)
        try:
            # Each level has its name, its identity, and the folders in it that are yet to do.
            levels = [(path, os.fstat(self._fd), self._remove_what_can_be())]
            while levels[-1][2] or len(levels) > 1:
                name, _, waiting = levels[-1]
                if not waiting:
                    levels.pop()
                    self._move_to(os.open("..", _FOLDER, dir_fd=self._fd))
                    if not os.path.samestat(os.fstat(self._fd), levels[-1][1]):
                        raise OSError(errno.EBUSY, "it is being moved about")
                    self.needs_emptying(name, self._fd)
                elif self._descend(name := waiting.pop()):
                    levels.append((name, os.fstat(self._fd), self._remove_what_can_be()))
        finally:
            os.close(self._fd)

    def _descend(self, name: str) -> bool:
        try:
            self._move_to(_enter(name, self._fd))
        except OSError as error:
            self.failure = self.failure or error
            return False
        return True

    def _move_to(self, fd: int) -> None:
        os.close(self._fd)
        self._fd = fd

    def _remove_what_can_be(self) -> list[str]:
        return [name for name in os.listdir(self._fd) if self.needs_emptying(name, self._fd)]


def _enter(name: str, folder: int | None) -> int:
    """Some tools, Go for one, leave folders read-only."""
    try:
        fd = os.open(name, _FOLDER, dir_fd=folder)
    except PermissionError:
        if os.geteuid() == 0:
            raise  # chmod follows links, which root must not
        os.chmod(name, 0o700, dir_fd=folder)
        fd = os.open(name, _FOLDER, dir_fd=folder)
    try:
        if ~os.fstat(fd).st_mode & 0o700:
            os.fchmod(fd, 0o700)
    except OSError:
        pass  # another user's: what is in it may still go
    return fd
