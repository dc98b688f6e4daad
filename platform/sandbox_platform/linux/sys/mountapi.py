"""What a seal's steps build a tree of files from. Each call raises `OSError`.

    mounts   `bind`, `Tree`, `mount_tmpfs`, `mount_proc`, `mount_terminals`, `mount_overlay`,
             `change`, `unmount`, `replace_root`
    files    `make_folder`, `make_file`, `make_device`, `make_mount_point`, and `os.symlink`

Paths are real. Mounts go by descriptor where the kernel allows it (Linux 5.12).
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import sys
from collections.abc import Sequence

from sandbox_platform.linux.sys import libc

assert sys.platform == "linux"

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8  # the same for mount(2) and mount_setattr(2)
PRIVATE, FOLLOWER = 1 << 18, 1 << 19  # propagation

_NO_ATIME, _NO_FOLDER_ATIME, _STRICT_ATIME = 1 << 10, 1 << 11, 1 << 24
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE, _DETACH = 1, 2
_NO_CROSSING = 0x01
_BOTH_BY_DESCRIPTOR = 0x04 | 0x40
_NO_LINKS = struct.pack("3Q", os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, 0x04)


def locate(path: str) -> int:
    """Open a real path. It fails if another run has since put a link in place of a folder."""
    return libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), _NO_LINKS, len(_NO_LINKS))


def open_in_this_mount(path: str) -> int:
    """Open a file to read without waiting, unless the way to it leads into another mount."""
    how = struct.pack("3Q", os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC, 0, _NO_CROSSING)
    return libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), how, len(how))


def copy(path: str, attributes: int = 0, recursive: bool = True) -> int:
    """A detached mount of what is at `path`; of the link itself, if it is one."""
    source = locate(path)
    flags = _CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH
    try:
        tree = libc.syscall(_OPEN_TREE, source, b"", flags | _AT_RECURSIVE * recursive)
    except OSError as error:
        if recursive or error.errno != errno.EINVAL:
            raise
        return copy(path, attributes)  # a user namespace may not uncover what mounts hide
    finally:
        os.close(source)
    if attributes:
        _set_attributes(tree, attributes, 0, 0, recursive=True)
    return tree


class Tree:
    """A bind in two halves, for a source that is out of sight by the time its place is ready."""

    def take(self, source: str, attributes: int = 0, recursive: bool = True) -> None:
        self._fd = copy(source, attributes, recursive)

    def put(self, target: str) -> None:
        attach(self._fd, target)


def bind(source: str, target: str, attributes: int = 0, if_there: bool = False) -> None:
    """Mount `source` on `target`; on the link itself, if it is one."""
    if not if_there or os.access(target, os.F_OK, effective_ids=True, follow_symlinks=False):
        attach(copy(source, attributes), target)


def change(
    path: str, add: int = 0, remove: int = 0, propagation: int = 0, recursive: bool = True
) -> None:
    """Change the attributes of the mount whose root is `path`."""
    target = locate(path)
    try:
        _set_attributes(target, add, remove, propagation, recursive)
    finally:
        os.close(target)


def forbid_programs(tree: int) -> None:
    """In what `copy` gave."""
    _set_attributes(tree, NO_EXEC, 0, 0, recursive=False)


def mount_tmpfs(path: str, options: str, attributes: int = NO_SUID | NO_DEVICES) -> None:
    libc.call("mount", b"sandbox", os.fsencode(path), b"tmpfs", attributes, options.encode())


def mount_overlay(
    layers: Sequence[str], upper: str, work: str, target: str, attributes: int
) -> None:
    """Mount the layers, lowest first, beneath `upper`. It leaves this process in `/`."""
    fds: list[int] = []
    try:
        fds.extend(os.open(each, os.O_PATH | os.O_DIRECTORY) for each in (upper, work, *layers))
        # The options must fit in a page, so each folder is named by its descriptor. Without
        # `volatile`, each unmount would wait until the whole disk is in sync.
        lower = ":".join(map(str, reversed(fds[2:])))
        options = f"lowerdir={lower},upperdir={fds[0]},workdir={fds[1]},userxattr,volatile"
        os.chdir("/proc/self/fd")
        point = os.fsencode(target)
        libc.call("mount", b"overlay", point, b"overlay", attributes, options.encode())
        os.chdir("/")
    finally:
        for fd in fds:
            os.close(fd)


def mount_proc(like: list[str]) -> None:
    """Mount a new /proc, with the access-time options in `like`.

    In a user namespace they have to be those of the host's /proc.
    """
    flags = NO_SUID | NO_DEVICES | NO_EXEC | _NO_FOLDER_ATIME * ("nodiratime" in like)
    if "relatime" not in like:
        flags |= _NO_ATIME if "noatime" in like else _STRICT_ATIME
    libc.call("mount", b"proc", b"/proc", b"proc", flags, 0)


def mount_terminals(path: str) -> None:
    """Mount a new, empty set of pseudo-terminals."""
    options = b"newinstance,ptmxmode=0666,mode=620"
    libc.call("mount", b"devpts", os.fsencode(path), b"devpts", NO_SUID | NO_EXEC, options)


def replace_root(path: str) -> None:
    """Make the mount at `path` the root, and detach the old root with all that is mounted in it."""
    os.chdir(path)
    libc.pivot_root(b".", b".")  # which leaves the old root on top of the new one
    unmount(".")
    os.chdir("/")


def unmount(path: str) -> None:
    libc.call("umount2", os.fsencode(path), _DETACH)


def make_folder(path: str) -> None:
    """One that all may list, unless there is one."""
    if not os.path.isdir(path):
        os.mkdir(path)
        os.chmod(path, 0o755)


def make_file(path: str, content: bytes = b"", mode: int = 0o644) -> None:
    fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
    try:
        os.fchmod(fd, mode)
        while content:
            content = content[os.write(fd, content) :]
    finally:
        os.close(fd)


def make_device(path: str, like: os.stat_result) -> None:
    os.mknod(path, stat.S_IFCHR, like.st_rdev)
    os.chown(path, like.st_uid, like.st_gid)
    os.chmod(path, stat.S_IMODE(like.st_mode))


def make_mount_point(path: str, is_folder: bool) -> None:
    if is_folder:
        make_folder(path)
    else:
        make_file(path)


def attach(tree: int, target: str) -> None:
    """Mount what `copy` gave, and close it."""
    place = locate(target)
    try:
        libc.syscall(_MOVE_MOUNT, tree, b"", place, b"", _BOTH_BY_DESCRIPTOR)
    finally:
        os.close(place)
        os.close(tree)


def _set_attributes(fd: int, add: int, remove: int, propagation: int, recursive: bool) -> None:
    attributes = struct.pack("4Q", add, remove, propagation, 0)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE * recursive
    libc.syscall(_MOUNT_SETATTR, fd, b"", flags, attributes, len(attributes))
