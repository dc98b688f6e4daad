"""The gateway's loop, and the path that every connection takes through it."""

from __future__ import annotations

import errno
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial

from sandbox_platform import hostrules
from sandbox_platform.channel import Channel
from sandbox_platform.contract import Request
from sandbox_platform.gateway.dial import Dialler
from sandbox_platform.gateway.hello import Screen
from sandbox_platform.gateway.pump import break_off, pump
from sandbox_platform.gateway.tally import Denied, Tally, not_allowed
from sandbox_platform.gateway.upstream import Upstream
from sandbox_platform.gateway.workers import Workers

CONNECTION_LIMIT = 512
_REPORT_EVERY = 1.0
_LINGER = 0.5  # for what the run sent just before it ended

Handler = Callable[[socket.socket], None]


class Gateway:
    """Made in the keeper, where it may raise `Refused`. All else happens in the side process."""

    def __init__(self, request: Request, route: str) -> None:
        self.rules = hostrules.Rules(request.allow_host)
        self.tally = Tally(route)
        self._dialler = Dialler(self.rules, Upstream(request.environ if request.allow_host else {}))
        self._workers = Workers(CONNECTION_LIMIT)
        self._sending: set[socket.socket] = set()
        self._has_been_full = False

    def open(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, fd: int | socket.socket, on_readable: Callable[[], None]) -> None:
        """From any thread. `on_readable` runs in the loop, and must not wait for the network."""
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int | socket.socket) -> None:
        self._selector.unregister(fd)

    def listen(self, listener: socket.socket, handle: Handler) -> None:
        listener.setblocking(False)
        self.watch(listener, partial(self._accept, listener, handle))

    def run(self, keeper: Channel) -> None:
        """Serve until the keeper says `finish`, or has gone."""
        self.watch(keeper.fd, lambda: None)
        reported, due, warned = None, 0.0, False
        while keeper.receive() is None and not keeper.ended:
            if time.monotonic() >= due and not keeper.backlog:
                due = time.monotonic() + _REPORT_EVERY
                if (account := self.tally.account()) != reported:
                    keeper.send("report", fields={"network": account})
                    reported = account
            keeper.push()
            self._turn(_REPORT_EVERY)
            if self._has_been_full and not warned:
                warned = True
                text = f"the gateway dropped connections: it carries {CONNECTION_LIMIT} at a time"
                keeper.send("notice", text=text)
        self.unwatch(keeper.fd)
        give_up = time.monotonic() + _LINGER
        while (self._turn(0) or self._sending) and time.monotonic() < give_up:
            time.sleep(0.001)
        keeper.send("report", fields={"network": self.tally.account()})

    def _turn(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            key.data()
        return bool(ready)

    def _accept(self, listener: socket.socket, handle: Handler) -> None:
        try:
            self.adopt(listener.accept()[0], handle)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0.05)  # the listener stays readable

    def adopt(self, connection: socket.socket, handle: Handler) -> None:
        """Run `handle` in a thread, and then close the connection."""
        self._sending.add(connection)
        if not self._workers.start(partial(self._handle, connection, handle)):
            self._has_been_full = True
            self._sending.discard(connection)
            break_off(connection)
            connection.close()

    def _handle(self, connection: socket.socket, handle: Handler) -> None:
        try:
            connection.setblocking(True)
            handle(connection)
        except (OSError, Denied):
            break_off(connection)
        finally:
            self._sending.discard(connection)
            connection.close()

    def admit(self, host: str, port: int) -> None:
        """Raises `Denied`, and counts that, unless the rules allow it."""
        if not self.rules.allows(host, port):
            self.tally.denied(host, port, denial := not_allowed(host, port))
            raise denial

    def dial(self, host: str, port: int) -> socket.socket:
        """Raises `Denied` or `OSError`, and counts that."""
        self.admit(host, port)
        try:
            return self._dialler.dial(host, port)
        except Denied as denial:
            self.tally.denied(host, port, denial)
            raise
        except OSError as error:
            self.tally.failed(host, port, error)
            raise

    def forward(self, host: str, port: int, inner: socket.socket) -> None:
        with self.dial(host, port) as outer:
            self.carry(host, port, inner, outer)

    def carry(
        self, host: str, port: int, inner: socket.socket, outer: socket.socket, first: bytes = b""
    ) -> None:
        self.tally.reached(host, port)
        by_name = not hostrules.as_address(host) and host != hostrules.LOCALHOST
        try:
            self.join(inner, outer, first, Screen(host, port) if by_name else None)
        except Denied as denial:
            self.tally.denied(host, port, denial)
            raise

    def join(
        self,
        inner: socket.socket,
        outer: socket.socket,
        first: bytes = b"",
        screen: Screen | None = None,
    ) -> None:
        def on_sent() -> None:
            self._sending.difference_update((inner, outer))

        try:
            pump(inner, outer, first, screen, on_sent)
        except (OSError, Denied):
            break_off(inner)
            break_off(outer)
            raise
