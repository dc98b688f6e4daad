"""Working on an image's files without running anything in it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from sandbox_platform.linux.sys import libc, mountapi
from sandbox_platform.posix import forking

_CLONE_NEWNS = 0x20000


def mount_privately(layers: Sequence[str], upper: str, work: str, target: str) -> None:
    """For root of a user namespace. The mount ends with this process, whose folder changes."""
    libc.call("unshare", _CLONE_NEWNS)
    forking.allow_many_descriptors()
    inert = mountapi.NO_SUID | mountapi.NO_DEVICES | mountapi.NO_EXEC
    mountapi.mount_overlay(layers, upper, work, target, inert)


def write_to_disk(folder: str) -> None:
    """All of that folder's file system: one wait, where `fsync` would take one for each file."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        libc.waiting_call("syncfs", fd)
    finally:
        os.close(fd)
