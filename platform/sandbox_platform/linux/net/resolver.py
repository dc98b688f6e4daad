"""Keeping name lookups inside the run.

The C library does not only use DNS: it also asks daemons, which would look a name up outside.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection

from sandbox_platform.linux.sys import libc

assert sys.platform == "linux"

DAEMON_FOLDERS = (
    "/run/nscd",
    "/var/run/nscd",
    "/run/systemd/resolve",
    "/run/avahi-daemon",
    "/run/dbus",  # resolved and Avahi answer on the system bus too
    "/run/samba/winbindd",
)

_WORKBENCH = "/proc"  # a folder that is sure to exist, and that we can do without for a moment
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MNT_DETACH = 1, 32, 4096, 2
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT = 428, 429
_AT_FDCWD, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = -100, 1, 4


def daemon_folders(allowed_sockets: Collection[str]) -> list[str]:
    """The real paths of the resolver daemons' folders, but for those with an allowed socket."""
    spared = {os.path.dirname(os.path.realpath(path)) for path in allowed_sockets}
    return sorted(set(map(os.path.realpath, DAEMON_FOLDERS)) - spared)


def replace(folders: Collection[str]) -> None:
    """In the run's mount namespace: put our files in /etc, and cover these folders."""
    files = {path: text for path, text in _files().items() if os.path.lexists(path)}
    covered = list(filter(os.path.isdir, folders))
    libc.call("mount", b"tmpfs", _WORKBENCH.encode(), b"tmpfs", 0, b"size=1m")
    try:
        sources = {path: _write(os.path.basename(path), text) for path, text in files.items()}
        os.mkdir(empty := f"{_WORKBENCH}/empty")
        os.chmod(empty, 0o755)
        libc.call("mount", None, _WORKBENCH.encode(), None, _MS_REMOUNT | _MS_RDONLY, None)
        for target, source in (sources | dict.fromkeys(covered, empty)).items():
            _mount_over(target, source)
    finally:
        libc.call("umount2", _WORKBENCH.encode(), _MNT_DETACH)


def _files() -> dict[str, bytes]:
    name = os.fsencode(os.uname().nodename)
    files = {
        "/etc/resolv.conf": b"nameserver 127.0.0.1\nsearch .\n",
        # The host's own entries would lead an allowed name past its stand-in.
        "/etc/hosts": b"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 %b\n" % name,
    }
    try:
        with open("/etc/nsswitch.conf", "rb") as file:
            others = [line for line in file if not line.lstrip().startswith(b"hosts")]
    except OSError:
        return files  # without that file, the C library uses these two sources anyway
    return files | {"/etc/nsswitch.conf": b"hosts: files dns\n" + b"".join(others)}


def _write(name: str, text: bytes) -> str:
    with open(path := f"{_WORKBENCH}/{name}", "wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
    return path


def _mount_over(target: str, source: str) -> None:
    """Bind `source` over `target`.

    Unlike mount(2), this covers a symlink itself: resolv.conf often points into /run.
    """
    try:
        flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
        tree = libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(source), flags)
        try:
            place = (_AT_FDCWD, os.fsencode(target))
            libc.syscall(_SYS_MOVE_MOUNT, tree, b"", *place, _MOVE_MOUNT_F_EMPTY_PATH)
        finally:
            os.close(tree)
    except OSError as error:
        raise OSError(error.errno, f"cannot mount over {target}: {error.strerror}") from None
