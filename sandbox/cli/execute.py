"""`sandbox exec`: this process as the client of one command in an open sandbox."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NoReturn

from sandbox.cli.job_control import CommandJobs
from sandbox.cli.output import tell
from sandbox.cli.run import exit_as, in_github_step, inherited_fds
from sandbox.cli.stand_in import StandIn
from sandbox.cli.terminal_bridge import Bridge, no_terminal
from sandbox.client.connection import CommandClient, Connection, command_spec
from sandbox.core.plan import CommandSpec, Descriptors, watches_output
from sandbox.errors import SandboxError
from sandbox.features.streams.terminal.real import RealTerminal
from sandbox.policy.options import Policy
from sandbox.records import messages
from sandbox.records.choosing import choose
from sandbox.records.model import Report, notices_to_tell
from sandbox.records.runs import Runs
from sandbox.text import command_line, quoted
from sandbox_platform import host
from sandbox_platform.posix import forking

_MOST_NAMED = 5


def execute(
    wanted: str | None,
    options: Mapping[str, object],
    command: Sequence[str],
    cwd: str | None,
    keeps: bool,
) -> NoReturn:
    """Raises `SandboxError` or `OSError` if the command is not started."""
    fds = inherited_fds()
    argv = [os.fsencode(word) for word in command]
    spec = command_spec(Policy(**options), argv, host.environ_at_exec(), cwd=cwd, keeps=keeps)
    (descriptors := Descriptors()).copy_from(fds)
    forking.close_each([fd for fd in fds if fd > 2])
    visit = _Visit(wanted, spec, descriptors)
    if in_github_step():
        from sandbox.cli.github import Step

        with Step(visit, descriptors.fds, spec.policy.quiet) as step:
            step.report = report = visit.run()
    else:
        report = visit.run()
    tell(_closing_lines(report, spec.policy.quiet))
    exit_as(report, visit.cancelled_by)


def _closing_lines(report: Report, quiet: bool) -> list[str]:
    lines = [f"notice: {text}" for text in notices_to_tell(report, quiet)]
    kept = report["cleanup"]["survivors"] if report["cleanup"]["verdict"] == "kept" else []
    names = [f"{each['pid']} {command_line(each['command'], 40)}" for each in kept[:_MOST_NAMED]]
    listing = f": {', '.join(names + ['...'] * (len(kept) > _MOST_NAMED))}" if kept else ""
    summary = messages.summary(report)
    return lines + [
        line + listing * (line == summary) for line in messages.closing_lines(report, quiet)
    ]


class _Visit(StandIn):
    """One command in a sandbox that another process holds open, with our signals and terminal."""

    def __init__(self, wanted: str | None, spec: CommandSpec, descriptors: Descriptors) -> None:
        super().__init__(forking.ignored_signals())
        with Runs(lambda text: None) as runs:
            if wanted and not runs.fitting(wanted):
                raise SandboxError(
                    f"there is no run {quoted(wanted)}; `sandbox ps --all` lists them. "
                    "If that is the command, put -- before it"
                )
            record = choose(runs, wanted)
        self._connection = Connection.join(record.id)
        self._init: int = record.location["init"][0]
        self._is_world = bool(record.location.get("is_world"))
        self._spec = spec
        self._descriptors = descriptors

    def run(self) -> Report:
        self._catch_signals()
        with ExitStack() as held:
            if bridge := self._make_bridge():
                held.callback(bridge.close)
            direct = bridge.real.numbers if bridge else []
            self.client = client = CommandClient(self._spec, self._descriptors.fds, direct)
            held.callback(client.close)
            self._descriptors.close()
            forking.forbid_imports()
            client.start(self._connection, self.loop)
            forking.silence([0, 1])
            self._check_wanted()
            if bridge is None:
                report = client.wait()
                client.leave()
                return report
            jobs = CommandJobs(bridge, self, client, self._init)
            bridge.start(jobs)
            client.on_launch = lambda draft: bridge.on_launch()
            report = client.wait()
            bridge.finish(report, lambda: self.cancelled_by)
            client.leave([bridge.master] if bridge.is_open else [])
        typed = jobs.finish(report)
        self.cancelled_by = self.cancelled_by or typed
        return report

    def _make_bridge(self) -> Bridge | None:
        """Output that an option watches goes through pipes, and only input through the PTY."""
        is_watched = watches_output(self._spec.policy)
        if not (real := RealTerminal.find(self._descriptors.fds)):
            return None
        real.numbers = [number for number in real.numbers if not (is_watched and number in (1, 2))]
        if not real.numbers:
            return None
        try:
            bridge = Bridge(real, self._descriptors, self.loop, is_world=self._is_world)
        except OSError as error:
            raise SandboxError(no_terminal(error)) from None
        if not is_watched:
            # The sandbox may have been opened from another kind of terminal, or from none.
            kind = [entry for entry in host.environ_at_exec() if entry.startswith(b"TERM=")]
            assigned = [*(self._spec.assigned or ()), *kind]
            self._spec = self._spec._replace(terminal=real.numbers[0], assigned=assigned)
        return bridge
