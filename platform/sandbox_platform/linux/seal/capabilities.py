"""What is left of root's powers under a seal."""

from __future__ import annotations

import ctypes
import struct

from sandbox_platform.linux.sys import libc

_CHOWN, _DAC_OVERRIDE, _FOWNER, _FSETID, _KILL, _SETGID, _SETUID = 0, 1, 3, 4, 5, 6, 7
_NET_BIND_SERVICE, _SYS_CHROOT, _AUDIT_WRITE = 10, 18, 29
_SETFCAP = 31  # without it root cannot be root in a user namespace of its own

# Docker's default, less MKNOD, NET_RAW and SETPCAP. It is enough for package managers.
KEPT_BY_ROOT = sum(
    1 << bit
    for bit in (
        *(_CHOWN, _DAC_OVERRIDE, _FOWNER, _FSETID, _KILL, _SETGID, _SETUID),
        *(_NET_BIND_SERVICE, _SYS_CHROOT, _AUDIT_WRITE, _SETFCAP),
    )
)

_PR_CAPBSET_DROP = 24
_VERSION_3 = 0x20080522


def bound(kept: int) -> None:
    """Where this is not allowed, no_new_privs still keeps exec from bringing any back."""
    try:
        for bit in range(64):
            if not kept >> bit & 1:
                libc.prctl(_PR_CAPBSET_DROP, bit)
    except OSError:
        pass  # or past the last one that this kernel knows


def keep_only(kept: int) -> None:
    """`kept` is among the first 32. The ambient set empties along with the inheritable one."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _VERSION_3, 0))
    sets = ctypes.create_string_buffer(24)
    libc.call("capget", header, sets)
    kept &= struct.unpack_from("3I", sets)[1]
    libc.call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
