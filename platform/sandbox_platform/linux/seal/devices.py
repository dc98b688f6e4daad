"""Which devices a run may use."""

from __future__ import annotations

import os

_PLAIN = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_ACCELERATORS = ("dri", "kfd", "dxg", "accel", "kvm")


def usual() -> list[str]:
    return [
        f"/dev/{name}"
        for name in os.listdir("/dev")
        if name in _PLAIN or name in _ACCELERATORS or name.startswith("nvidia")
    ]


def disks(uid: int) -> list[str]:
    """The block devices that this user might open, and so read or write any file through."""
    try:
        paths = [f"/dev/{name.replace('!', '/')}" for name in os.listdir("/sys/class/block")]
    except OSError:
        return []
    # Root cannot ask on another's behalf, and loses nothing by covering them all.
    return [path for path in paths if os.access(path, os.R_OK if uid == os.geteuid() else os.F_OK)]
