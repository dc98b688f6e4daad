"""Copying between two sockets: at once, with one chunk in hand for each direction."""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Callable

from sandbox_platform.gateway.hello import Screen

CHUNK = 1 << 17


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket, screen: Screen | None) -> None:
        self.source = source
        self.sink = sink
        self.pending = memoryview(b"")
        self.is_open = True
        self._screen = screen

    def take(self, data: bytes) -> None:
        if self._screen:
            if (passed := self._screen.feed(data)) is None:
                return
            data, self._screen = passed, None
        self.pending = memoryview(data)

    def step(self) -> None:
        try:
            if not self.pending:
                if data := self.source.recv(CHUNK):
                    self.take(data)
                else:
                    self.is_open = False
            self._send()
        except BlockingIOError:
            pass

    def _send(self) -> None:
        try:
            if self.pending:
                self.pending = self.pending[self.sink.send(self.pending) :] or memoryview(b"")
            elif not self.is_open:
                self.sink.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self.is_open = False  # what the sink said before it went must still get through

    def awaited(self) -> tuple[int, int]:
        if self.pending:
            return self.sink.fileno(), select.POLLOUT
        return self.source.fileno(), select.POLLIN


def pump(
    inner: socket.socket,
    outer: socket.socket,
    first: bytes,
    screen: Screen | None,
    on_sent: Callable[[], None],
) -> None:
    """Until both sides have finished. Raises `OSError` if one breaks off, or `Denied`.

    `first` has already been read from `inner`. `on_sent` is told when `inner` has no more to send.
    """
    for each in (inner, outer):
        each.setblocking(False)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outward = _Direction(inner, outer, screen)
    if first:
        outward.take(first)
    directions = [outward, _Direction(outer, inner, None)]
    while directions := [each for each in directions if each.is_open]:
        for direction in _ready(directions):
            direction.step()
            if direction is outward and not outward.is_open:
                on_sent()


def _ready(directions: list[_Direction]) -> list[_Direction]:
    masks: dict[int, int] = {}
    for fd, mask in (each.awaited() for each in directions):
        masks[fd] = masks.get(fd, 0) | mask
    poller = select.poll()
    for fd, mask in masks.items():
        poller.register(fd, mask)
    ready = dict(poller.poll())
    return [each for each in directions if each.awaited()[0] in ready]


def break_off(connection: socket.socket) -> None:
    """Make its close a reset, so that the peer cannot take a cut stream for a whole one."""
    try:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    except OSError:
        pass
