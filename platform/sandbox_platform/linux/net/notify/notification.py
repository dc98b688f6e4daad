"""A seccomp listener. No call is ever told to continue: its memory could have changed by then."""

from __future__ import annotations

import fcntl
import struct
import sys
from typing import NamedTuple

assert sys.platform == "linux"

_RECEIVE, _SEND, _ID_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_ADD_FD_AT_NUMBER = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


class Call(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


class Listener:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def receive(self) -> Call:
        """Raises `FileNotFoundError` if the caller has been interrupted meanwhile."""
        fcntl.ioctl(self.fd, _RECEIVE, buffer := bytearray(_NOTIFICATION.size))
        call, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Call(call, thread, number, tuple(arguments))

    def check(self, call: int) -> None:
        """Raises unless it still waits. Only then was what we read under its pid really its own."""
        fcntl.ioctl(self.fd, _ID_VALID, struct.pack("Q", call))

    def answer(self, call: int, value: int = 0, error: int = 0) -> None:
        try:
            fcntl.ioctl(self.fd, _SEND, struct.pack("QqiI", call, value, -error, 0))
        except OSError:
            pass  # it has died, or been answered

    def give(self, call: int, fd: int, flags: int, number: int | None = None) -> int:
        """Copy `fd` into the caller: in place of `number`, or else to a free one."""
        how = 0 if number is None else _ADD_FD_AT_NUMBER
        request = bytearray(struct.pack("QIIII", call, how, fd, number or 0, flags))
        return int(fcntl.ioctl(self.fd, _ADD_FD, request))
