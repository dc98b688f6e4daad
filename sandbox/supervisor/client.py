"""The client's side of a run, for the CLI and the library alike. It outlives a dead keeper."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from sandbox.policy.options import Policy
from sandbox.report import model as report
from sandbox.report.model import EXIT_FAILED, Ending, Report
from sandbox.state import folder as state_folder
from sandbox.state.folder import StateFolder
from sandbox.supervisor import closing, rescue
from sandbox.supervisor.init_link import InitLink
from sandbox.supervisor.ledger import first_draft
from sandbox.supervisor.rescue import Rescue
from sandbox.supervisor.spec import Launch
from sandbox.supervisor.teardown import KILL_PATIENCE
from sandbox.supervisor.watchdog import PATIENCE, Watchdog
from sandbox_platform import host
from sandbox_platform.contract import RunLocation
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

_SET_UP_LIMIT = 180.0
# After these the keeper is left to remove the temporary folder by itself.
_CLEARING_LIMIT, _CLEARING_AFTER_CANCEL = 60.0, 2.0


def preload(policy: Policy | None = None) -> None:
    """Import all that the client of such a run, or of any run, may need after the launch."""
    has_file_rules = policy is None or bool(policy.write or policy.protect)
    host.preload_for_client(has_file_rules or bool(policy and policy.strict))
    if has_file_rules:
        __import__("sandbox.changes.protection")
    if policy is None or policy.net == "none" or policy.allow_host:
        __import__("sandbox_platform.posix.hostrules")


class Client:
    """It needs no signal handler and no child, so any thread can run it."""

    def __init__(self, launch: Launch, loop: Loop, keeper: Channel, init: Channel) -> None:
        self.launch = launch
        self.loop = loop
        self.keeper = keeper
        self.init = InitLink(init)
        self.report = first_draft(launch, state_folder.unrecorded_id())
        self.site: RunLocation = {}
        self.launched = False
        self.on_launch: Callable[[Report], object] = lambda draft: None
        self.on_notice: Callable[[str, bool], object] = lambda text, is_alert: None
        self.is_cleared = False  # nothing of the run is left, not even its temporary folder
        self._began = host.now()
        self._ending: Ending | None = None
        self._kill_at: float | None = None
        self._cancellation: Ending | None = None
        self._grace = launch.policy.grace
        self._keeper_is_finishing = False
        self._verified = False
        self._published = False
        self._crash: str | None = None
        self._watchdog = Watchdog(loop)
        self._deadline: float | None = None
        self._cancelled_at: float | None = None
        self._cancelling_signal: int | None = None
        self._on_cancel: Callable[[], object] = lambda: None
        self._lookers: list[Callable[[list[dict[str, Any]]], object]] = []
        loop.on_message(keeper, self._on_keeper)
        loop.on_message(init, self._on_init)
        self._watchdog.expect_word_by(host.now() + _SET_UP_LIMIT)

    @property
    def is_ending(self) -> bool:
        return self._ending is not None or self._cancellation is not None

    def cancel(self, signal: int | None = None, grace: float | None = None) -> None:
        """End the run. `signal` is one that we got; `grace` can only shorten the policy's."""
        self._grace = self._grace if grace is None else min(grace, self._grace)
        exit_code = 128 + (signal or 15)
        self._cancellation = self._cancellation or Ending("cancelled", exit_code, "cancelled")
        self._cancelled_at = self._cancelled_at or host.now()
        self._cancelling_signal = self._cancelling_signal or signal
        self.keeper.send("cancel", signal=signal, grace=grace, at=self._cancelled_at)
        self._on_cancel()
        if not self._published:
            self._watchdog.expect_word_by(host.now() + self._grace + KILL_PATIENCE)

    def send_signal(self, number: int, group: bool = False) -> None:
        """Pass a signal on to the command, or to its process group."""
        self.init.channel.send("signal", number=int(number), group=group)

    def look(self, answer: Callable[[list[dict[str, Any]]], object]) -> None:
        """Have `answer` called with the run's processes, unless the run is over first."""
        if not self._lookers:
            self.keeper.send("look")
        self._lookers.append(answer)

    def wait(self) -> Report:
        """Run the loop until the run has been verified, reported and cleared up."""
        self.loop.run_until(
            lambda: self._published or self.keeper.ended or self._watchdog.has_given_up
        )
        self._watchdog.expect_word_by(None)
        if self._published:
            self._wait_for_clearing()
        if not self._published or (self.keeper.ended and not self.is_cleared):
            self._stand_in()
        return self.report

    def close(self) -> None:
        for channel in (self.keeper, self.init.channel):
            self.loop.forget(channel)
            channel.close()
        self.launch.close()

    def _wait_for_clearing(self) -> None:
        def is_over() -> bool:
            return self.is_cleared or self.keeper.ended

        self.loop.run_until(lambda: is_over() or self._cancellation, host.now() + _CLEARING_LIMIT)
        self.loop.run_until(is_over, host.now() + _CLEARING_AFTER_CANCEL)

    def _on_init(self, message: Message) -> None:
        self.init.hear(message)
        if message["event"] == "exited" and not self._keeper_is_finishing:
            self._watchdog.expect_word_by(host.now() + KILL_PATIENCE)

    def _on_keeper(self, message: Message) -> None:
        self._keeper_is_finishing |= message["event"] in ("ending", "alive", "verified")
        match message["event"]:
            case "draft":
                self.site, self.report = message["site"], message["report"]
                self._watchdog.keeper = self.site["keeper"]
            case "notice":
                report.add_notice(self.report, message["text"], message["is_alert"])
                self.on_notice(message["text"], message["is_alert"])
            case "report":
                self.report.update(message["fields"])
            case "starting":
                self._began, self._deadline = message["began"], message["deadline"]
                if self._cancellation is None:
                    self._watchdog.expect_word_by(message["deadline"])
            case "launched":
                self.launched = True
                self.on_launch(self.report)
            case "ending":
                self._ending, self._kill_at = Ending(*message["ending"]), message["kill_at"]
                self._watchdog.expect_word_by(message["kill_at"] + 2 * KILL_PATIENCE)
            case "seen":
                while self._lookers:
                    self._lookers.pop()(message["processes"])
            case "alive":
                self._watchdog.expect_word_by(host.now() + KILL_PATIENCE)
            case "verified":
                self.report, self._verified = message["report"], True
                self._watchdog.expect_word_by(
                    None if self._published else host.now() + _CLEARING_LIMIT
                )
            case "published":
                self._published, self.is_cleared = True, message["is_cleared"]
            case "crashed":
                self._crash = message["error"]

    def _stand_in(self) -> None:
        """Do what the keeper left undone."""
        if self._verified and self._watchdog.has_given_up:
            report.fail(self.report, "writing the report or the record hung")
            return
        state, lock = self._take_over_record()
        try:
            if not self._verified:
                self._rescue()
            elif backend := host.recover_backend(self.report["id"], self.site):
                backend.release()
            closing.check_protected_paths(self.site, self.report)
            if self.report["cleanup"]["verdict"] != "leaked":
                host.clear_placeholders(self.site)

            def publish(is_cleared: bool) -> None:
                closing.write_report(self.launch, self.report)
                closing.write_record(self.launch, state, self.site, self.report, is_cleared)

            closing.clear_up(
                self.report["id"], self.site, self.report, partial(publish, is_cleared=False)
            )
            publish(is_cleared=True)
            self.is_cleared = True
        finally:
            if state:
                state.close()
            if lock is not None:
                os.close(lock)

    def _take_over_record(self) -> tuple[StateFolder | None, int | None]:
        state = None
        try:
            if self.launch.state_folder:
                state = StateFolder(self.launch.state_folder)
                if self.report["id"].endswith(state.tag):
                    return state, state.take_over(self.report["id"])
        except OSError:
            pass
        if state:
            state.close()
        return None, None

    def _rescue(self) -> None:
        init = self.init
        cause = "hung" if self._watchdog.has_given_up else "was killed"
        reason = f"sandbox's keeper process {f'failed: {self._crash}' if self._crash else cause}"
        ending = self._ending or self._own_ending() or self._cancellation
        ending = ending or Ending("abandoned", EXIT_FAILED, reason)
        if "init" in self.site:
            rescue.send(self.site["init"], signal.SIGCONT)
        self.loop.run_until(lambda: init.started or init.channel.ended, host.now() + PATIENCE)
        has_started = init.started or not init.channel.ended
        if has_started:
            report.add_notice(self.report, f"{reason}, so the client finished the run")
        else:
            self.report["cleanup"] = report.nothing_to_clean()
            ending = Ending("not_started", EXIT_FAILED, reason)
        try:
            self._end_what_is_left(has_started)
        except OSError as error:
            if has_started:
                evidence = f"the client could not look either: {in_words(error)}"
                self.report["cleanup"] = report.cleanup("unknown", "best_effort", evidence)
        if self._cancelling_signal:
            ending = ending._replace(exit_code=128 + self._cancelling_signal)
        report.conclude(self.report, ending, init.status, host.now() - self._began)

    def _own_ending(self) -> Ending | None:
        """The command's, if that came first and only a hung keeper kept it from being reported.

        A relay or a gateway dies with the keeper, and may take the command's last bytes with it.
        """
        status, at = self.init.status, self.init.exited_at
        is_whole = not (self.launch.watches_output or self.report["network"])
        if (
            self._watchdog.has_given_up
            and self.launched
            and is_whole
            and status is not None
            and at is not None
        ):
            others = [when for when in (self._deadline, self._cancelled_at) if when is not None]
            if all(at < when for when in others):
                return Ending.by_itself(status)
        return None

    def _end_what_is_left(self, has_started: bool) -> None:
        helper = Rescue(self.loop, self.report["id"], self.site, self.init)
        try:
            if has_started:
                self.report["cleanup"] = self._finish_teardown(helper)
                self.report["usage"] |= {"cpu_s": self.init.cpu_s} | helper.remains.usage()
            else:  # the command's process, if there was one, exits without executing anything
                self.loop.run_until(helper.remains.is_empty, host.now() + 1)
        finally:
            helper.remains.release()

    def _finish_teardown(self, helper: Rescue) -> dict[str, Any]:
        def shorten_grace() -> None:
            helper.teardown.kill_at = min(helper.teardown.kill_at, host.now() + self._grace)

        helper.teardown.kill_at = self._kill_at or float("inf")
        shorten_grace()  # also by a cancellation that the keeper did not live to hear
        self._on_cancel = shorten_grace
        self.init.channel.send("ending", kill_at=helper.teardown.kill_at)
        # Not the first signal twice; but the keeper may have died with the tree stopped.
        return helper.finish(signal.SIGCONT if self._kill_at else self.launch.policy.signal)
