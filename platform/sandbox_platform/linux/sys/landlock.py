"""Landlock's three calls."""

from __future__ import annotations

import errno
import os
import stat
import struct
import sys

from sandbox_platform.linux.sys import libc, seccomp

assert sys.platform == "linux"

EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER = 1, 2, 4, 8
MAKE_AND_REMOVE = 0x1FF0
REFER, TRUNCATE, CONNECT = 1 << 13, 1 << 14, 1 << 16
ABSTRACT_SOCKETS, SIGNALS = 1, 2  # scopes

# The first version of the interface that has each.
WITH_REFER, WITH_TRUNCATE, WITH_SCOPES, WITH_CONNECT = 2, 3, 6, 9

_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | CONNECT
_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1


def version() -> int:
    """The version of Landlock's interface. 0 if the kernel has no Landlock, or it is turned off."""
    try:
        return libc.syscall(_CREATE, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def is_turned_off() -> bool:
    """Whether the kernel has Landlock, and was booted without it."""
    try:
        libc.syscall(_CREATE, 0, 0, _ASK_VERSION)
    except OSError as error:
        return error.errno == errno.EOPNOTSUPP
    return False


class Ruleset:
    """A Landlock ruleset. Of the `handled` rights, only those granted remain."""

    def __init__(self, handled: int, scopes: int) -> None:
        self._handled = handled
        self._grants: dict[str, int] = {}
        attributes = struct.pack("3Q", handled, 0, scopes)
        self._fd = libc.syscall(_CREATE, attributes, len(attributes), 0)

    def grant(self, path: str, rights: int) -> None:
        """Grant rights for all beneath `path`.

        What cannot be opened, or is a link, gets nothing.
        """
        self._grants[path] = self._grants.get(path, 0) | rights

    def grant_open(self, fd: int, rights: int) -> None:
        mode = os.fstat(fd).st_mode
        rights &= self._handled if stat.S_ISDIR(mode) else self._handled & _FOR_FILES
        if rights and not stat.S_ISLNK(mode):
            try:
                libc.syscall(_ADD_RULE, self._fd, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
            except OSError:
                pass  # a pipe or the like, which Landlock leaves alone

    def enforce(self) -> None:
        for path, rights in self._grants.items():
            try:
                fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            except OSError:
                continue
            self.grant_open(fd, rights)
            os.close(fd)
        seccomp.forbid_new_privileges()
        libc.syscall(_RESTRICT, self._fd, 0)
        os.close(self._fd)
