"""Confining a run's network."""

from __future__ import annotations

from collections.abc import Callable

from sandbox_platform.contract import Layer, Request, Unavailable


def namespace_layer(request: Request) -> Layer:
    """For the `namespaces` seal: a network namespace with no uplink, and a gateway outside."""
    raise Unavailable("not built yet")


def broker_layer(request: Request, is_shut: Callable[[str], bool] | None) -> Layer:
    """Without namespaces: seccomp hands each connection to the gateway.

    It confines the network if the request asks for that, and refuses connections to the Unix
    sockets for whose real path (or "@name", if abstract) `is_shut` holds.
    """
    raise Unavailable("not built yet")
