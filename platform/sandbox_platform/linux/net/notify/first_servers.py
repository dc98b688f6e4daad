"""Keeps a secret for a port on loopback from a server that the run itself has put there.

The run shares the host's loopback, and can listen wherever a port is free. It can also hide that a
socket is its own. So only the sockets that listened before it began are known not to be.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable

from sandbox_platform.linux.net import sockdiag
from sandbox_platform.posix import hostrules


class FirstServers:
    """Made before the launch. `hosts` are those of the secrets. Raises `OSError`."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._listeners = {
            (each, port): set(sockdiag.at_port(each, port))
            for address, port in hostrules.Rules(hosts).addresses()
            if hostrules.is_loopback(address)
            for each in (address, *hostrules.LOOPBACK_ADDRESSES)  # `localhost` may lead to either
        }

    def check(self, connection: socket.socket) -> None:
        """Raises `OSError`. A listener that is still there has held the port all along."""
        if not self._listeners:
            return
        address, port = connection.getpeername()[:2]
        if (first := self._listeners.get((address, port))) is None:
            return
        if not (present := sockdiag.at_port(address, port)) or not first.issuperset(present):
            raise OSError(
                "its server was not listening when the run began, and so could be the run's own; "
                "start the server first"
            )
