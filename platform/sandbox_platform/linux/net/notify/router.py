"""The seccomp route's front end: it joins a TCP socket to the run's server or to the gateway."""

from __future__ import annotations

import errno
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from sandbox_platform.contract.gateway import DNS_PORT, Gateway, Handler, Sockets
from sandbox_platform.linux.net import sockdiag
from sandbox_platform.linux.net.notify.connector import PROXY, Connector, connect
from sandbox_platform.linux.net.notify.reader import Connect
from sandbox_platform.linux.socketrules import SocketRules
from sandbox_platform.linux.sys.libc import failure
from sandbox_platform.posix import hostrules
from sandbox_platform.posix.hostrules import family_of, is_connected

assert sys.platform == "linux"

_HANDSHAKE_LIMIT = 5.0
_THIS_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def attach(gateway: Gateway, sockets: Sockets, settings: dict[str, Any]) -> None:
    """The `FrontEnd`, for what `layer.BrokerLayer` hands over."""
    gateway.has_left = sockdiag.has_left
    ownership = sockdiag.Ownership(settings["init"])
    rules, router = SocketRules(*settings["socket_rules"]), Router(gateway, ownership)
    connector = Connector(dict(sockets)["init"], ownership, rules, router.route)
    threading.Thread(target=_or_exit, args=(connector.run,), daemon=True).start()


class Router:
    """Decides where each TCP connection of the run leads, and makes it."""

    def __init__(self, gateway: Gateway, ownership: sockdiag.Ownership) -> None:
        self._gateway = gateway
        self._ownership = ownership
        self._names = gateway.name_server() if gateway.has_hosts else None
        self._joining = threading.Lock()
        self._entrances: dict[str, socket.socket] = {}

    def route(self, call: Connect, own: socket.socket) -> None:
        """Connect `own` as the call asks, or raise the `OSError` that the caller is to get."""
        address, port = _destination(call.address, own.family)
        if is_connected(own):
            # It asks how an earlier call went, and the kernel tells whatever the address. Should
            # another thread disconnect it first, port 0 leads nowhere.
            return connect(own, _sockaddr(own.family, "127.0.0.1", 0))
        servers = None
        if address == "::1" or address.startswith("127."):
            servers = sockdiag.at_port(address, port)
            if servers and all(
                self._ownership.is_the_runs(each, call.identity) for each in servers
            ):
                return connect(own, _sockaddr(own.family, address, port))
        meant = self._names.host_at(address) if self._names else address
        host = self._gateway.rules.host_for(meant, port)
        if handle := self._handler(host, port):
            return self._join(own, "::1" if ":" in address else "127.0.0.1", handle)
        if servers != []:  # where nothing listens, nothing was denied
            self._gateway.count_denial(host, port)
        raise failure(errno.ECONNREFUSED)

    def _handler(self, host: str, port: int) -> Handler | None:
        if self._gateway.rules.allows(host, port):
            return partial(self._gateway.forward, host, port)
        if self._gateway.has_hosts and (host, port) == PROXY:
            return self._gateway.serve_proxy
        return self._names.serve_stream if self._names and port == DNS_PORT else None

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
    """Do the work of the thread that takes the calls, and exit if it ever ends.

    Without that thread every call would hang. If we go, the keeper ends the run.
    """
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
