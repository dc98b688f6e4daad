"""The client as a process of its own: it forks the keeper, and stands for the run to its caller."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sandbox.cli.output import tell
from sandbox.cli.refusal import refuse
from sandbox.report.model import EXIT_UNVERIFIED, Report, notices_to_tell
from sandbox.streams import terminal
from sandbox.supervisor import client
from sandbox.supervisor.client import Client
from sandbox.supervisor.keeper import CANCELLING_SIGNALS, become_keeper
from sandbox.supervisor.protocol import Crashed
from sandbox.supervisor.spec import Launch
from sandbox_platform import host
from sandbox_platform.contract.causes import in_words, shortage_advice
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.loop import Loop
from sandbox_platform.posix.reaping import reap

if TYPE_CHECKING:
    from sandbox.cli.terminal_bridge import Bridge

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Foreground:
    """One run of the command line, with its signals and its terminal."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._loop = Loop()
        self._bridge: Bridge | None = None
        self._keeper_pid: int | None = None
        self._told: set[str] = set()
        self.cancelled_by: int | None = None
        self.cancel_grace: float | None = None  # a cap on the grace after a cancelling signal
        # Asked five times a second; False ends the run, without grace.
        self.wanted: Callable[[], bool] | None = None

    def run(self) -> Report:
        # Handlers come before the fork, and act only from the loop, so no signal is lost.
        for number in CANCELLING_SIGNALS:
            if number not in self._launch.sandbox.inherited.ignored_signals:  # as under nohup
                self._loop.on_signal(number, partial(self._cancel, number))
        for number in PASSED_ON:
            self._loop.on_signal(number, partial(self._pass_on, number))
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._bridge = self._make_bridge()
        client.preload(self._launch.policy)
        self._client = self._fork_keeper()
        self._client.on_notice = self._notice
        try:
            self._check_wanted()
            report = self._wait_on_terminal(self._bridge) if self._bridge else self._client.wait()
        except OSError as error:  # the keeper ends the run once we have gone
            tell([f"lost sight of the run: {in_words(error)}"])
            os._exit(EXIT_UNVERIFIED)
        for text in notices_to_tell(report, self._launch.policy.quiet):
            self._say(text)
        if self._client.is_cleared:
            self._loop.run_until(lambda: self._keeper_pid is None, host.now() + 2)
        return report

    def _make_bridge(self) -> Bridge | None:
        launch = self._launch
        if launch.sandbox.dry_run or not terminal.is_in_reach(launch.descriptors.fds.values()):
            return None
        from sandbox.cli.terminal_bridge import Bridge
        from sandbox.streams.terminal.real import RealTerminal

        real = RealTerminal.find(launch.descriptors.fds)
        try:
            return Bridge(real, launch, self._loop) if real else None
        except OSError as error:
            if real and real.numbers:
                cause = f"cannot give the run a terminal of its own ({error.strerror})"
                way_out = "mount /dev/pts, or redirect the command's streams"
                refuse(f"{cause}; {shortage_advice(error.errno) or way_out}")
            return None

    def _wait_on_terminal(self, bridge: Bridge) -> Report:
        try:
            bridge.start(self._client, self._cancel)
            report = self._client.wait()
            typed = bridge.finish(report, lambda: self.cancelled_by)
        finally:
            bridge.close()
        self.cancelled_by = self.cancelled_by or typed
        return report

    def _fork_keeper(self) -> Client:
        to_keeper, keeper_end = Channel.pair()
        to_init, init_end = Channel.pair()
        try:
            self._keeper_pid = forking.spawn(
                partial(become_keeper, self._launch, keeper_end, init_end)
            )
        except OSError as error:
            keeper_end.send(Crashed(f"cannot fork: {error.strerror}"))
        forking.forbid_imports()
        keeper_end.close()
        init_end.close()
        # Only the run may hold the caller's pipes, or their ends would be seen late.
        self._launch.descriptors.close(keep=["report"])
        forking.silence([0, 1])
        return Client(self._launch, self._loop, to_keeper, to_init)

    def _cancel(self, number: int) -> None:
        again = self.cancelled_by is not None
        self.cancelled_by = self.cancelled_by or int(number)
        self._client.cancel(int(number), grace=0.0 if again else self.cancel_grace)

    def _check_wanted(self) -> None:
        if self.wanted is None:
            return
        if self.wanted():
            self._loop.at(host.now() + 0.2, self._check_wanted)
        else:
            self._client.cancel(grace=0.0)

    def _pass_on(self, number: int) -> None:
        self._client.send_signal(number)

    def _notice(self, text: str, is_alert: bool) -> None:
        if is_alert or not self._launch.policy.quiet:
            self._say(text)

    def _say(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            say = partial(tell, [f"notice: {text}"])
            if self._bridge:
                self._bridge.say(say)
            else:
                say()

    def _reap(self) -> None:
        """Any child: as pid 1 of a container we inherit every orphan."""

        def on_exit(pid: int, status: int) -> None:
            if pid == self._keeper_pid:
                self._keeper_pid = None

        reap(on_exit, lambda pid: pid == self._keeper_pid)
