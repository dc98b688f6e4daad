"""Which devices a run may use."""

from __future__ import annotations

import os
from collections.abc import Iterator

_PLAIN = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_ACCELERATORS = ("dri", "kfd", "dxg", "accel", "kvm")
_FIRST_USER_NAMESPACE = 0xEFFFFFFD


def usual() -> list[str]:
    return [
        f"/dev/{name}"
        for name in os.listdir("/dev")
        if name in _PLAIN or name in _ACCELERATORS or name.startswith("nvidia")
    ]


def can_be_made() -> bool:
    """Not in a user namespace, even by its root."""
    return os.stat("/proc/self/ns/user").st_ino == _FIRST_USER_NAMESPACE


def disks(uid: int) -> Iterator[str]:
    """The block devices that this user might open, and so read or write any file through."""
    # Root cannot ask on another's behalf, and so counts them all.
    mode = os.R_OK if uid == os.geteuid() else os.F_OK
    try:
        names = os.listdir("/sys/class/block")
    except OSError:
        return
    for name in names:
        if os.access(path := f"/dev/{name.replace('!', '/')}", mode):
            yield path
