"""The client's side of a run, for the CLI and the library alike. It outlives a dead keeper."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import inf
from signal import SIGALRM

from sandbox import features
from sandbox.client import recovery
from sandbox.client.recovery import Recovery
from sandbox.core import protocol, timing
from sandbox.core.plan import Launch
from sandbox.core.reaper import ReaperLink
from sandbox.features import closing
from sandbox.gateway.protocol import Allow, Allowed, Answer, Question, Withdrawn
from sandbox.records import folder as state_folder
from sandbox.records import model as report
from sandbox.records.folder import StateFolder
from sandbox.records.model import EXIT_FAILED, Cleanup, Ending, Process, Report
from sandbox_platform import host, remains
from sandbox_platform.contract import RunLocation
from sandbox_platform.contract.causes import in_words
from sandbox_platform.contract.messages import Measured, Message, Notice
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.loop import Loop

_LOOKS = 50  # at an overdue keeper. One that is runnable at any of them gets its time anew.


def finishing_modules(launch: Launch) -> list[str]:
    """What its client needs if it has to finish the run."""
    entries = (entry for entry in features.wanted_by(launch) if entry.saves)
    return [name for entry in entries for name in (entry.module, *entry.finishes_with(launch))]


class Client:
    """The caller's end of a run: it hears from the keeper, and takes over if that dies.

    It needs no signal handler and no child, so any thread can run it.
    """

    def __init__(
        self,
        launch: Launch,
        loop: Loop,
        keeper: Channel,
        init: Channel,
        load_finishing: Callable[[], object] = lambda: None,
    ) -> None:
        """`load_finishing` imports the `finishing_modules`, unless the caller has done so."""
        self.launch = launch
        self._load_finishing = load_finishing
        self.loop = loop
        self.keeper = keeper
        self.init = ReaperLink(init)
        self.report = launch.first_draft(state_folder.unrecorded_id())
        self.location: RunLocation = {}
        self.launched = False
        self.on_launch: Callable[[Report], object] = lambda draft: None
        self.on_notice: Callable[[str, bool], object] = lambda text, is_alert: None
        self.on_progress: Callable[[str], object] = lambda text: None
        self.on_question: Callable[[Question | Withdrawn], object] = lambda news: None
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
        self._lookers: list[Callable[[list[Process]], object]] = []
        self._awaiting_rules: list[Callable[[Allowed], object]] = []
        keeper.send(protocol.Listening())
        loop.on_message(keeper, self._on_keeper)
        loop.on_message(init, self._on_init)
        self._watchdog.expect_word_by(host.now() + timing.LAUNCH)

    @property
    def is_ending(self) -> bool:
        return self._ending is not None or self._cancellation is not None

    def cancel(self, signal: int | None = None, grace: float | None = None) -> None:
        """End the run. `signal` is one that we got; `grace` can only shorten the policy's."""
        self._grace = self._grace if grace is None else min(grace, self._grace)
        if signal == SIGALRM:
            ending = Ending.by_alarm()
        else:
            ending = Ending("cancelled", 128 + (signal or 15), "cancelled")
            self._cancelling_signal = self._cancelling_signal or signal
        self._cancellation = self._cancellation or ending
        self._cancelled_at = self._cancelled_at or host.now()
        self.keeper.send(protocol.Cancel(signal, grace, self._cancelled_at))
        self._on_cancel()
        if not self._published:
            self._watchdog.expect_word_by(host.now() + self._grace + timing.KILL_PATIENCE)

    def close_sandbox(self) -> None:
        """End an open sandbox whose work is done."""
        self.keeper.send(protocol.Close())
        if not self._keeper_is_finishing:
            self._watchdog.expect_word_by(host.now() + timing.KILL_PATIENCE)

    def send_signal(self, number: int, group: bool = False) -> None:
        """Pass a signal on to the command, or to its process group."""
        self.init.channel.send(protocol.Signal(int(number), group))

    def look(self, answer: Callable[[list[Process]], object]) -> None:
        """Have `answer` called with the run's processes, unless the run is over first."""
        if not self._lookers:
            self.keeper.send(protocol.Look())
        self._lookers.append(answer)

    def allow(self, rule: str, answer: Callable[[Allowed], object]) -> None:
        """Have `answer` called once the host is open or refused, unless the run is over first."""
        self.keeper.send(Allow(rule))
        self._awaiting_rules.append(answer)

    def answer(self, answer: Answer) -> None:
        self.keeper.send(answer)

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
        self.launch.descriptors.close()

    def _wait_for_clearing(self) -> None:
        def is_over() -> bool:
            return self.is_cleared or self.keeper.ended

        self.loop.run_until(lambda: is_over() or self._cancellation, host.now() + timing.CLEARING)
        self.loop.run_until(is_over, host.now() + timing.FINISH)

    def _on_init(self, message: Message) -> None:
        self.init.hear(message)
        if isinstance(message, protocol.Exited) and not self._keeper_is_finishing:
            self._watchdog.expect_word_by(host.now() + timing.KILL_PATIENCE)

    def _on_keeper(self, message: Message) -> None:
        self._keeper_is_finishing |= isinstance(
            message, protocol.TearingDown | protocol.Alive | protocol.Verified
        )
        match message:
            case protocol.Draft(location, draft):
                self.location, self.report = location, draft
                self._watchdog.keeper = location["keeper"]
            case Notice(text, is_alert):
                report.add_notice(self.report, text, is_alert)
                self.on_notice(text, is_alert)
            case Measured():
                report.add_measurements(self.report, message)
            case protocol.Starting(began, deadline):
                self._began, self._deadline = began, deadline
                if self._cancellation is None:
                    self._watchdog.expect_word_by(deadline)
            case protocol.Launched():
                self.launched = True
                self.on_launch(self.report)
            case protocol.TearingDown(ending, kill_at):
                self._ending, self._kill_at = ending, kill_at
                self._watchdog.expect_word_by(kill_at + 2 * timing.KILL_PATIENCE)
            case protocol.Seen(processes):
                while self._lookers:
                    self._lookers.pop()(processes)
            case Allowed():
                self._awaiting_rules.pop(0)(message)
            case Question() | Withdrawn():
                self.on_question(message)
            case protocol.Alive():
                self._watchdog.expect_word_by(host.now() + timing.KILL_PATIENCE)
            case protocol.Working(progress):
                self._watchdog.expect_word_by(host.now() + timing.LAUNCH)
                self.on_progress(progress)
            case protocol.Verified(final):
                self.report, self._verified = final, True
                self._watchdog.expect_word_by(
                    None if self._published else host.now() + timing.CLEARING
                )
            case protocol.Published(is_cleared):
                self._published, self.is_cleared = True, is_cleared
            case protocol.Crashed(error):
                self._crash = error

    def _stand_in(self) -> None:
        """Do what the keeper left undone."""
        if self._verified and self._watchdog.has_given_up:
            report.fail(self.report, "writing the report or the record hung")
            return
        with ExitStack() as held:
            state = self._take_over_record(held)
            if not self._verified:
                self._recover()
            elif backend := remains.kernel_backend(self.report["id"], self.location):
                backend.release()
            if self.report["cleanup"]["verdict"] != "leaked":
                remains.clear_placeholders(self.location)
            if not self._can_finish():
                closing.write_report(self.launch, self.report)
                return  # the record stays open, for `gc`
            secrets = self.launch.plan.secrets
            closing.finish_features(self.location, self.report, self.on_progress, secrets=secrets)

            def publish(is_cleared: bool) -> None:
                closing.write_report(self.launch, self.report)
                closing.write_record(self.launch, state, self.location, self.report, is_cleared)

            closing.clear_up(
                self.report["id"], self.location, self.report, partial(publish, is_cleared=False)
            )
            publish(is_cleared=True)
            self.is_cleared = True

    def _can_finish(self) -> bool:
        try:
            if not self.report["changes"]:
                self._load_finishing()
        except (ImportError, OSError):
            cause = "sandbox's keeper has gone, and its code has changed since the run began"
            report.fail(self.report, f"{cause}; `sandbox gc` collects the run's last work")
            return False
        return True

    def _take_over_record(self, held: ExitStack) -> StateFolder | None:
        try:
            if self.launch.plan.state_folder:
                held.callback((state := StateFolder(self.launch.plan.state_folder)).close)
                if self.report["id"].endswith(state.tag):
                    if (lock := state.take_over(self.report["id"])) is not None:
                        held.callback(os.close, lock)
                    return state
        except OSError:
            pass
        return None

    def _recover(self) -> None:
        init = self.init
        cause = "hung" if self._watchdog.has_given_up else "was killed"
        reason = f"sandbox's keeper process {f'failed: {self._crash}' if self._crash else cause}"
        ending = self._ending or self._own_ending() or self._cancellation
        ending = ending or Ending("abandoned", EXIT_FAILED, reason)
        if "init" in self.location:
            recovery.send(self.location["init"], signal.SIGCONT)
        self.loop.run_until(
            lambda: init.started or init.channel.ended, host.now() + timing.WATCHDOG
        )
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
        status = None if self.launch.plan.stays_open else init.status  # that is the spawner's
        report.conclude(self.report, ending, status, host.now() - self._began)

    def _own_ending(self) -> Ending | None:
        """The command's, if that came first and only a hung keeper kept it from being reported.

        A relay or a gateway dies with the keeper, and may take the command's last bytes with it.
        """
        status, at = self.init.status, self.init.exited_at
        is_whole = not (self.launch.watches_output or self.report["network"])
        is_whole &= not self.launch.plan.stays_open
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
        # Not the first signal twice; but the keeper may have died with the tree stopped.
        first_signal = signal.SIGCONT if self._kill_at else self.launch.policy.signal
        rest = Recovery(
            self.loop, self.report["id"], self.location, self.init, first_signal, self._grace
        )
        try:
            if has_started:
                self.report["cleanup"] = self._finish_teardown(rest)
                report.add_usage(self.report, self.init.cpu_s, rest.remains.usage())
            else:  # the command's process, if there was one, exits without executing anything
                self.loop.run_until(rest.remains.is_empty, host.now() + timing.ABORT)
        finally:
            rest.remains.release()

    def _finish_teardown(self, rest: Recovery) -> Cleanup:
        # The grace may have been cut by a cancellation that the keeper did not live to hear.
        rest.lifecycle.kill_at = min(self._kill_at or inf, host.now() + self._grace)
        self._on_cancel = lambda: rest.lifecycle.shorten_grace(self._grace)
        self.init.channel.send(protocol.KillTime(rest.lifecycle.kill_at))
        return rest.finish()


class Watchdog:
    """The client's watch on its keeper. It tells one that hangs from one that only lacks a CPU."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.keeper: list[int] | None = None  # its pid and birth, once it has told them
        self._overdue_since = 0.0
        self._idle_looks = 0
        self.has_given_up = False

    def expect_word_by(self, when: float | None) -> None:
        self._loop.at(None, self._look)
        self._loop.at(None if when is None else when + 1, self._nudge)

    def _nudge(self) -> None:
        self._signal(signal.SIGCONT)
        self._overdue_since, self._idle_looks = host.now(), 0
        self._loop.at(host.now() + timing.WATCHDOG / _LOOKS, self._look)

    def _look(self) -> None:
        """Looks are counted and not timed, as we may lack a CPU too."""
        keeper = self.keeper
        is_runnable = keeper and host.is_runnable(keeper[0]) and recovery.is_alive(keeper)
        self._idle_looks = 0 if is_runnable else self._idle_looks + 1
        if self._idle_looks < _LOOKS and host.now() < self._overdue_since + timing.STARVATION:
            self._loop.at(host.now() + timing.WATCHDOG / _LOOKS, self._look)
        else:
            self._signal(signal.SIGKILL)
            self.has_given_up = True

    def _signal(self, number: int) -> None:
        if self.keeper:
            recovery.send(self.keeper, number)
