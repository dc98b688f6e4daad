"""The seccomp route's TCP: a socket is joined to the run's own server or to the gateway, only."""

from __future__ import annotations

import errno
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial

from sandbox_platform.contract import Peer, Request
from sandbox_platform.gateway import proxy
from sandbox_platform.gateway.core import Gateway, Handler
from sandbox_platform.gateway.dial import family_of
from sandbox_platform.gateway.names import DNS_PORT, OWN_ADDRESS, Names
from sandbox_platform.gateway.pump import is_connected
from sandbox_platform.gateway.traffic import not_allowed
from sandbox_platform.linux.net import sockdiag
from sandbox_platform.linux.net.notify.connector import connect
from sandbox_platform.linux.net.notify.reader import Connect
from sandbox_platform.linux.sys.libc import failure
from sandbox_platform.posix import hostrules, variables

assert sys.platform == "linux"

_PROXY = (OWN_ADDRESS, 3128)  # nothing listens there: it is only a name for `proxy.serve`
_HANDSHAKE_LIMIT = 5.0
_THIS_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Router:
    def __init__(self, request: Request) -> None:
        """In the keeper. Raises `Refused`."""
        self._has_hosts = bool(request.allow_host)
        self._gateway = Gateway(request, "seccomp", sockdiag.has_left)
        self._names = Names(self._gateway)
        self._joining = threading.Lock()
        self._entrances: dict[str, socket.socket] = {}

    def prepare(self, environ: dict[bytes, bytes]) -> None:
        """Show programs the two ways to the gateway."""
        # The GNU C library then sends its queries over TCP, and asks for each name only once.
        environ[b"RES_OPTIONS"] = b"use-vc"
        environ[b"LOCALDOMAIN"] = b"."
        variables.point_at_proxy(environ, *_PROXY)

    def serve(self, keeper: Peer, take_calls: Callable[[], None]) -> None:
        self._gateway.open()
        threading.Thread(target=_or_exit, args=(take_calls,), daemon=True).start()
        self._gateway.run(keeper)

    def route(self, ownership: sockdiag.Ownership, call: Connect, own: socket.socket) -> None:
        """Connect `own` as the call asks, or raise the `OSError` that the caller is to get."""
        address, port = _destination(call.address, own.family)
        if is_connected(own):
            # It asks how an earlier call went, and the kernel tells whatever the address. Should
            # another thread disconnect it first, port 0 leads nowhere.
            return connect(own, _sockaddr(own.family, "127.0.0.1", 0))
        servers = None
        if address == "::1" or address.startswith("127."):
            servers = sockdiag.at_port(address, port)
            if servers and all(ownership.is_the_runs(each, call.identity) for each in servers):
                return connect(own, _sockaddr(own.family, address, port))
        host = self._gateway.rules.host_for(self._names.host_at(address), port)
        if handle := self._handler(host, port):
            return self._join(own, "::1" if ":" in address else "127.0.0.1", handle)
        if servers != []:  # where nothing listens, nothing was denied
            self._gateway.traffic.denied(host, port, not_allowed(host, port))
        raise failure(errno.ECONNREFUSED)

    def _handler(self, host: str, port: int) -> Handler | None:
        if self._gateway.rules.allows(host, port):
            return partial(self._gateway.forward, host, port)
        if self._has_hosts and (host, port) == _PROXY:
            return partial(proxy.serve, self._gateway)
        return self._names.serve_stream if self._has_hosts and port == DNS_PORT else None

    def _join(self, own: socket.socket, loopback: str, handle: Handler) -> None:
        with self._joining:
            if loopback not in self._entrances:
                self._entrances[loopback] = _entrance(loopback)
            entrance = self._entrances[loopback]
            try:
                connect(own, _sockaddr(own.family, loopback, entrance.getsockname()[1]))
            except OSError as error:
                if error.errno == errno.EINPROGRESS:
                    self._gateway.adopt(_accept(entrance, own), handle)
                raise
            self._gateway.adopt(_accept(entrance, own), handle)


def _or_exit(work: Callable[[], None]) -> None:
    """Without that thread every call would hang. If we go, the keeper ends the run."""
    try:
        work()
    finally:
        os._exit(1)


def _entrance(loopback: str) -> socket.socket:
    entrance = socket.socket(family_of(loopback))
    entrance.bind((loopback.encode(), 0))
    entrance.listen(socket.SOMAXCONN)
    entrance.settimeout(_HANDSHAKE_LIMIT)
    return entrance


def _accept(entrance: socket.socket, own: socket.socket) -> socket.socket:
    """The other end of `own`. Anyone on this machine can knock there, and is turned away."""
    address, port = own.getsockname()[:2]
    while True:
        connection, peer = entrance.accept()
        if peer[:2] == (hostrules.as_address(address), port):
            return connection
        connection.close()


def _destination(sockaddr: bytes, family: int) -> tuple[str, int]:
    if len(sockaddr) < (16 if family == socket.AF_INET else 24):
        raise failure(errno.EINVAL)
    address = hostrules.address_from(sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24])
    return _THIS_MACHINE.get(address, address), int.from_bytes(sockaddr[2:4])


def _sockaddr(family: int, address: str, port: int) -> bytes:
    head = family.to_bytes(2, sys.byteorder) + port.to_bytes(2)
    if family == socket.AF_INET:
        return head + socket.inet_aton(address) + bytes(8)
    mapped = address if ":" in address else f"::ffff:{address}"
    return head + bytes(4) + socket.inet_pton(family, mapped) + bytes(4)
