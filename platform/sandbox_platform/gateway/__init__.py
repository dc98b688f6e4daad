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


_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def point_at_proxy(environ: dict[bytes, bytes], address: str, port: int) -> None:
    """Have the command's programs use our proxy for all but loopback."""
    values = dict.fromkeys(_PROXY_VARIABLES, f"http://{address}:{port}")
    values["no_proxy"] = "localhost,127.0.0.1,::1"
    for name, value in values.items():
        environ[name.encode()] = environ[name.upper().encode()] = value.encode()
    environ[b"NODE_USE_ENV_PROXY"] = b"1"


def forget_proxy(environ: dict[bytes, bytes], callers: dict[str, str]) -> None:
    """Drop the caller's proxy, which the run cannot reach. One that --env set stays."""
    for name in (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)):
        value = callers.get(name, "").encode(errors="surrogateescape")
        if environ.get(name.encode()) == value:
            del environ[name.encode()]
