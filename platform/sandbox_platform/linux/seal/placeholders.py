"""Keeping a --protect path from being made. A mount needs something to lie on.

So for the length of the run there is a link that leads nowhere, which programs take for a missing
file. In a git work tree it is a socket instead, which git passes over, with such a link mounted
on it. A path given with a slash at its end gets an empty folder.

Runs share them: each holds a lock on the folder above, and the last to end removes them all.
"""

from __future__ import annotations

import fcntl
import os
import stat
import time

from sandbox_platform.linux.seal import mountapi
from sandbox_platform.linux.seal.account import Account
from sandbox_platform.pathrules import (
    NOWHERE,
    PLACEHOLDER_FOLDER,
    PLACEHOLDER_SOCKET,
    is_placeholder,
    parents,
)

_LOCK_TRIES = 50


class Placeholders:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._links: set[str] = set()
        self._locks: dict[str, int] = {}
        self._made: list[tuple[int, str]] = []  # folders on the way, which the run may use

    def hold(self, path: str, is_folder: bool) -> None:
        """Raises `OSError`."""
        fd, name = self._lock(os.path.dirname(path)), os.path.basename(path)
        try:
            if is_folder:
                self._account.make_folder(name, stat.S_IMODE(PLACEHOLDER_FOLDER), within=fd)
            elif _is_in_work_tree(path):
                os.mknod(name, PLACEHOLDER_SOCKET, dir_fd=fd)
            else:
                os.symlink(NOWHERE, name, dir_fd=fd)
        except FileExistsError:
            if not is_placeholder(name, fd):
                raise
        if not os.path.isdir(path):
            self._links.add(path)

    def mount(self, spare_folder: str) -> None:
        for number, path in enumerate(self._links):
            source = f"{spare_folder}/absent{number}"
            if path.endswith((".yml", ".yaml")):
                # Python's ConfigArgParse, as in aider, opens whatever name it can list.
                with open(source, "xb") as file:
                    file.write(b"{}\n")
                os.chmod(source, 0o444)
            else:
                os.symlink(NOWHERE, source)
            mountapi.attach(mountapi.copy(source, mountapi.READ_ONLY), path)

    def release(self) -> None:
        for fd in self._locks.values():
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with os.scandir(fd) as entries:
                    names = [entry.name for entry in entries if not entry.is_file()]
            except OSError:
                continue  # another run still needs them
            for name in names:
                if is_placeholder(name, fd):
                    _remove(name, fd)
        while self._made:
            fd, name = self._made.pop()
            _remove(name, fd, folder_only=True)
        while self._locks:
            os.close(self._locks.popitem()[1])

    def _lock(self, folder: str) -> int:
        if folder not in self._locks:
            if not os.path.lexists(folder):
                fd, name = self._lock(os.path.dirname(folder)), os.path.basename(folder)
                self._account.make_folder(name, 0o750, within=fd)
                self._made.append((fd, name))
            self._locks[folder] = _open_locked(folder)
        return self._locks[folder]


def _remove(name: str, folder: int, folder_only: bool = False) -> None:
    try:
        is_folder = folder_only or stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)
    except OSError:
        pass  # it has come into use


def _is_in_work_tree(path: str) -> bool:
    return "/.git/" not in path and any(os.path.lexists(f"{top}/.git") for top in parents(path))


def _open_locked(folder: str) -> int:
    place = mountapi.locate(folder)
    try:
        fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=place)
    finally:
        os.close(place)
    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            time.sleep(0.002)  # another run is clearing up
        else:
            return fd
    os.close(fd)
    raise OSError(0, "it stays locked")
