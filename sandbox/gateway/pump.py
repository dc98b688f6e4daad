"""Copying between two sockets: at once, with one chunk in hand for each direction.

A peer must never take a cut stream for a whole one. So closing a socket resets it, even if we are
killed, until its peer has acknowledged all of a stream that has ended.
"""

from __future__ import annotations

import errno
import select
import socket
import struct
import time

from sandbox.gateway.sni import NameCheck
from sandbox_platform import host
from sandbox_platform.contract.gateway import HasLeft
from sandbox_platform.posix.hostrules import is_connected

CHUNK = 1 << 17
STALL_LIMIT = 30.0  # for a peer to take more of what a side that has gone left behind

_FIRST_PAUSE = 0.001  # no event tells of an acknowledgement, or of a close after a shutdown
_LONGEST_PAUSE_FOR_BYTES, _LONGEST_PAUSE = 0.05, 1.0
_KEEPALIVE_AFTER = 5


class Direction:
    def __init__(
        self, source: socket.socket, sink: socket.socket, screen: NameCheck | None
    ) -> None:
        self.source = source
        self.sink = sink
        self.pending = memoryview(b"")
        self.is_reading = True
        self.is_whole = True  # its source has not broken off
        self.is_over = False  # all has arrived, or no more can
        self.sent = 0
        self.refused = 0  # bytes that came after the sink had gone
        self._screen = screen

    @property
    def arrived(self) -> int:
        return self.sent - _unacknowledged(self.sink)

    @property
    def undelivered(self) -> int:
        return self.refused + len(self.pending) + _unacknowledged(self.sink)

    def take(self, data: bytes) -> None:
        if self._screen:
            if (passed := self._screen.feed(data)) is None:
                return
            data, self._screen = passed, None
        self.pending = memoryview(data)

    def step(self, reverse: Direction) -> None:
        if not self.pending:
            self._receive(reverse)
        if self.is_over:  # still read, or its source might stop reading what we send it
            self.refused += len(self.pending)
            self.pending = memoryview(b"")
            return
        try:
            if self.pending:
                self.sent += (size := self.sink.send(self.pending))
                self.pending = self.pending[size:] or memoryview(b"")
            elif not self.is_reading and self.is_whole:
                self.sink.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError as error:
            self.is_over = True  # what the sink said before it went must still get through
            # The kernel tells of a reset only once. After this, reading shows an ordinary end.
            reverse.is_whole &= error.errno not in (errno.ECONNRESET, errno.ETIMEDOUT)

    def _receive(self, reverse: Direction) -> None:
        try:
            if data := self.source.recv(CHUNK):
                self.take(data)
            else:
                self.is_reading = False
        except BlockingIOError:
            pass
        except OSError:
            self.is_reading = self.is_whole = False
            reverse.is_over = True

    def settle(self) -> None:
        """Once its source has ended: see whether the sink has taken the last of it."""
        # The end of the stream counts as one byte, and the kernel will see to that.
        if not is_connected(self.sink) or _unacknowledged(self.sink) <= self.is_whole:
            self.is_over = True
            if self.is_whole:
                _set_reset_on_close(self.sink, False)

    def awaited(self) -> tuple[int, int]:
        if self.pending and not self.is_over:
            return self.sink.fileno(), select.POLLOUT
        return self.source.fileno(), select.POLLIN


class Tunnel:
    """Copies both ways between two connected sockets.

    `client` is the socket that was accepted, and `first` has already been read from it.
    """

    def __init__(
        self,
        client: socket.socket,
        server: socket.socket,
        has_left: HasLeft,
        first: bytes = b"",
        screen: NameCheck | None = None,
    ) -> None:
        for each in (client, server):
            break_off(each)
            each.setblocking(False)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._client = client
        self._has_left = has_left
        self._is_probing = False
        self._progress, self._progress_at = 0, time.monotonic()
        self.request = Direction(client, server, screen)
        self.reply = Direction(server, client, None)
        if first:
            self.request.take(first)

    def run(self) -> None:
        """Copy until both have finished, or one has reset and the other stalls.

        Raises `Denied`.
        """
        both = (self.request, self.reply)
        pause, look_at = _FIRST_PAUSE, 0.0
        while True:
            timeout = None
            if any(each.pending or not each.is_reading for each in both):
                if time.monotonic() >= look_at:
                    if self._is_finished() or self._has_stalled():
                        return
                    is_ending = any(not each.is_reading and not each.is_over for each in both)
                    pause = min(
                        pause * 2, _LONGEST_PAUSE_FOR_BYTES if is_ending else _LONGEST_PAUSE
                    )
                    look_at = time.monotonic() + pause
                timeout = max(look_at - time.monotonic(), 0)
            for direction in _ready([each for each in both if each.is_reading], timeout):
                direction.step(self.reply if direction is self.request else self.request)
                if not direction.is_reading:
                    pause, look_at = _FIRST_PAUSE, 0.0

    def _is_finished(self) -> bool:
        for direction in (self.request, self.reply):
            if not direction.is_reading and not direction.is_over:
                direction.settle()
        return self.request.is_over and (self.reply.is_over or self._client_has_left())

    def _has_stalled(self) -> bool:
        progress = self.request.arrived + self.reply.arrived
        is_intact = all(
            each.is_whole and (not each.is_reading or is_connected(each.source))
            for each in (self.request, self.reply)
        )
        if is_intact or progress != self._progress:
            self._progress, self._progress_at = progress, time.monotonic()
        return time.monotonic() > self._progress_at + STALL_LIMIT

    def _client_has_left(self) -> bool:
        """Whether the client has closed its socket.

        A server may keep its side open for good, and one client may be waiting for it.
        """
        if self.request.is_reading:
            return False
        if not self._is_probing:  # for where `has_left` cannot tell: a probe is answered by a reset
            self._is_probing = True
            _keep_alive(self._client)
        return not is_connected(self._client) or self._has_left(self._client)


def _ready(directions: list[Direction], timeout: float | None) -> list[Direction]:
    masks: dict[int, int] = {}
    for fd, mask in (each.awaited() for each in directions):
        masks[fd] = masks.get(fd, 0) | mask
    poller = select.poll()
    for fd, mask in masks.items():
        poller.register(fd, mask)
    ready = dict(poller.poll(None if timeout is None else timeout * 1000))
    return [each for each in directions if each.awaited()[0] in ready]


def break_off(connection: socket.socket) -> None:
    """Make its close a reset."""
    _set_reset_on_close(connection, True)


def close_in_order(connection: socket.socket) -> None:
    """Undo `break_off`."""
    _set_reset_on_close(connection, False)


def _set_reset_on_close(connection: socket.socket, resets: bool) -> None:
    try:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    except OSError:
        pass


def _keep_alive(connection: socket.socket) -> None:
    idle = getattr(socket, "TCP_KEEPIDLE", 0x10)  # on macOS it is TCP_KEEPALIVE
    try:
        connection.setsockopt(socket.IPPROTO_TCP, idle, _KEEPALIVE_AFTER)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    except OSError:
        pass


def _unacknowledged(connection: socket.socket) -> int:
    try:
        return host.unacknowledged(connection)
    except (OSError, ValueError):
        return 0
