"""In a thread of init: receive each call, and gather what the gateway needs to make it.

It is here because Yama lets only an ancestor read a process's memory or take its descriptors.
The address is read once, and only that copy is judged and used.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import select
import socket
import stat
import struct
import sys
from typing import NamedTuple

from sandbox_platform.linux.net.notify import credentials
from sandbox_platform.linux.net.notify.credentials import Identity
from sandbox_platform.linux.sys import libc, procfs, seccomp
from sandbox_platform.linux.sys.libc import failure
from sandbox_platform.posix.channel import receive_packet, send_with_fds

assert sys.platform == "linux"

_ADDRESS_LIMIT = 128
_UNIX_ADDRESS_LIMIT = 110
_PIDFD_THREAD = os.O_EXCL  # Linux 6.9
_OWN_FOLDERS = (b"/proc/self/", b"/proc/thread-self/")


_RECEIVE, _SEND, _ID_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_ADD_FD_AT_NUMBER = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


class Connect(NamedTuple):
    """A call to connect. With it travel the socket, if `has_socket`, and the file it names."""

    id: int
    thread: int
    fd: int
    inode: int
    address: bytes
    identity: Identity
    flags: int  # O_NONBLOCK and O_CLOEXEC, as the caller has them
    has_socket: bool

    def pack(self) -> bytes:
        return json.dumps(self, default=bytes.hex).encode()

    @classmethod
    def unpack(cls, data: bytes) -> Connect:
        call, thread, fd, inode, address, identity, *rest = json.loads(data)
        return cls(call, thread, fd, inode, bytes.fromhex(address), Identity(*identity), *rest)


def family_in(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def path_in(address: bytes) -> bytes:
    """The path in the address of a Unix socket. Empty for any other address."""
    return address[2:].partition(b"\0")[0] if family_in(address) == socket.AF_UNIX else b""


def loopback_socket(family: int) -> socket.socket:
    """A TCP socket that is tied to the loopback device.

    Whatever address it is later bound to, nothing beyond this machine can reach it.
    """
    made = socket.socket(family)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except OSError:
        made.close()
        raise
    return made


def take_descriptor(thread: int, process: int, fd: int) -> int:
    try:
        handle = libc.pidfd_open(thread, _PIDFD_THREAD)
    except OSError:
        handle = libc.pidfd_open(process)
    try:
        return libc.waiting_call("syscall", seccomp.number("pidfd_getfd"), handle, fd, 0)
    finally:
        os.close(handle)


def serve(gateway: socket.socket) -> None:
    """Receive calls until the filter has no process left.

    The first packet, which is the command's, brings the listener.
    """
    if not (fds := receive_packet(gateway)[1]):
        return
    listener = Listener(fds[0])
    poller = select.poll()
    poller.register(listener.fd, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        try:
            call = listener.receive()
        except OSError:
            continue
        try:
            if seccomp.is_call(call.number, "socket"):
                _make_socket(listener, call)
            else:
                _Reader(call).hand_over(listener, gateway)
        except Exception as error:  # a call that is never answered would wait for ever
            listener.answer(call.id, error=getattr(error, "errno", None) or errno.EIO)


def _make_socket(listener: Listener, call: Call) -> None:
    family, kind = (each & 0xFFFFFFFF for each in call.arguments[:2])
    if os.geteuid():
        made = loopback_socket(family)
    else:  # firewalls and SO_REUSEPORT go by a socket's owner
        owner = Identity.read(credentials.status_of(call.thread))
        made = credentials.as_owner(owner, lambda: loopback_socket(family))
    try:
        made.setblocking(not kind & os.O_NONBLOCK)
        listener.answer(call.id, listener.give(call.id, made.fileno(), kind & os.O_CLOEXEC))
    finally:
        made.close()


class _Reader:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._folder = f"/proc/{call.thread}"
        status = credentials.status_of(call.thread)
        self._process = int(status[b"Tgid"][0])
        self._identity = Identity.read(status)
        self._fds: list[int] = []

    def hand_over(self, listener: Listener, gateway: socket.socket) -> None:
        try:
            connect = credentials.looking_into(self._identity, self._gather)
            listener.check(self._call.id)
            send_with_fds(gateway, connect.pack(), self._fds)
        finally:
            self._let_go()

    def _let_go(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _gather(self) -> Connect:
        self._let_go()
        fd, pointer, length = self._call.arguments[:3]
        if seccomp.is_call(self._call.number, "socketcall"):
            fd, pointer, length = struct.unpack("3I", self._read(pointer, 12))
        fd, length = fd & 0xFFFFFFFF, length & 0xFFFFFFFF
        inode, flags = self._describe(fd)
        if not 2 <= length <= _ADDRESS_LIMIT:
            raise failure(errno.EINVAL)
        address = self._read(pointer, length)
        has_socket = self._take(fd, inode)
        if path := path_in(address):
            if length > _UNIX_ADDRESS_LIMIT:
                raise failure(errno.EINVAL)
            self._fds.append(os.open(self._as_seen_by_caller(path), os.O_PATH))
        call = self._call
        return Connect(call.id, call.thread, fd, inode, address, self._trusted(), flags, has_socket)

    def _read(self, pointer: int, length: int) -> bytes:
        memory = os.open(f"{self._folder}/mem", os.O_RDONLY)
        try:
            data = os.pread(memory, length, pointer)
        except (OSError, OverflowError):
            data = b""
        finally:
            os.close(memory)
        if len(data) < length:
            raise failure(errno.EFAULT)
        return data

    def _describe(self, fd: int) -> tuple[int, int]:
        try:
            found = os.stat(f"{self._folder}/fd/{fd}")
            details = procfs.read(f"{self._folder}/fdinfo/{fd}")
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        if not stat.S_ISSOCK(found.st_mode):
            raise failure(errno.ENOTSOCK)
        flags = int(details.partition(b"flags:")[2].split()[0], 8)
        return found.st_ino, flags & (os.O_NONBLOCK | os.O_CLOEXEC)

    def _take(self, fd: int, inode: int) -> bool:
        """Copy the caller's socket, and return whether that worked.

        Docker's default profile refuses this. The gateway then swaps in a new socket.
        """
        try:
            self._fds.append(take_descriptor(self._call.thread, self._process, fd))
        except OSError:
            return False
        if os.fstat(self._fds[0]).st_ino != inode:  # a thread can have a table of its own
            self._let_go()
        return bool(self._fds)

    def _as_seen_by_caller(self, path: bytes) -> bytes:
        folder = self._folder.encode()
        if path.startswith(b"/dev/fd/"):
            return folder + path.removeprefix(b"/dev")
        for prefix in _OWN_FOLDERS:
            if path.startswith(prefix):
                return folder + b"/" + path.removeprefix(prefix)
        return folder + (b"/root" if path.startswith(b"/") else b"/cwd/") + path

    def _trusted(self) -> Identity:
        """The caller's identity, as far as we believe it.

        Capabilities that a process has in a user namespace of its own count for nothing here.
        """
        if self._identity.capabilities:
            theirs, ours = (os.stat(f"{each}/ns/user") for each in (self._folder, "/proc/self"))
            if not os.path.samestat(theirs, ours):
                return self._identity._replace(capabilities=0)
        return self._identity


class Call(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


class Listener:
    """A seccomp listener, which receives the run's calls and answers them.

    No call is ever told to continue: its memory could have changed by then.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def receive(self) -> Call:
        """The next call.

        Raises `FileNotFoundError` if the caller has been interrupted meanwhile.
        """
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
