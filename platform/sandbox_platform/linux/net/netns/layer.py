"""The namespace route: the run has a network of its own, with no way out but the gateway.

keeper    listens on the published ports; has `setup` fit the namespace out
init      replaces the resolver's files; then, in a thread, makes sockets for the gateway
gateway   stays outside, and holds sockets of both networks
"""

from __future__ import annotations

import fcntl
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sandbox_platform.contract import Handover, Layer, Request, Unavailable
from sandbox_platform.linux.net import filters, resolver
from sandbox_platform.linux.sys import seccomp
from sandbox_platform.posix import hostrules, variables
from sandbox_platform.posix.channel import receive_packet, send_with_fds

if TYPE_CHECKING:
    from sandbox_platform.linux.net.netns.setup import GatewaySockets

assert sys.platform == "linux"

CLONE_NEWNET = 0x40000000

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


class NamespaceLayer(Layer):
    clone_flags = CLONE_NEWNET

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._folders = resolver.daemon_folders(request.allow_socket)
        self.network = hostrules.empty_account("namespace")
        self.notices += hostrules.inherited_socket_notices(request.fds)
        self.enforcement["net"] = "a network namespace with no uplink"
        if request.allow_host:
            self.enforcement["allow_host"] = "stand-in addresses, which the gateway forwards"
        if request.publish:
            self.enforcement["publish"] = "the gateway forwards from the host's loopback"
        self._sockets: GatewaySockets | None = None
        if request.allow_host or request.publish:
            from sandbox_platform.linux.net.netns import setup

            self._sockets = setup.GatewaySockets(request)
            self.gateway_route = "namespace"

    def adopt(self, init: int) -> None:
        if self._sockets and self._request.allow_host:
            self._sockets.aim_at(init)

    def in_init(self) -> None:
        try:
            _bring_up_loopback()
            resolver.replace(self._folders)
        except OSError as error:
            raise Unavailable.of(error, "cannot set up the run's network") from None

    def init_fds(self) -> Sequence[int]:
        return [self._sockets.init_end.fileno()] if self._sockets else []

    def beside_command(self) -> None:
        if self._sockets:
            threading.Thread(
                target=_make_sockets, args=(self._sockets.init_end,), daemon=True
            ).start()

    def in_command(self, environ: dict[bytes, bytes]) -> None:
        variables.forget_proxy(environ, self._request.environ)
        seccomp.install(filters.for_namespace(), with_32_bit=True)

    def hand_over(self) -> Handover:
        assert self._sockets
        return self._sockets.hand_over()

    def after_launch(self) -> None:
        self.release()

    def release(self) -> None:
        if self._sockets:
            self._sockets.close()


def _bring_up_loopback() -> None:
    handle = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    finally:
        handle.close()


def _make_sockets(end: socket.socket) -> None:
    """In a thread of init: make each socket that the gateway asks for.

    A socket belongs for good to the namespace that it was made in, whoever then holds it.
    """
    while wanted := receive_packet(end)[0]:
        try:
            made = socket.socket(*wanted)
        except OSError as error:
            send_with_fds(end, bytes([error.errno or 0]))
        else:
            send_with_fds(end, b"\0", [made.fileno()])
            made.close()
