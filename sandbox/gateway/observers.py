"""How a part of the gateway follows the requests to the hosts whose TLS it ends.

Each call comes from the thread of the connection, before the data is passed on. An observer is
shown stand-ins, never a secret.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

Headers = Sequence[tuple[bytes, bytes]]  # the names are in lower case


class Head(NamedTuple):
    """A request that the rules allow."""

    host: str
    port: int
    method: str
    path: str  # percent-decoded, without the query
    headers: Headers


class Exchange:
    """One request and its reply, or one WebSocket. Pieces are cut anywhere, and may be empty."""

    def request_data(self, piece: bytes) -> None:
        """Of the request's body, compressed if the run sent it so."""

    def reply_head(self, status: int, headers: Headers) -> None:
        """The status is 101 where WebSocket messages follow."""

    def reply_data(self, piece: bytes) -> None:
        """Of the reply's body, decompressed."""

    def message_sent(self, piece: bytes, is_last: bool) -> None:
        """Of a WebSocket message from the run. Raising `Denied` closes the WebSocket instead."""

    def message_received(self, piece: bytes, is_last: bool) -> None:
        """Of a WebSocket message from the host."""

    def end(self, is_whole: bool) -> None:
        """Called once, whatever has happened. It is not whole if either side broke off."""


# Raises `Denied` to have the request refused and reported, with nothing of it forwarded.
Observer = Callable[[Head], Exchange]
