"""The client as a process of its own: it forks the keeper, and stands for the run to its caller."""

from __future__ import annotations

import os
import signal
from functools import partial

from sandbox.cli.output import tell
from sandbox.launch import Launch
from sandbox.report import Report
from sandbox.supervisor.client import Client
from sandbox.supervisor.keeper import CANCELLING_SIGNALS, become_keeper
from sandbox_platform import forking, host
from sandbox_platform.channel import Channel
from sandbox_platform.loop import Loop

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Foreground:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._loop = Loop()
        self._parent = os.getppid()
        self._keeper_pid: int | None = None
        self._told: set[str] = set()
        self.cancelled_by: int | None = None
        self.cancel_grace: float | None = None  # a cap on the grace after a cancelling signal
        self.follows_parent = False  # the death of our parent cancels the run, without grace

    def run(self) -> Report:
        # Handlers come before the fork, and act only from the loop, so no signal is lost.
        for number in CANCELLING_SIGNALS:
            if number not in self._launch.ignored_signals:  # as under nohup
                self._loop.on_signal(number, partial(self._cancel, number))
        for number in PASSED_ON:
            self._loop.on_signal(number, partial(self._pass_on, number))
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._client = self._fork_keeper()
        self._client.on_notice = self._notice
        if self.follows_parent:
            self._follow_parent()
        report = self._client.wait()
        for text in report["notices"]:
            self._notice(text)
        self._loop.run_until(lambda: self._keeper_pid is None, host.now() + 2)
        return report

    def _fork_keeper(self) -> Client:
        to_keeper, keeper_end = Channel.pair()
        to_init, init_end = Channel.pair()
        try:
            self._keeper_pid = forking.spawn(
                partial(become_keeper, self._launch, keeper_end, init_end)
            )
        except OSError as error:
            keeper_end.send("crashed", error=f"cannot fork: {error.strerror}")
        keeper_end.close()
        init_end.close()
        # Only the run may hold the caller's pipes, or their ends would be seen late.
        self._launch.close(keep=["report"])
        forking.silence([0, 1])
        return Client(self._launch, self._loop, to_keeper, to_init)

    def _cancel(self, number: int) -> None:
        again = self.cancelled_by is not None
        self.cancelled_by = self.cancelled_by or int(number)
        self._client.cancel(int(number), grace=0.0 if again else self.cancel_grace)

    def _follow_parent(self) -> None:
        def check() -> None:
            if os.getppid() != self._parent:
                self._client.cancel(grace=0.0)

        self._loop.on_signal(signal.SIGURG, check)
        host.signal_when_parent_exits(signal.SIGURG)
        check()

    def _pass_on(self, number: int) -> None:
        self._client.send_signal(number)

    def _notice(self, text: str) -> None:
        if text not in self._told and not self._launch.policy.quiet:
            self._told.add(text)
            tell([f"notice: {text}"])

    def _reap(self) -> None:
        """Any child: as pid 1 of a container we inherit every orphan."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if found[0] == self._keeper_pid:
                    if os.WIFSTOPPED(found[1]):
                        os.kill(found[0], signal.SIGCONT)
                    else:
                        self._keeper_pid = None
        except ChildProcessError:
            pass
