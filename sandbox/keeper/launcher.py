"""The launcher: a new interpreter with a bare environment, which makes keepers.

The library's caller may have threads, so no Python may run in a fork of it. And init is a fork of
its keeper, so whatever a keeper has in its memory reaches the inside of the seal.

    launcher          nobody's child; exits once the caller has gone and its keepers with it
     ├─ keeper ...    one for each live run
     └─ spare         forked ahead of need; it takes the next request, and is that run's keeper

It searches the caller's `sys.path`, but runs no `.pth` file or `sitecustomize`.

For the command line, which has only one run, the launcher is that run's keeper itself.

A fork costs what the process holds, so the launcher starts with only what every run needs. A keeper
that had to import more says so, and the launcher loads that for those to come.

`launching` is the other end, and says what a request is.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from sandbox.core import interpreter
from sandbox.core.plan import Descriptors, Launch
from sandbox.core.protocol import LAUNCHER_IS_UP, MORE_DESCRIPTORS, Assignment, Here, Loaded, Taken
from sandbox.keeper.keeper import become_keeper
from sandbox_platform import host, mechanisms
from sandbox_platform.contract.messages import Message, prepare_loaders
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, receive_with_fds
from sandbox_platform.posix.loop import Loop

_MOST_SPARES_LOST = 8

_bootstrap: Any = sys.modules["__main__"]


def keep_one(requests: int) -> NoReturn:
    """Where `bootstrap` enters for the command line, with every signal blocked."""
    forking.allow_many_descriptors()  # the kernel drops those of a request that do not fit
    _leave_console(keeping=[2, requests])
    _keep_run(_take_request(socket.socket(fileno=requests)))
    os._exit(0)


def keep_agent(requests: int) -> NoReturn:
    """The same for `sandbox agent`, whose client is still planning: that time is free."""
    with suppress(ImportError):  # the keeper says why it cannot be had
        import sandbox.keeper.commands  # noqa: F401
    keep_one(requests)


def serve(requests: int) -> NoReturn:
    """Where `bootstrap` enters for the library."""
    _bootstrap.keep_sources()
    interpreter.kept_sources = _bootstrap.kept
    if os.fork():
        os._exit(0)  # so that the caller has no child of ours
    os.chdir("/")
    forking.set_signal_mask([])
    forking.allow_many_descriptors()
    _leave_console(keeping=[requests])
    host.take_role("sandbox-server")
    mechanisms.warm_up()
    prepare_loaders()
    sys.dont_write_bytecode = True  # what it loads from now on, a keeper has loaded first
    gc.enable()
    _Launcher(socket.socket(fileno=requests)).run()
    os._exit(0)


def _leave_console(keeping: list[int]) -> None:
    with suppress(OSError):  # the caller has gone
        os.write(1, LAUNCHER_IS_UP)
    forking.close_all_but(keeping)


class _Launcher:
    """Keeps one spare ready, and reaps the keepers."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._scheduling = host.scheduling()
        self._loop = Loop(self_waking=True)
        self._spare: Channel | None = None
        self._spares_lost = 0  # in a row, before they took a request
        self._has_children = False

    def run(self) -> None:
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._fork_spare()
        self._loop.run_until(lambda: not (self._spare or self._has_children))

    def _fork_spare(self) -> None:
        gc.freeze()  # a collection in a fork would copy every page that it looks at
        try:
            ours, theirs = Channel.pair()
            try:
                forking.spawn(partial(self._be_spare, theirs))
            finally:
                theirs.close()
        except OSError:  # no room
            self._stop()
            return
        self._spare, self._has_children = ours, True
        self._loop.on_message(ours, partial(self._hear, ours), partial(self._lose, ours))

    def _be_spare(self, launcher: Channel) -> None:
        os.setsid()
        forking.close_all_but([self._requests.fileno(), launcher.fd])
        fds = _take_request(self._requests)
        taken_at = time.time_ns()  # no later run can start until we have sent `Taken`
        # Under Landlock any run can have lowered our priority, which its command would inherit.
        # The caller then sees its channel end, and starts another launcher.
        launcher.send(Taken(is_run := bool(fds) and host.scheduling() == self._scheduling))
        if is_run:
            _keep_run(fds, launcher, taken_at)

    def _hear(self, child: Channel, message: Message) -> None:
        match message:
            case Taken(is_run=True):
                self._spares_lost = 0
                self._fork_spare()
            case Taken():
                self._stop()
            case Loaded(modules, trusted_until):
                _bootstrap.distrust_changes(trusted_until)
                for name in modules:
                    with suppress(ImportError):  # a keeper that needs it says why it cannot be had
                        __import__(name)

    def _lose(self, child: Channel) -> None:
        child.close()
        if child is self._spare:
            self._spares_lost += 1
            if self._spares_lost <= _MOST_SPARES_LOST:
                self._fork_spare()
            else:
                self._stop()

    def _stop(self) -> None:
        """Take no more requests. A caller that has one starts another launcher."""
        self._spare = None
        self._requests.close()

    def _reap(self) -> None:
        self._has_children = not forking.reap(lambda pid, status: None, lambda pid: True)


def _take_request(requests: socket.socket) -> list[int]:
    """Its descriptors, or none if the caller has gone."""
    fds: list[int] = []
    with requests:
        while True:
            kind, more = receive_with_fds(requests, 1)
            fds += more
            if kind != MORE_DESCRIPTORS:
                return fds if kind else []


def _keep_run(fds: list[int], launcher: Channel | None = None, taken_at: int = 0) -> None:
    if len(fds) < 2:
        return
    client_to_init, client = Channel(fds.pop()), Channel(fds.pop())
    client.send(Here())
    if not isinstance(assignment := client.wait(), Assignment):
        return
    # A later run may start, and write to our code, while this one is still being set up.
    interpreter.exposed_since = trusted_until = assignment.exposed_since or taken_at
    _bootstrap.distrust_changes(trusted_until)
    # Bytecode that is written after an exposure would only be refused.
    sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode or assignment.exposed_since)
    forking.drop_pending_signals()  # they came before there was a run
    descriptors = Descriptors(assignment.numbers, assignment.roles, fds)
    known = len(sys.modules)

    def tell_launcher() -> None:
        if launcher:
            if len(sys.modules) > known:
                launcher.send(Loaded(list(sys.modules)[known:], trusted_until))
            launcher.close()

    launch = Launch(assignment.plan, assignment.command, descriptors)
    become_keeper(launch, client, client_to_init, tell_launcher, [launcher.fd] if launcher else [])
