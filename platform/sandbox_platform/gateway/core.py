"""The gateway's loop, and the path that every connection takes through it."""

from __future__ import annotations

import errno
import os
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial

from sandbox_platform import hostrules
from sandbox_platform.channel import Channel
from sandbox_platform.contract import Request
from sandbox_platform.gateway.backlog import Backlog
from sandbox_platform.gateway.dial import Dialler
from sandbox_platform.gateway.hello import Screen
from sandbox_platform.gateway.pump import Direction, HasLeft, Pump, break_off
from sandbox_platform.gateway.tally import ENTRY_LIMIT, Denied, Tally, harmless, not_allowed
from sandbox_platform.gateway.upstream import Upstream
from sandbox_platform.gateway.workers import Workers

CONNECTION_LIMIT = 512
_REPORT_EVERY = 1.0
_REPORT_NEWS_AFTER = 0.05
_LINGER = 0.5  # for what the run sent just before it was ended
_FAREWELL = 4096  # a host that has hung up misses nothing in so few bytes, such as TLS's goodbye

Handler = Callable[[socket.socket], None]


class Gateway:
    """Made in the keeper, where it may raise `Refused`. All else happens in the side process."""

    def __init__(self, request: Request, route: str, has_left: HasLeft = lambda _: False) -> None:
        self._has_left = has_left
        self.rules = hostrules.Rules(request.allow_host)
        self.tally = Tally(route)
        self._dialler = Dialler(self.rules, Upstream(request.environ if request.allow_host else {}))
        self._workers = Workers(CONNECTION_LIMIT)
        self._backlog = Backlog()
        self._is_finishing = False
        self._notices: dict[str, bool] = {}  # text -> whether it is an alert
        self._told = 0
        self._reported = self.tally.account()
        self._report_at = 0.0

    def open(self) -> None:
        self._selector = selectors.DefaultSelector()
        bell, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self.watch(bell, partial(self._hear_bell, bell))
        self.tally.on_new_entry = self._ring

    def watch(self, fd: int | socket.socket, on_readable: Callable[[], None]) -> None:
        """From any thread. `on_readable` runs in the loop, and must not wait for the network."""
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int | socket.socket) -> None:
        self._selector.unregister(fd)

    def listen(self, listener: socket.socket, handle: Handler) -> None:
        listener.setblocking(False)
        self.watch(listener, partial(self._accept, listener, handle))

    def run(self, keeper: Channel) -> None:
        """Serve until the keeper says `finish`, or has gone. Then deliver what the run has sent."""
        self.watch(keeper.fd, lambda: None)
        while keeper.receive() is None and not keeper.ended:
            if time.monotonic() >= self._report_at:
                self._report_at = time.monotonic() + _REPORT_EVERY
                if not keeper.backlog:
                    self._report(keeper)
            keeper.push()
            self._turn(self._report_at - time.monotonic())
        self.unwatch(keeper.fd)
        self._drain(keeper)
        self._report(keeper)

    def _drain(self, keeper: Channel) -> None:
        """What is left afterwards is reset by this process's exit."""
        self._is_finishing = True
        self._backlog.begin_draining()
        began, give_up = time.monotonic(), float("inf")
        while (now := time.monotonic()) < give_up:
            has_news = self._turn(0) and now < began + _LINGER
            if not (has_news or self._backlog.is_draining()):
                break
            time.sleep(min(0.001 + (now - began) / 10, 0.05))
            if keeper.receive() or keeper.ended:
                give_up = min(give_up, time.monotonic() + _LINGER)
        for host, port, _ in self._backlog.uploads():
            self._note_cut(host, port)
        for host, port in self._backlog.dials.copy().values():
            self.tally.failed(host, port, OSError("it had not answered when the run ended"))

    def _report(self, keeper: Channel) -> None:
        for text, is_alert in list(self._notices.copy().items())[self._told :]:
            self._told += 1
            keeper.send("notice", text=text, is_alert=is_alert)
        if (account := self.tally.account()) != self._reported:
            keeper.send("report", fields={"network": account})
            self._reported = account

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
        self._backlog.connections[connection] = None
        if not self._workers.start(partial(self._handle, connection, handle)):
            self._notice(
                f"the gateway dropped connections: it carries {CONNECTION_LIMIT} at a time"
            )
            del self._backlog.connections[connection]
            break_off(connection)
            connection.close()

    def _handle(self, connection: socket.socket, handle: Handler) -> None:
        try:
            connection.setblocking(True)
            handle(connection)
        except (OSError, Denied):
            break_off(connection)
        finally:
            del self._backlog.connections[connection]
            connection.close()

    def admit(self, host: str, port: int) -> None:
        """Raises `Denied`, and counts that, unless the rules allow it."""
        if not self.rules.allows(host, port):
            self.tally.denied(host, port, denial := not_allowed(host, port))
            raise denial

    def dial(self, host: str, port: int) -> socket.socket:
        """Raises `Denied` or `OSError`, and counts that."""
        self.admit(host, port)
        self._backlog.dials[attempt := object()] = (host, port)
        try:
            return self._dialler.dial(host, port)
        except Denied as denial:
            self.tally.denied(host, port, denial)
            raise
        except OSError as error:
            self.tally.failed(host, port, error)
            raise
        finally:
            del self._backlog.dials[attempt]

    def forward(self, host: str, port: int, inner: socket.socket) -> None:
        with self.dial(host, port) as outer:
            self.carry(host, port, inner, outer)

    def carry(
        self, host: str, port: int, inner: socket.socket, outer: socket.socket, first: bytes = b""
    ) -> None:
        self.tally.reached(host, port)
        by_name = not hostrules.as_address(host) and host != hostrules.LOCALHOST
        try:
            pump = Pump(
                inner, outer, self._has_left, first, Screen(host, port) if by_name else None
            )
            self._pump(inner, host, port, pump, pump.request)
        except Denied as denial:
            self.tally.denied(host, port, denial)
            raise

    def carry_in(self, outer: socket.socket, inner: socket.socket, has_left: HasLeft) -> None:
        """For a client on the host's loopback, at a published port."""
        pump = Pump(outer, inner, has_left)
        self._pump(outer, hostrules.LOCALHOST, outer.getsockname()[1], pump, pump.reply)

    def _pump(
        self, accepted: socket.socket, host: str, port: int, pump: Pump, outward: Direction
    ) -> None:
        self._backlog.connections[accepted] = (host, port, outward)
        pump.run()
        if not outward.is_over or (self._is_finishing and outward.refused > _FAREWELL):
            self._note_cut(host, port)

    def _note_cut(self, host: str, port: int) -> None:
        """The run cannot learn of it any more, so the user must."""
        self.tally.failed(host, port, OSError("the connection was reset with data undelivered"))
        place = hostrules.join(harmless(host), port)
        text = f"not all that the run sent to {place} could be delivered; the connection was reset"
        self._notice(text, is_alert=True)

    def _notice(self, text: str, is_alert: bool = False) -> None:
        if len(self._notices) < ENTRY_LIMIT:
            self._notices[text] = is_alert
            self._ring()

    def _ring(self) -> None:
        """From any thread: have the loop report soon."""
        try:
            os.write(self._bell, b"!")
        except BlockingIOError:
            pass

    def _hear_bell(self, bell: int) -> None:
        os.read(bell, 1 << 16)
        self._report_at = min(self._report_at, time.monotonic() + _REPORT_NEWS_AFTER)
