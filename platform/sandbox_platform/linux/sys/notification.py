"""Seccomp's notifications: a call that waits for our answer, and the thread that made it."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

from sandbox_platform.linux.sys import seccomp
from sandbox_platform.linux.sys.libc import failure

assert sys.platform == "linux"

AT_FDCWD = -100

_RECEIVE, _SEND, _ID_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_SET_FLAGS, _WAKE_ON_THIS_CPU = 0x40082104, 1
_ADD_FD_AT_NUMBER = _CONTINUE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_PATH_LIMIT = 4096


class Call(NamedTuple):
    id: int
    thread: int
    name: str
    is_native: bool  # or else 32-bit, whose structures are laid out otherwise
    arguments: tuple[int, ...]

    def integer(self, index: int) -> int:
        """An argument that is an `int` in C."""
        return int.from_bytes(self.arguments[index].to_bytes(8)[4:], signed=True)

    def path(self, index: int, folder: int = AT_FDCWD) -> str:
        """The path at that argument, joined to the folder that it starts from. Raises `OSError`."""
        with Memory(self.thread) as memory:
            text = os.fsdecode(memory.text(self.arguments[index]))
        if text.startswith("/"):
            return text
        start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        return os.path.join(os.readlink(f"/proc/{self.thread}/{start}"), text)


class Memory:
    """That of the process which had this thread when it was opened. Raises `OSError`."""

    def __init__(self, thread: int, flags: int = os.O_RDONLY) -> None:
        self._fd = os.open(f"/proc/{thread}/mem", flags)

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *raised: object) -> None:
        os.close(self._fd)

    def read(self, pointer: int, length: int) -> bytes:
        if len(data := self._up_to(pointer, length)) < length:
            raise failure(errno.EFAULT)
        return data

    def text(self, pointer: int) -> bytes:
        text, end, _ = self._up_to(pointer, _PATH_LIMIT).partition(b"\0")
        if not end:
            raise failure(errno.EFAULT)
        return text

    def write(self, pointer: int, data: bytes) -> None:
        with suppress(OSError, OverflowError):
            if not data or os.pwrite(self._fd, data, pointer) == len(data):
                return
        raise failure(errno.EFAULT)

    def _up_to(self, pointer: int, length: int) -> bytes:
        try:
            return os.pread(self._fd, length, pointer) if length else b""
        except (OSError, OverflowError):
            return b""


class Listener:
    """A seccomp listener, which receives the run's calls and answers them."""

    def __init__(self, fd: int, filter_count: int = 0) -> None:
        self.fd = fd
        self.filter_count = filter_count  # of a process that has added none since this one's

    def hand_over_directly(self) -> None:
        """From Linux 6.6, have caller and listener take turns on one CPU, which is quicker."""
        with suppress(OSError):
            fcntl.ioctl(self.fd, _SET_FLAGS, _WAKE_ON_THIS_CPU)

    def receive(self) -> Call:
        """The next call.

        Raises `FileNotFoundError` if the caller has been interrupted meanwhile.
        """
        fcntl.ioctl(self.fd, _RECEIVE, buffer := bytearray(_NOTIFICATION.size))
        call, thread, _, number, arch, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Call(call, thread, *seccomp.identify(arch, number), tuple(arguments))

    def check(self, call: int) -> None:
        """Raises unless it still waits. Only then was what we read under its pid really its own."""
        fcntl.ioctl(self.fd, _ID_VALID, struct.pack("Q", call))

    def answer(self, call: int, value: int = 0, error: int = 0) -> None:
        self._send(call, value, error, 0)

    def let_continue(self, call: int) -> None:
        """Have the kernel make the call.

        Its arguments may have changed since we read them. So this is only for a call that the
        kernel's own rules keep safe, whatever its arguments.
        """
        self._send(call, 0, 0, _CONTINUE)

    def give(self, call: int, fd: int, flags: int, number: int | None = None) -> int:
        """Copy `fd` into the caller: in place of `number`, or else to a free one."""
        how = 0 if number is None else _ADD_FD_AT_NUMBER
        request = bytearray(struct.pack("QIIII", call, how, fd, number or 0, flags))
        return int(fcntl.ioctl(self.fd, _ADD_FD, request))

    def _send(self, call: int, value: int, error: int, flags: int) -> None:
        with suppress(OSError):  # it has died, or been answered
            fcntl.ioctl(self.fd, _SEND, struct.pack("QqiI", call, value, -error, flags))
