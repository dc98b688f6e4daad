"""The keeper's paperwork: the record, the report, and the client's copy of both."""

from __future__ import annotations

import os

from sandbox import atomic, records, report, report_file
from sandbox.launch import Launch
from sandbox.records import StateFolder
from sandbox.report import Report
from sandbox.supervisor.control import ControlSocket
from sandbox.text import printable, well_formed
from sandbox_platform import host
from sandbox_platform.channel import Channel
from sandbox_platform.contract import Site
from sandbox_platform.loop import Loop


def first_draft(launch: Launch, run_id: str) -> Report:
    command = report.redacted(map(os.fsdecode, launch.argv), launch.secrets)
    return report.draft(run_id, launch.policy.name, command)


def publish(launch: Launch, state: StateFolder | None, site: Site, final: Report) -> None:
    """Write the report and the record. What goes wrong is added to `final`."""
    path = launch.policy.report
    asked = path and not launch.dry_run
    if path and asked and (error := report_file.write(launch.handles["report"], path, final)):
        report.fail(final, error)
    try:
        if state and launch.dry_run:
            state.forget(final["id"])
        elif state:
            state.save_final(site, final)
    except OSError as failure:
        if final["cleanup"]["verdict"] == "clean":
            assert state
            state.forget(final["id"])  # or it would look like a run that was lost
        if (notice := _no_record(launch.state_folder, failure)) not in final["notices"]:
            final["notices"].append(notice)


def _no_record(folder: str | None, error: OSError) -> str:
    return well_formed(
        f"no record of this run is kept: {printable(folder or 'the state folder')}: "
        f"{error.strerror or error}; set SANDBOX_STATE_DIR to a writable folder"
    )


class Ledger:
    """It touches the disk only before the command starts and after the tree has been verified."""

    def __init__(self, launch: Launch, client: Channel) -> None:
        self._launch = launch
        self._client = client
        self.state: StateFolder | None = None
        self.control: ControlSocket | None = None
        self.site: Site = {"pid_space": host.pid_space()}
        failure = None
        try:
            if launch.state_folder is None:
                raise OSError(0, "this user has no home")
            state = StateFolder(launch.state_folder)
            self.run_id, self._lock = state.lock_new_run()
            self.state = state
        except OSError as error:
            self.run_id, failure = records.unrecorded_id(), error
        self.report = first_draft(launch, self.run_id)
        self.site["keeper"] = [os.getpid(), host.birth(os.getpid())]
        client.send("draft", site=self.site, report=self.report)
        if failure:
            self.notice(_no_record(launch.state_folder, failure))
        elif self.state:
            try:
                self.control = ControlSocket(self.state.open, self.run_id)
            except OSError as error:
                self.notice(f"`sandbox tree` and `kill` cannot reach this run: {error}")

    def claim(self, facts: Site) -> None:
        """Make known where the run lives, to the client and to `gc`."""
        self.site.update(facts)
        self._client.send("draft", site=self.site, report=self.report)
        try:
            if self.state:
                self.state.save_open(self.site, self.report)
        except OSError as error:
            assert self.state  # an earlier record would tell `gc` that nothing was started
            atomic.remove(self.state.open, f"{self.run_id}.json")
            self.notice(_no_record(self._launch.state_folder, error))

    def notice(self, text: str) -> None:
        if (text := well_formed(text)) not in self.report["notices"]:
            self.report["notices"].append(text)
            self._client.send("notice", text=text)

    def close(self, loop: Loop) -> None:
        """The client hears the verdict first, in case the disk hangs."""
        self._client.send("verified", report=self.report)
        before = (self.report["error"], len(self.report["notices"]))
        publish(self._launch, self.state, self.site, self.report)
        if before != (self.report["error"], len(self.report["notices"])):
            self._client.send("verified", report=self.report)
        self._client.send("published")
        if self.state:  # now, since a stopped client may keep this process from exiting
            os.close(self._lock)
        if self.control:
            self.control.hang_up(loop)
