"""Inherited descriptors, which still lead to the host's mounts rather than the run's.

From a folder, `..` would reach every file. A file that was opened for reading could be opened
again for writing, through /proc/self/fd. So both are replaced, in init.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys

from sandbox_platform.contract import Refused
from sandbox_platform.contract.causes import shortage_advice
from sandbox_platform.linux.sys import mountapi
from sandbox_platform.posix.pathrules import WRITE, FileRules

assert sys.platform == "linux"


def make_files_read_only(fds: dict[int, int], files: FileRules) -> None:
    """Before the rules are mounted, since they may hide the file."""
    for number, fd in fds.items():
        found = os.fstat(fd)
        is_named_file = stat.S_ISREG(found.st_mode) and found.st_nlink
        if not is_named_file or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
            continue
        path = os.readlink(f"/proc/self/fd/{fd}")
        if files.access(path) != WRITE and (found.st_uid == os.geteuid() or _is_writable(fd)):
            try:
                tree = mountapi.copy(path, mountapi.READ_ONLY)
                _replace(fd, f"/proc/self/fd/{tree}")
                os.close(tree)
            except OSError as error:
                raise _refusal(number, path, error, "pass it through a pipe") from None


def reopen_folders(fds: dict[int, int]) -> None:
    """After the rules are mounted."""
    for number, fd in fds.items():
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            path = os.readlink(f"/proc/self/fd/{fd}")
            try:
                _replace(fd, path)
            except OSError as error:
                raise _refusal(number, path, error, f"close it with {number}<&-") from None


def _is_writable(fd: int) -> bool:
    return os.access(f"/proc/self/fd/{fd}", os.W_OK)


def _replace(fd: int, path: str) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_PATH | os.O_NONBLOCK)
    fresh = os.open(path, flags)
    try:
        if not os.path.samestat(os.fstat(fd), os.fstat(fresh)):
            raise OSError(0, "the run sees something else there")
        if not flags & os.O_PATH:
            os.lseek(fresh, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(fresh, fd, inheritable=False)
    finally:
        os.close(fresh)


def _refusal(number: int, path: str, error: OSError, way_out: str) -> Refused:
    return Refused(
        f"descriptor {number}, open on {path}, would lead round the seal "
        f"({error.strerror}); {shortage_advice(error.errno) or way_out}"
    )
