"""The fork server: a small process of its own, from which the library's keepers are forked.

The caller may have threads, so no Python code may run in a fork of it; and starting a new
interpreter for each run would cost ten times the run.

    server            nobody's child; exits once the caller has gone and its keepers with it
     ├─ keeper ...    one for each live run
     └─ spare         forked ahead of need; takes the next request, and becomes its keeper

A request is one byte on the shared socket, carrying descriptors: the keeper's channel, init's
channel, and those of the launch. The launch itself follows on the keeper's channel.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable

from sandbox.supervisor import interpreter
from sandbox.supervisor.keeper import become_keeper
from sandbox.supervisor.protocol import Assignment, Here
from sandbox.supervisor.spec import Descriptors, Launch
from sandbox_platform import host
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, receive_with_fds
from sandbox_platform.posix.forking import reap
from sandbox_platform.posix.loop import Loop

READY = b"ready"
_MOST_SPARES_LOST = 8
_TAKEN, _NO_MORE = b"+", b"."


def main(requests: int) -> None:
    """Where `supervisor.bootstrap` enters: load all that keepers need, and serve requests."""
    for name in (
        "sandbox.changes.protection",
        "sandbox.gateway.program",  # for a run whose gateway stays a fork
        "sandbox.policy.profiles",
        "sandbox.supervisor.commands",
        "sandbox.supervisor.gateway_link",
        "sandbox.supervisor.runner",
        "unicodedata",
        "sandbox_platform.posix.gitfolders",
    ):
        __import__(name)
    host.preload()
    bootstrap = sys.modules["__main__"]
    bootstrap.keep("sandbox.gateway")
    interpreter.kept_code = bootstrap.kept
    if os.fork():
        os.write(1, READY)
        os._exit(0)  # so that the caller, which waits for this, has no child of ours
    forking.allow_many_descriptors()  # the kernel drops those of a request that do not fit
    forking.close_all_but([requests])
    os.set_inheritable(requests, False)
    os.set_blocking(requests, True)  # it is not, if the caller has set a default socket timeout
    host.take_role("sandbox-server")
    gc.freeze()  # a collection in a fork would copy every page that it looks at
    _Server(requests, bootstrap.distrust_changes).run()
    os._exit(0)


class _Server:
    """The fork server's main process, which keeps one spare ready and reaps the keepers."""

    def __init__(self, requests: int, distrust_changes: Callable[[int], None]) -> None:
        self._requests = requests
        self._distrust_changes = distrust_changes
        self._spares_lost = 0  # in a row, before they took a request
        self._news, self._news_from_spare = os.pipe()
        os.set_blocking(self._news, False)
        self._children: set[int] = set()
        self._spare: int | None = None
        self._wanted = True

    def run(self) -> None:
        loop = Loop(self_waking=True)
        loop.wake_on(self._news)
        loop.on_signal(signal.SIGCHLD, lambda: reap(self._on_exit, lambda pid: True))
        loop.on_readable(self._news, self._take_news)
        while self._wanted or self._children:
            if self._wanted and self._spare is None:
                try:
                    self._spare = forking.spawn(self._be_spare)
                    self._children.add(self._spare)
                except OSError:
                    break  # no room to fork: the caller sees the socket close, and says so
            loop.turn(None)

    def _take_news(self) -> None:
        try:
            self._wanted = os.read(self._news, 1) != _NO_MORE
        except BlockingIOError:
            return
        self._spare, self._spares_lost = None, 0

    def _on_exit(self, pid: int, status: int) -> None:
        self._children.discard(pid)
        if pid == self._spare:
            self._spares_lost += 1
            self._take_news()
            self._spare = None
            if self._spares_lost > _MOST_SPARES_LOST:  # the caller will start another server
                self._wanted = False
                forking.silence([self._requests])

    def _be_spare(self) -> None:
        requests = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, self._requests)
        byte, fds = receive_with_fds(requests, 1)
        requests.close()
        try:
            os.write(self._news_from_spare, _TAKEN if byte else _NO_MORE)
        except BrokenPipeError:
            pass
        if not fds:
            return
        client, client_to_init = Channel(fds[0]), Channel(fds[1])
        client.send(Here())
        if isinstance(message := client.wait(), Assignment):
            self._distrust_changes(message.exposed_since)
            interpreter.exposed_since = message.exposed_since
            descriptors = Descriptors(message.numbers, message.roles, fds[2:])
            launch = Launch(message.sandbox, message.command, descriptors)
            become_keeper(launch, client, client_to_init)
