"""The keeper's paperwork: the record, the report, and the client's copy of both."""

from __future__ import annotations

import os

from sandbox import atomic
from sandbox.report import model as report
from sandbox.report.model import Report
from sandbox.state import folder as state_folder
from sandbox.state.folder import StateFolder
from sandbox.supervisor import closing
from sandbox.supervisor.control import ControlSocket
from sandbox.supervisor.spec import Launch
from sandbox.text import well_formed
from sandbox_platform import host
from sandbox_platform.contract import RunLocation
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.loop import Loop

_FLUSH_LIMIT = 0.5  # for a long report to reach a client that may be stopped


def first_draft(launch: Launch, run_id: str) -> Report:
    command = report.redacted(map(os.fsdecode, launch.argv), launch.secrets)
    return report.draft(run_id, launch.policy.name, command)


class Ledger:
    """It touches the disk only before the command starts and after the tree has been verified."""

    def __init__(self, launch: Launch, client: Channel) -> None:
        self._launch = launch
        self._client = client
        self.state: StateFolder | None = None
        self.control: ControlSocket | None = None
        self.site: RunLocation = {"pid_space": host.pid_space()}
        self._has_published = False
        self._told: object = None  # the `_news` of the client's copy of the report
        failure = None
        try:
            if launch.state_folder is None:
                raise OSError(0, "this user has no home")
            state = StateFolder(launch.state_folder)
            self.run_id, self._lock = state.lock_new_run()
            self.state = state
        except OSError as error:
            self.run_id, failure = state_folder.unrecorded_id(), error
        self.report = first_draft(launch, self.run_id)
        self.site["keeper"] = [os.getpid(), host.birth(os.getpid())]
        client.send("draft", site=self.site, report=self.report)
        if failure:
            self.notice(closing.no_record(launch.state_folder, failure))
        elif self.state:
            try:
                self.control = ControlSocket(self.state.open, self.run_id)
            except OSError as error:
                self.notice(f"`sandbox tree` and `kill` cannot reach this run: {error}")

    def claim(self, facts: RunLocation) -> None:
        """Make known where the run lives, to the client and to `gc`."""
        self.site.update(facts)
        self._client.send("draft", site=self.site, report=self.report)
        try:
            if self.state:
                self.state.save_open(self.site, self.report)
        except OSError as error:
            assert self.state  # an earlier record would tell `gc` that nothing was started
            atomic.remove(self.state.open, f"{self.run_id}.json")
            self.notice(closing.no_record(self._launch.state_folder, error))

    def notice(self, text: str, is_alert: bool = False) -> None:
        if report.add_notice(self.report, text := well_formed(text), is_alert):
            self._client.send("notice", text=text, is_alert=is_alert)

    def update(self, fields: Report) -> None:
        self.report.update(fields)
        if not self._client.backlog:  # it may be stopped, and needs them only should we die
            self._client.send("report", fields=fields)

    def tell_verdict(self) -> None:
        """Before anything that touches the disk, which may be slow or hang."""
        self._client.send("verified", report=self.report)
        self._client.flush(_FLUSH_LIMIT)
        self._told = self._news()

    def close(self, loop: Loop) -> None:
        def publish_early() -> None:
            self._publish(loop, is_cleared=False)
            self._client.flush(_FLUSH_LIMIT)
            forking.silence([2])  # the client may not wait for the rest, nor then must its caller

        closing.check_protected_paths(self.site, self.report)
        closing.clear_up(self.run_id, self.site, self.report, publish_early)
        self._publish(loop, is_cleared=True)
        if self.state:  # now, since a stopped client may keep this process from exiting
            os.close(self._lock)

    def _publish(self, loop: Loop, is_cleared: bool) -> None:
        # A client that has had the report may have gone on to its next run, with the same file.
        if not self._has_published or (self._news() != self._told and self._client_is_waiting()):
            closing.write_report(self._launch, self.report)
        self._has_published = True
        closing.write_record(self._launch, self.state, self.site, self.report, is_cleared)
        if self._news() != self._told:
            self.tell_verdict()
        self._client.send("published", is_cleared=is_cleared)
        if self.control:
            self.control.hang_up(loop)
            self.control = None

    def _client_is_waiting(self) -> bool:
        while self._client.receive():
            pass
        return not self._client.ended

    def _news(self) -> object:
        """All that can change in a report after the verdict."""
        return self.report["error"], len(self.report["notices"])
