"""The gateway's side of the namespace route: its listeners inside, and the published ports."""

from __future__ import annotations

import errno
import os
import socket
import sys
import threading
from contextlib import ExitStack
from functools import partial

from sandbox_platform.contract import Peer, Refused, Request, Service
from sandbox_platform.gateway.core import Gateway
from sandbox_platform.gateway.dial import CONNECT_LIMIT, family_of
from sandbox_platform.gateway.names import DNS_PORT, OWN_ADDRESS, QUERY_LIMIT, Names
from sandbox_platform.gateway.traffic import not_allowed
from sandbox_platform.linux.net import parcels
from sandbox_platform.linux.net.netns import setup
from sandbox_platform.linux.net.sockdiag import SOCK_DIAG, has_left
from sandbox_platform.posix import hostrules

assert sys.platform == "linux"


class Listeners:
    def __init__(self, request: Request) -> None:
        """In the keeper. Raises `Refused`."""
        self._gateway = Gateway(request, "namespace", self._has_left)
        self._names = Names(self._gateway, self._listen_for)
        self._asking = threading.Lock()
        self._inquiring = threading.Lock()
        self._netlink: socket.socket | None = None
        self._sockets: list[tuple[str, socket.socket]] = []
        self._spaces: list[int] = []
        self._gateway_end, self.init_end = parcels.pair()
        try:
            for port in dict.fromkeys(request.publish):
                self._reserve(port)
        except Refused:
            self.close()
            raise

    def _reserve(self, port: int) -> None:
        if self._gateway.rules.allows(hostrules.LOCALHOST, port):
            raise Refused(f"--publish {port} and --allow-host both claim that port of loopback")
        for address in hostrules.LOOPBACK_ADDRESSES:
            try:
                if listener := setup.listen_on(address, port):
                    self._sockets.append(("published", listener))
            except OSError as error:
                cause = os.strerror(error.errno or 0).lower()
                place = hostrules.join(address, port)
                raise Refused(f"--publish cannot listen on {place}: {cause}") from None

    def aim_at(self, init: int) -> None:
        self._spaces = setup.namespaces_of(init)

    def service(self) -> Service:
        if self._spaces:
            self._sockets += setup.fit_out(self._spaces, self._gateway.rules.addresses())
        fds = [each.fileno() for _, each in self._sockets]
        return Service("gateway", self._serve, [self._gateway_end.fileno(), *fds], drains=True)

    def close(self) -> None:
        for each in (self._gateway_end, self.init_end, *(each for _, each in self._sockets)):
            each.close()
        while self._spaces:
            os.close(self._spaces.pop())

    # In the gateway's process

    def _serve(self, keeper: Peer) -> None:
        gateway = self._gateway
        gateway.open()
        readers = {"dns": self._answer, "attempts": self._note_attempt}
        handlers = {
            "dns-stream": self._names.serve_stream,
            "allowed": self._lead_out,
            "published": self._lead_in,
        }
        for purpose, each in self._sockets:
            if purpose in readers:
                each.setblocking(False)
                gateway.watch(each, partial(readers[purpose], each))
            else:
                gateway.listen(each, handlers[purpose])
        gateway.run(keeper)

    def _answer(self, server: socket.socket) -> None:
        try:
            query, arrival, _, client = server.recvmsg(QUERY_LIMIT, socket.CMSG_SPACE(12))
            if reply := self._names.answer(query):
                server.sendmsg([reply], arrival, 0, client)  # from the address that was asked
        except OSError:
            pass

    def _note_attempt(self, watcher: socket.socket) -> None:
        """The kernel has refused the connection, unless we listen there. We only count it."""
        try:
            packet = watcher.recv(128)
        except OSError:
            return
        host = self._names.host_at(hostrules.address_from(packet[16:20]))
        segment = packet[4 * (packet[0] & 0xF) :]
        port = int.from_bytes(segment[2:4])
        if host != OWN_ADDRESS and port != DNS_PORT and not self._gateway.rules.allows(host, port):
            self._gateway.traffic.denied(host, port, not_allowed(host, port))

    def _listen_for(self, name: str, address: str) -> None:
        with ExitStack() as undo:
            listeners = []
            for port in self._gateway.rules.ports(name):
                listeners.append(listener := undo.enter_context(self._inner_socket(address)))
                try:
                    listener.bind((address.encode(), port))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        raise OSError(f"a server in the run has taken port {port}") from None
                    raise
                listener.listen(socket.SOMAXCONN)
            undo.pop_all()
        for listener in listeners:
            self._gateway.listen(listener, self._lead_out)

    def _lead_out(self, inner: socket.socket) -> None:
        address, port = inner.getsockname()[:2]
        host = self._gateway.rules.host_for(self._names.host_at(address), port)
        self._gateway.forward(host, port, inner)

    def _lead_in(self, outer: socket.socket) -> None:
        port = outer.getsockname()[1]
        for address in hostrules.LOOPBACK_ADDRESSES:
            with self._inner_socket(address) as inner:
                inner.settimeout(CONNECT_LIMIT)
                if not inner.connect_ex((address.encode(), port)):
                    return self._gateway.carry_in(outer, inner, has_left)
        raise ConnectionRefusedError

    def _has_left(self, inner: socket.socket) -> bool:
        with self._inquiring:
            try:
                self._netlink = self._netlink or self._socket_inside(*SOCK_DIAG)
            except OSError:
                return False
            return has_left(inner, self._netlink)

    def _inner_socket(self, address: str) -> socket.socket:
        return self._socket_inside(family_of(address), socket.SOCK_STREAM, 0)

    def _socket_inside(self, family: int, kind: int, protocol: int) -> socket.socket:
        with self._asking:
            parcels.send(self._gateway_end, bytes([family, kind, protocol]))
            answer, fds = parcels.receive(self._gateway_end)
        if not fds:
            code = int.from_bytes(answer) or errno.EMFILE
            raise OSError(code, os.strerror(code))
        return socket.socket(fileno=fds[0])
