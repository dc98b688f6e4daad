"""The user whom the command runs as: their home folder, and making files that are theirs."""

from __future__ import annotations

import errno
import os
import pwd
from collections.abc import Mapping

from sandbox.errors import PolicyError
from sandbox.text import quoted

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class Account:
    def __init__(self, user: str | None, environ: Mapping[str, str]) -> None:
        self._entry = _look_up(user or str(os.geteuid()))
        if user and not self._entry:
            raise PolicyError(f"--user: there is no user {quoted(user)}")
        self.is_caller = not self._entry or self._entry.pw_uid == os.geteuid()
        self.uid = self._entry.pw_uid if self._entry else os.geteuid()
        self.listed_home = self._entry.pw_dir if self._entry else ""
        callers = "" if user else environ.get("HOME", "")
        self.home = callers if os.path.isabs(callers) else self.listed_home

    def absolute(self, path: str, cwd: str) -> str:
        """`..` is left in place: after a symbolic link only the kernel knows where it leads."""
        first, slash, rest = path.partition("/")
        if first == "~":
            if not self.home:
                raise PolicyError(f"cannot expand {quoted(path)}: set HOME")
            return (self.home.rstrip("/") + slash + rest) or "/"
        if first.startswith("~") and not os.path.lexists(os.path.join(cwd, first)):
            if not (entry := _look_up(first[1:])):
                raise PolicyError(f"cannot expand {quoted(path)}: no user is {quoted(first[1:])}")
            return entry.pw_dir + slash + rest
        if not cwd and not os.path.isabs(path):
            raise PolicyError(f"{quoted(path)} is relative to a folder that has been removed")
        return cwd if path == "." else os.path.join(cwd, path.removeprefix("./") or ".")

    def create(self, path: str, content: str) -> None:
        """A private file, or a folder if `path` ends in a slash. What exists is left alone."""
        folder, name = os.path.split(path)
        try:
            parent = self._open_folder(folder)
            try:
                if name:
                    self._create_file(parent, name, content)
            finally:
                os.close(parent)
        except OSError as error:
            raise PolicyError(
                f"the profile needs {path}, which cannot be made: {error.strerror}; "
                "the run's user needs a home folder that it can write"
            ) from None

    def _open_folder(self, path: str) -> int:
        """With --user, root works among another's links: it adds only to folders of theirs."""
        try:
            fd = os.open(path, _FOLDER)
        except FileNotFoundError:
            above, name = os.path.split(path)
            parent = self._open_folder(above)
            try:
                try:
                    os.mkdir(name, 0o700, dir_fd=parent)
                except FileExistsError:
                    pass  # another run got there first
                fd = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
            finally:
                os.close(parent)
            if not os.listdir(fd):
                self._hand_over(fd)
        if self._entry and not self.is_caller and os.fstat(fd).st_uid != self._entry.pw_uid:
            os.close(fd)
            raise OSError(errno.EACCES, f"{path} does not belong to {self._entry.pw_name}")
        return fd

    def _create_file(self, parent: int, name: str, content: str) -> None:
        try:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        except FileExistsError:
            return
        with open(fd, "w", encoding="utf-8") as file:
            self._hand_over(fd)
            file.write(content)

    def _hand_over(self, fd: int) -> None:
        if self._entry and not self.is_caller:
            os.fchown(fd, self._entry.pw_uid, self._entry.pw_gid)


def _look_up(user: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        return None
