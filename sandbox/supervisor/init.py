"""Init: the command's parent. It reaps, says when no child is left, and is the last resort.

It hears, from the keeper or the client:

    proceed                   the keeper has done its part of the set-up
    start   deadline          let the command exec
    ending  kill_at           someone has begun the teardown
    signal  number, group     pass a signal on to the command
    release                   the command's pid is no longer needed

and tells both: started, stopped (signal), empty (cpu_s), exited (status, at).
"""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import termios
from functools import partial
from typing import Any

from sandbox.report.model import EXIT_FAILED
from sandbox.supervisor.command import become_command, report_failure
from sandbox.supervisor.spec import Launch
from sandbox.supervisor.teardown import Teardown
from sandbox_platform import host
from sandbox_platform.contract import Backend, Lineage, Refused, Seal, Unavailable
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

SLACK = 2.0  # how long init leaves a job to the keeper, or the client, before doing it itself


def become_init(
    launch: Launch,
    run_id: str,
    backend: Backend,
    enclosure: Seal,
    keeper: Channel,
    client: Channel,
    command_to_keeper: Channel,
) -> int:
    waker = host.Waker()
    os.setsid()
    if keeper.wait() is None:
        return EXIT_FAILED
    adopts = backend.adopts_orphans or enclosure.owns_pids

    def command() -> int:
        os.close(go_write)
        keeper.close()
        client.close()
        return become_command(launch, run_id, enclosure, command_to_keeper, go_read)

    try:
        go_read, go_write = os.pipe()
        if adopts:
            host.become_subreaper()
        for layer in enclosure.layers:
            layer.in_init()
        if "terminal" in launch.handles:
            fcntl.ioctl(launch.handles["terminal"], termios.TIOCSCTTY, 0)
        leader = forking.spawn(command, backend.fork)
    except (Unavailable, Refused, OSError) as error:
        report_failure(command_to_keeper, error)
        return EXIT_FAILED
    host.take_role("sandbox-init")
    host.refuse_tracing()
    terminal = [launch.handles["terminal"]] if "terminal" in launch.handles else []
    borrowed = [fd for layer in enclosure.layers for fd in layer.init_fds()]
    forking.close_all_but(
        [keeper.fd, client.fd, go_write, *terminal, *borrowed, *backend.init_fds()]
    )
    for layer in enclosure.layers:
        layer.beside_command()
    forking.forbid_imports()
    keeper.send("forked", pid=leader)
    backend.follow(Lineage(os.getpid() if adopts else None, None, leader))
    return Init(launch, backend, adopts, leader, keeper, client).run(go_write, waker)


class Init:
    def __init__(
        self,
        launch: Launch,
        backend: Backend,
        adopts: bool,
        leader: int,
        keeper: Channel,
        client: Channel,
    ) -> None:
        self._policy = launch.policy
        self._backend = backend
        self._adopts = adopts
        self._leader = leader
        self._keeper = keeper
        self._client = client
        self._loop = Loop(self_waking=True)
        self._status: int | None = None
        self._finished = False
        self._step_in_at: float | None = None
        self._signalled = False

    def run(self, go: int, waker: host.Waker) -> int:
        start = self._keeper.wait()
        if start is None or start["event"] != "start":
            os.close(go)  # the command's process sees this and exits
            os.waitpid(self._leader, 0)
            return EXIT_FAILED
        self._client.send("started")  # first, so that the client never wrongly says "not started"
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        try:
            os.write(go, b"!")
        except BrokenPipeError:
            pass
        os.close(go)
        for channel in (self._keeper, self._client):
            self._loop.on_message(channel, self._on_message, self._on_death)
        if start["deadline"] is not None:
            self._step_in_by(start["deadline"] + SLACK)
        self._reap()
        waker.rest()
        while not self._finished:
            if self._step_in_at is not None and host.now() >= self._step_in_at:
                waker.resume()
                return self._step_in()
            self._loop.turn(self._step_in_at)
        return 0

    def _on_message(self, message: Message) -> None:
        if message["event"] == "ending":
            self._signalled = True
            self._step_in_at = message["kill_at"] + SLACK
        elif message["event"] == "release":
            os.waitpid(self._leader, os.WNOHANG)
            self._finished = True
        elif message["event"] == "signal" and self._status is None:  # unreaped, so still ours
            send = partial(os.killpg if message["group"] else os.kill, self._leader)
            try:
                send(message["number"])
            except OSError:
                pass

    def _on_death(self) -> None:
        alone = self._keeper.ended and self._client.ended
        self._step_in_by(host.now() + (0 if alone else SLACK))

    def _step_in_by(self, when: float) -> None:
        if not self._signalled:
            self._step_in_at = when if self._step_in_at is None else min(when, self._step_in_at)

    def _reap(self) -> None:
        known = self._status is not None
        if not known and (number := host.take_stop(self._leader)) and not self._client.backlog:
            self._client.send("stopped", signal=number)
        if not self._adopts:
            # While the command stays a zombie, nobody else can get the id of its group.
            self._status = self._status if known else host.peek_exit(self._leader)
        elif self._reap_children() and not self._finished:
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            self._tell("empty", cpu_s=usage.ru_utime + usage.ru_stime)
            self._finished = True
        if self._status is not None and not known:
            self._tell("exited", status=self._status, at=host.now())
            self._step_in_by(host.now() + SLACK)

    def _reap_children(self) -> bool:
        """True on ECHILD: every descendant of a subreaper ends as its child, so none is left."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG | host.WAIT_ALL))[0]:
                if reaped[0] == self._leader and self._status is None:
                    self._status = reaped[1]
        except ChildProcessError:
            return True
        return False

    def _tell(self, event: str, **fields: Any) -> None:
        self._keeper.send(event, **fields)
        self._client.send(event, **fields)

    def _step_in(self) -> int:
        def gone() -> bool:
            return self._finished if self._adopts else self._status is not None

        teardown = Teardown(self._loop, self._backend, gone)
        if not self._signalled:
            teardown.kill_at = host.now() + self._policy.grace
            teardown.terminate(self._policy.signal)
        teardown.kill()
        return 0 if self._finished else EXIT_FAILED
