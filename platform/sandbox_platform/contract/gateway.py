"""What the gateway offers a platform's front end. Both run in the gateway's process.

A front end learns where each of the run's connections is meant to go, and hands it over.
"""

from collections.abc import Callable, Sequence
from socket import socket
from typing import Any, Protocol

from sandbox_platform.contract.messages import Network

PROXY_ROUTE = "proxy"  # it needs no front end: the gateway is an HTTP proxy on each of its sockets
PROXY_USER = "sandbox"  # that route admits only this name, with the `password` in its settings

# Stand-ins come from a range that is set aside for benchmarks, and so is on no real network.
STAND_IN_RANGE = "198.18.0.0/15"
OWN_ADDRESS = "198.18.0.1"
LAN_PREFIX = "198.51.100."  # of a private network among runs; it is set aside for examples
DNS_PORT = 53
WEB_PORTS = (80, 443)  # where a refusal can be put in words
QUERY_LIMIT = 512
CONNECT_LIMIT = 30.0

Handler = Callable[[socket], None]
# Whether the local peer of a connection has closed its socket, and not only stopped sending.
HasLeft = Callable[[socket], bool]
Sockets = Sequence[tuple[str, socket]]  # each with its purpose


class HostRules(Protocol):
    """The allowed hosts: `posix.hostrules.Rules`."""

    def allows(self, host: str, port: int) -> bool: ...
    def ports(self, host: str) -> set[int]: ...
    def host_for(self, host: str, port: int) -> str: ...


class NameServer(Protocol):
    """The run's DNS, which gives each allowed name a stand-in address."""

    def host_at(self, address: str) -> str:
        """The name that it stands in for; else the address itself."""

    def answer(self, packet: bytes) -> bytes | None:
        """The reply to a query; None for what is not one."""

    def serve_stream(self, client: socket) -> None:
        """A `Handler` for DNS over TCP."""


class Tally(NameServer, Protocol):
    """For a run without a gateway: allows no name, and counts what is denied."""

    def count_denial(self, host: str, port: int) -> None: ...
    def account(self) -> Network: ...


class Gateway(Protocol):
    """Checks, makes, carries and counts connections. Any thread may call it."""

    has_hosts: bool  # whether any host is allowed, or may be asked about
    has_left: HasLeft  # for the run's connections; a front end that can tell replaces it
    # Runs in the loop before a rule is added to a live run, which it refuses by raising `OSError`.
    prepare_rule: Callable[[str], None]
    # For the proxy: a connection to a server of the run's own at that host and port, if it has one.
    own_server: Callable[[str, int], socket | None]
    secret_hosts: list[str]  # the rules of those that are sent a secret
    # Sees each outer connection before anything is sent on it, and refuses by raising `OSError`.
    check_server: Callable[[socket], None]

    @property
    def rules(self) -> HostRules: ...

    def watch(self, fd: socket, on_readable: Callable[[], None]) -> None:
        """Have the gateway's loop call `on_readable`, which must not wait for the network."""

    def listen(self, listener: socket, handle: Handler) -> None:
        """`adopt` each connection that arrives there."""

    def adopt(self, connection: socket, handle: Handler) -> None:
        """Run `handle` in a thread, and then close the connection."""

    def forward(self, host: str, port: int, inner: socket) -> None:
        """In a `Handler`: join the run's connection to that host, if the rules allow it."""

    def serve_proxy(self, client: socket, password: str | None = None) -> None:
        """A `Handler` that is an HTTP proxy."""

    def takes(self, host: str, port: int) -> bool:
        """Whether `forward` is to have such a connection, if only to hold it or to say why not."""

    def count_denial(self, host: str, port: int) -> None:
        """Report a connection that the front end has refused, as no rule allows it."""

    def name_server(self, prepare: Callable[[str, str], None] | None = None) -> NameServer:
        """The run's DNS. `prepare(name, address)` runs before a stand-in's first use."""


# Takes what its layer has handed over, registers with the gateway, and returns. It may not import.
FrontEnd = Callable[[Gateway, Sockets, dict[str, Any]], None]
