"""The gateway: the only way out of a run whose network is confined. It is the same on every OS.

    a front end            learns where a connection is meant to go:
                           `proxy` from an HTTP request, `names` from a stand-in address
    `core.Gateway`         checks that against the rules, and counts it in the `traffic`
    `dial`                 resolves, refuses internal addresses, connects (or asks an `upstream`)
    `pump`                 copies both ways, once `hello` has checked the name in a TLS handshake
    `backlog`              knows what is still on its way when the run is over

It runs in a side process, with a thread for each connection. All of it is imported in the keeper
before the launch: later, the run might have changed the files.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sandbox_platform.contract import Peer, Request, Service


def proxy_service(request: Request, listener: int) -> Service:
    """A gateway that is an HTTP proxy on `listener`, a listening TCP socket on loopback.

    Call it while the layer is being made: it raises `Refused` for an upstream proxy that cannot
    be used. The caller keeps the descriptor, and may close it once the service has started.
    """
    import socket

    from sandbox_platform.gateway import proxy
    from sandbox_platform.gateway.core import Gateway

    gateway = Gateway(request, "proxy")
    handle: Callable[[socket.socket], None] = partial(proxy.serve, gateway)

    def serve(keeper: Peer) -> None:
        gateway.open()
        gateway.listen(socket.socket(fileno=listener), handle)
        gateway.run(keeper)

    return Service("gateway", serve, [listener], drains=True)
