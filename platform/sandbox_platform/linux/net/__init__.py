"""Confining a run's network, by one of two routes.

    namespace   `namespace` makes one with no uplink; `uplink` gives it stand-in addresses;
                `resolver` makes lookups end there; `doors` is the gateway's side of it
    seccomp     `broker` installs `filters`; in init, `intake` reads each call; in the gateway's
                process `connector` makes it, and `switchboard` decides where TCP may go

A run with no more than `--net none`, or sockets to shut, imports nothing of the gateway's bulk.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable

from sandbox_platform.contract import Layer, Request

assert sys.platform == "linux"

# Asked with a real path and its device and inode; or, for an abstract socket, "@name" and None.
IsShut = Callable[[str, tuple[int, int] | None], bool]


def namespace_layer(request: Request) -> Layer:
    """For the `namespaces` seal: a network namespace with no uplink, and a gateway outside."""
    from sandbox_platform.linux.net.netns.layer import NamespaceLayer

    return _with_notices(NamespaceLayer(request), request)


def broker_layer(request: Request, is_shut: IsShut | None) -> Layer:
    """Without namespaces: seccomp hands each connection to the gateway. Raises `Unavailable`.

    It confines the network if the request asks for that, and refuses connections to the Unix
    sockets for which `is_shut` holds.
    """
    from sandbox_platform.linux.net.notify.layer import BrokerLayer

    return _with_notices(BrokerLayer(request, is_shut or (lambda path, identity: False)), request)


def _with_notices(layer: Layer, request: Request) -> Layer:
    """A socket that the run inherits is in the host's network, and can be aimed anew."""
    for number, fd in request.fds.items():
        if request.confines_network and _is_network_socket(fd):
            layer.notices.append(f"descriptor {number} is a network socket, which is not confined")
    return layer


def _is_network_socket(fd: int) -> bool:
    try:
        borrowed = socket.socket(fileno=fd)
    except OSError:
        return False
    borrowed.detach()
    return borrowed.family != socket.AF_UNIX
