"""Trying one seal for real: init and the command's process are set up, and wait.

Nothing of the command's runs until the keeper says so, so a choice that fails half-way can be
undone and the next one tried.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sandbox.supervisor.init import become_init
from sandbox.supervisor.init_link import InitLink
from sandbox.supervisor.spec import Launch
from sandbox_platform import host
from sandbox_platform.contract import Backend, Refused, Request, Seal, Unavailable
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

_SET_UP_LIMIT = 60.0
_ABORT_LIMIT = 2.0


class Interrupted(Exception):
    """The run was cancelled while it was being set up."""


class Stage(NamedTuple):
    enclosure: Seal
    init_pid: int
    init: InitLink
    leader: int
    command: Channel  # ends at the exec, unless it brings `exec_failed`


class Stager:
    def __init__(
        self,
        launch: Launch,
        loop: Loop,
        client_to_init: Channel,
        is_interrupted: Callable[[], bool],
    ) -> None:
        self._launch = launch
        self._loop = loop
        self._client_to_init = client_to_init
        self._is_interrupted = is_interrupted

    def attempt(self, request: Request, backend: Backend, seal: str) -> Stage:
        """On failure nothing is left of the attempt."""
        enclosure = host.create_seal(seal, request, backend)
        to_init, init_end = Channel.pair()
        to_command, command_end = Channel.pair()

        def be_init() -> int:
            to_init.close()
            to_command.close()
            channels = (init_end, self._client_to_init, command_end)
            return become_init(self._launch, request.run_id, backend, enclosure, *channels)

        pid = None
        try:
            try:
                pid = _fork_into(enclosure, be_init)
            finally:
                init_end.close()
                command_end.close()
            return self._await_ready(enclosure, pid, InitLink(to_init), to_command)
        except BaseException:
            for channel in (to_init, to_command):
                self._loop.forget(channel)
                channel.close()
            if pid is not None:
                abort(pid)
            for layer in reversed(enclosure.layers):
                layer.release()
            raise

    def _await_ready(self, enclosure: Seal, pid: int, init: InitLink, command: Channel) -> Stage:
        def continue_init() -> None:
            if host.take_stop(pid):
                os.kill(pid, signal.SIGCONT)

        self._loop.on_signal(signal.SIGCHLD, continue_init)
        for layer in enclosure.layers:
            layer.adopt(pid)
        init.channel.send("proceed")
        heard: list[Message] = []
        self._loop.on_message(init.channel, init.hear)
        self._loop.on_message(command, heard.append)

        def settled() -> bool:
            ready = bool(heard) and init.leader is not None
            return ready or command.ended or init.channel.ended or self._is_interrupted()

        self._loop.run_until(settled, host.now() + _SET_UP_LIMIT)
        self._loop.forget(command)
        if self._is_interrupted():
            raise Interrupted
        word = heard[0] if heard else command.receive()
        if word and word["event"] == "failed":
            if word["unavailable"]:
                raise Unavailable(word["reason"], *word["unavailable"])
            raise Refused(word["reason"])
        leaders = host.children(pid) if enclosure.owns_pids else [init.leader]
        if not word or init.channel.ended or not leaders or leaders[0] is None:
            # Not `Unavailable`: a stray kill must not win the run a weaker seal.
            raise Refused("init died or hung while the run was being set up")
        for layer, (notices, open_ways, enforcement) in zip(
            enclosure.layers, word["notes"], strict=True
        ):
            layer.notices += notices
            layer.open_ways += open_ways
            layer.enforcement |= enforcement
        return Stage(enclosure, pid, init, leaders[0], command)


def _fork_into(enclosure: Seal, body: Callable[[], int]) -> int:
    flags = 0
    for layer in enclosure.layers:
        flags |= layer.clone_flags
    try:
        return forking.spawn(body, partial(host.fork, flags))
    except OSError as error:
        if not flags:
            raise
        raise host.explain_refused_fork(error) from None


def abort(init_pid: int) -> None:
    """End and reap an init, not yet reaped, whose command has not started.

    The command's process, if there is one, exits when its pipe from init closes. As the keeper
    has no other child yet, and adopts that one, it can wait for all.
    """
    os.kill(init_pid, signal.SIGKILL)
    give_up = host.now() + _ABORT_LIMIT
    try:
        while host.now() < give_up:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.0005)
    except ChildProcessError:
        pass
