"""The client as a process of its own: it starts the keeper, and stands for the run."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from sandbox.cli.keepers import start_keeper
from sandbox.cli.output import refuse, tell
from sandbox.cli.stand_in import StandIn
from sandbox.core.plan import Launch
from sandbox.features.streams import terminal
from sandbox.records.model import EXIT_UNVERIFIED, Report, notices_to_tell
from sandbox_platform import host
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import forking
from sandbox_platform.posix.forking import reap

if TYPE_CHECKING:
    from sandbox.cli.terminal_bridge import Bridge
    from sandbox.client.client import Client
    from sandbox.client.launching import Launcher


def _why_nobody_is_asked(number: int) -> str:
    what = "its output" if number == 1 else f"its descriptor {number}"
    way_out = "use --log in place of the pipe" if number == 1 else f"close it with {number}>&-"
    return (
        f"you will not be asked about this run, since {what} is a pipe or a socket, through "
        f"which it could draw over a question; {way_out}, or open hosts with `sandbox allow`"
    )


class Foreground(StandIn):
    """One run of the command line, with its signals and its terminal."""

    client: Client

    def __init__(
        self, launch: Launch, launcher: Launcher | None = None, afterwards: Sequence[str] = ()
    ) -> None:
        """The modules in `afterwards` can be used after the run and `load_the_rest`."""
        super().__init__(launch.plan.inherited.ignored_signals)
        self._launch = launch
        self._launcher = launcher
        self._afterwards = afterwards
        self.load_the_rest: Callable[[], object] = lambda: None
        self._bridge: Bridge | None = None
        self._keeper_pid: int | None = None
        self._told: set[str] = set()

    def run(self) -> Report:
        self._catch_signals()
        self.loop.on_signal(signal.SIGCHLD, self._reap)
        self._bridge = self._make_bridge()
        asker = None
        if self._bridge and self._launch.plan.has_person:
            from sandbox.cli.asking import Asker

            asker = Asker(self._bridge, self.loop, self._launch.plan, self._say)
        self.client = self._start_keeper()
        self.client.on_notice, self.client.on_launch = self._notice, self._on_launch
        if asker:
            asker.serve(self.client)
        if not self._launch.policy.quiet:
            self.client.on_progress = self._show
        try:
            self._check_wanted()
            report = self._wait_on_terminal(self._bridge) if self._bridge else self.client.wait()
        except OSError as error:  # the keeper ends the run once we have gone
            tell([f"lost sight of the run: {in_words(error)}"])
            os._exit(EXIT_UNVERIFIED)
        for text in notices_to_tell(report, self._launch.policy.quiet):
            self._say(text)
        if self.client.is_cleared:
            self.loop.run_until(lambda: self._keeper_pid is None, host.now() + 2)
        return report

    def _make_bridge(self) -> Bridge | None:
        launch = self._launch
        if launch.plan.dry_run or not terminal.is_in_reach(launch.descriptors.fds.values()):
            return None
        from sandbox.cli import job_control  # noqa: F401  (needed after the launch)
        from sandbox.cli.terminal_bridge import Bridge, no_terminal
        from sandbox.features.streams.terminal.real import RealTerminal

        real = RealTerminal.find(launch.descriptors.fds)
        try:
            if real:
                asks = launch.policy.ask and real.has_person
                notices = list(launch.plan.notices or ())
                if asks and (number := real.way_around(launch.descriptors.fds)):
                    asks = False
                    notices.append(_why_nobody_is_asked(number))
                self._launch = launch.with_plan(has_person=asks, notices=notices)
                return Bridge(
                    real,
                    launch.descriptors,
                    self.loop,
                    launch.watches_output,
                    asks,
                    launch.is_world,
                )
        except OSError as error:
            if real and real.numbers:
                refuse(no_terminal(error))
        return None

    def _wait_on_terminal(self, bridge: Bridge) -> Report:
        from sandbox.cli.job_control import RunJobs

        try:
            bridge.start(jobs := RunJobs(bridge, self, self.client))
            report = self.client.wait()
            bridge.finish(report, lambda: self.cancelled_by)
        finally:
            bridge.close()
        typed = jobs.finish(report)
        self.cancelled_by = self.cancelled_by or typed
        return report

    def _start_keeper(self) -> Client:
        launch = self._launch

        def load_client() -> None:  # beside the set-up, at whose end the keeper waits for us
            from sandbox.client.client import finishing_modules

            names = [*finishing_modules(launch), *self._afterwards]
            # The carry's code takes a tenth of a start to load, and few clients come to need it.
            if launch.policy.has_copy and not launch.may_write_our_code:
                from sandbox.core.unchanged import load_unchanged

                self.load_the_rest = partial(load_unchanged, names, since=time.time_ns())
            else:
                for name in names:
                    import_module(name)

        started = start_keeper(launch, self._launcher, load_client)
        self._keeper_pid, to_keeper, to_init = started
        from sandbox.client import client

        forking.forbid_imports()
        # Only the run may hold the caller's pipes, or their ends would be seen late.
        launch.descriptors.close(keep=["report"])
        forking.silence([0, 1])
        return client.Client(launch, self.loop, to_keeper, to_init, self.load_the_rest)

    def _on_launch(self, draft: Report) -> None:
        if self._bridge:
            self._bridge.on_launch()

    def _notice(self, text: str, is_alert: bool) -> None:
        if is_alert or not self._launch.policy.quiet:
            self._say(text)

    def _say(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._show_notice(text)

    def _show_notice(self, text: str) -> None:
        self._show(f"notice: {text}")

    def _show(self, line: str) -> None:
        say = partial(tell, [line])
        if self._bridge:
            self._bridge.say(say)
        else:
            say()

    def _reap(self) -> None:
        """Any child: as pid 1 of a container we inherit every orphan."""

        def on_exit(pid: int, status: int) -> None:
            if pid == self._keeper_pid:
                self._keeper_pid = None
                # A child that it had only just forked may be stopped, with its end of the channel.
                self.client.keeper.hang_up()

        reap(on_exit, lambda pid: pid == self._keeper_pid)
