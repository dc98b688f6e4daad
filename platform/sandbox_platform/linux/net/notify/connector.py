"""In the gateway's process: make each connect for its caller, in a thread, or refuse it."""

from __future__ import annotations

import errno
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from sandbox_platform.contract import Peer
from sandbox_platform.gateway.workers import Workers
from sandbox_platform.linux.net import parcels, sockdiag
from sandbox_platform.linux.net.notify import credentials, reader
from sandbox_platform.linux.net.notify.credentials import Identity
from sandbox_platform.linux.net.notify.reader import Connect, Listener
from sandbox_platform.linux.socketrules import SocketRules
from sandbox_platform.linux.sys import libc
from sandbox_platform.linux.sys.libc import failure

assert sys.platform == "linux"

_CALL_LIMIT = 1024  # that wait at one time
_REMEMBERED = 1 << 14
_SIGNAL_DELAY = 0.1
_ERESTARTSYS = 512
_UNIX_TYPES = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)
_INTERNET = (socket.AF_INET, socket.AF_INET6)

Route = Callable[[Connect, socket.socket], None]


def connect(own: socket.socket, address: bytes) -> None:
    libc.waiting_call("connect", own.fileno(), address, len(address))


class Connector:
    def __init__(
        self,
        reader_end: socket.socket,
        ownership: sockdiag.Ownership,
        socket_rules: SocketRules,
        route: Route | None,
    ) -> None:
        """`route` connects a TCP socket. Without one, the network is not confined."""
        self._reader_end = reader_end
        self._listener = Listener(parcels.receive(reader_end)[1][0])
        self._ownership = ownership
        self._socket_rules = socket_rules
        self._route = route
        self._own = Identity.read(credentials.status_of("self"))
        self._workers = Workers(_CALL_LIMIT)
        self._waiting: dict[int, tuple[int, float]] = {}  # call -> its thread, and since when
        self._given: set[int] = set()  # the inodes of the sockets that we put in others' place

    def run(self, keeper: Peer | None = None) -> None:
        """Until `keeper` has its say; without one, for ever."""
        poller = select.poll()
        for fd in (self._reader_end.fileno(), *([keeper.fd] if keeper else [])):
            poller.register(fd, select.POLLIN)
        due = 0.0
        while not keeper or (keeper.receive() is None and not keeper.ended):
            ready = dict(poller.poll(1000 * _SIGNAL_DELAY if self._waiting else None))
            if self._reader_end.fileno() in ready and not self._take_call():
                poller.unregister(self._reader_end.fileno())
            if time.monotonic() >= due:
                due = time.monotonic() + _SIGNAL_DELAY
                self._let_signals_in()

    def _take_call(self) -> bool:
        data, fds = parcels.receive(self._reader_end)
        if not data:
            return False
        call = Connect.unpack(data)
        self._waiting[call.id] = (call.thread, time.monotonic())
        if len(fds) < call.has_socket + bool(reader.path_in(call.address)):
            self._finish(call, fds, errno.ENFILE)
        elif not self._workers.start(partial(self._handle, call, fds)):
            self._finish(call, fds, errno.EAGAIN)
        return True

    def _let_signals_in(self) -> None:
        """While we make its call, a thread heeds only fatal signals. A slow connect heeds all."""
        for call, (thread, since) in self._waiting.copy().items():
            if time.monotonic() - since < _SIGNAL_DELAY:
                continue
            try:
                status = credentials.status_of(thread)
                own, shared, blocked = (
                    int(status[key][0], 16) for key in (b"SigPnd", b"ShdPnd", b"SigBlk")
                )
            except (OSError, KeyError):
                continue
            if (own | shared) & ~blocked:
                # The kernel turns this code into a restart or EINTR, if the signal is for it.
                is_for_it = own & ~blocked or status[b"Threads"] == [b"1"]
                self._waiting.pop(call, None)
                self._listener.answer(call, error=_ERESTARTSYS if is_for_it else errno.EINTR)

    def _handle(self, call: Connect, fds: list[int]) -> None:
        code = errno.EIO
        try:
            if call.has_socket:
                self._connect_its_own(call, socket.socket(fileno=fds.pop(0)), fds)
            else:
                self._replace(call, fds)
            code = 0
        except OSError as error:
            code = error.errno or errno.EIO
        finally:
            self._finish(call, fds, code)

    def _finish(self, call: Connect, fds: list[int], code: int) -> None:
        for fd in fds:
            os.close(fd)
        self._waiting.pop(call.id, None)
        self._listener.answer(call.id, error=code)

    def _connect_its_own(self, call: Connect, own: socket.socket, files: list[int]) -> None:
        family = reader.family_in(call.address)
        try:
            if family == socket.AF_UNIX:
                connect(own, self._unix_target(call, files, own.type)[0])
            elif self._route and family == own.family and family in _INTERNET:
                self._route(call, own)
            elif not self._route or family == socket.AF_UNSPEC or own.family == socket.AF_NETLINK:
                call.identity.assume(self._own)
                connect(own, call.address)
            else:
                raise failure(errno.EAFNOSUPPORT)
        finally:
            own.close()

    def _replace(self, call: Connect, files: list[int]) -> None:
        """We cannot have the caller's socket, so a connected one takes its number."""
        family = reader.family_in(call.address)
        if call.inode in self._given:
            raise failure(errno.EISCONN)
        if family == socket.AF_UNIX:
            made = self._new_unix_socket(call, files)
        elif self._route and family in _INTERNET:
            made = credentials.as_owner(call.identity, partial(reader.loopback_socket, family))
        else:
            raise failure(errno.EACCES)
        try:
            if self._route and family in _INTERNET:
                made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as most ask for
                self._route(call, made)
            made.setblocking(not call.flags & os.O_NONBLOCK)
            if made.type != socket.SOCK_DGRAM:
                if len(self._given) >= _REMEMBERED:
                    self._given.clear()
                self._given.add(os.fstat(made.fileno()).st_ino)
            self._listener.give(call.id, made.fileno(), call.flags & os.O_CLOEXEC, call.fd)
        finally:
            made.close()

    def _new_unix_socket(self, call: Connect, files: list[int]) -> socket.socket:
        """We do not know the caller's type of socket either, but only one fits the server."""
        address, kinds = self._unix_target(call, files, *_UNIX_TYPES)
        code = errno.ECONNREFUSED
        for kind in kinds:
            made = socket.socket(socket.AF_UNIX, kind)
            try:
                made.setblocking(not call.flags & os.O_NONBLOCK)
                connect(made, address)
                return made
            except OSError as error:
                made.close()
                if (code := error.errno or code) != errno.EPROTOTYPE:
                    break
        raise failure(code)

    def _unix_target(self, call: Connect, files: list[int], *kinds: int) -> tuple[bytes, list[int]]:
        """The address to use, and with which of these types. The thread becomes the caller."""
        if not files:
            permitted = self._abstract_types(call, kinds)
            call.identity.assume(self._own)
            return call.address, permitted
        # Through the descriptor, so that the file that was judged is the one that is reached.
        pinned = f"/proc/self/fd/{files[0]}"
        path, found = os.readlink(pinned), os.fstat(files[0])
        if self._socket_rules.is_shut(path, (found.st_dev, found.st_ino)):
            raise failure(errno.EACCES)
        call.identity.assume(self._own)
        # Init may have got there through another process's root, or a folder closed to the caller.
        if not os.path.samestat(found, os.lstat(path)):
            raise failure(errno.EACCES)
        return call.address[:2] + pinned.encode(), list(kinds)

    def _abstract_types(self, call: Connect, kinds: tuple[int, ...]) -> list[int]:
        name = call.address[2:]
        if not self._route and not self._socket_rules.is_shut("@" + os.fsdecode(name[1:])):
            return list(kinds)
        bound = sockdiag.at_abstract_name(name)
        is_the_runs = partial(self._ownership.is_the_runs, asker=call.identity)
        if permitted := [kind for kind in kinds if kind in bound and is_the_runs(bound[kind])]:
            return permitted
        raise failure(errno.ECONNREFUSED)
