"""Classic BPF on a socket, by which the kernel chooses the packets that it gets."""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Sequence

from sandbox_platform.linux.sys import libc

assert sys.platform == "linux"

Program = Sequence[tuple[int, int, int, int]]  # operation, jump if true, jump if false, value

_SO_ATTACH_FILTER, _SO_LOCK_FILTER = 26, 44


def attach(target: socket.socket, program: Program) -> None:
    """For good: no holder of the socket can take it off."""
    code = b"".join(struct.pack("HBBI", *step) for step in program)
    target.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, libc.filter_program(code))
    target.setsockopt(socket.SOL_SOCKET, _SO_LOCK_FILTER, 1)
