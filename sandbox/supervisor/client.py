"""The client's side of a run, for the CLI and the library alike. It outlives a dead keeper."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from sandbox import records, report
from sandbox.launch import Launch
from sandbox.records import StateFolder
from sandbox.report import EXIT_FAILED, Ending, Report
from sandbox.supervisor import rescue
from sandbox.supervisor.init_link import InitLink
from sandbox.supervisor.ledger import first_draft, publish
from sandbox.supervisor.rescue import Rescue
from sandbox.supervisor.teardown import KILL_PATIENCE
from sandbox_platform import host
from sandbox_platform.channel import Channel, Message
from sandbox_platform.contract import Site
from sandbox_platform.hints import Any
from sandbox_platform.loop import Loop

_SET_UP_LIMIT = 180.0
PATIENCE = 5.0  # how long an overdue keeper gets to show life, after a CONT, before it is killed


class Client:
    """It needs no signal handler and no child, so any thread can run it."""

    def __init__(self, launch: Launch, loop: Loop, keeper: Channel, init: Channel) -> None:
        self.launch = launch
        self.loop = loop
        self.keeper = keeper
        self.init = InitLink(init)
        self.report = first_draft(launch, records.unrecorded_id())
        self.site: Site = {}
        self.launched = False
        self.on_launch: Callable[[Report], object] = lambda draft: None
        self.on_notice: Callable[[str], object] = lambda text: None
        self._began = host.now()
        self._ending: Ending | None = None
        self._kill_at: float | None = None
        self._cancellation: Ending | None = None
        self._grace = launch.policy.grace
        self._keeper_is_finishing = False
        self._verified = False
        self._published = False
        self._crash: str | None = None
        self._gave_up = False
        self._on_cancel: Callable[[], object] = lambda: None
        self._lookers: list[Callable[[list[dict[str, Any]]], object]] = []
        loop.on_message(keeper, self._on_keeper)
        loop.on_message(init, self._on_init)
        self._expect_word_by(host.now() + _SET_UP_LIMIT)

    @property
    def is_ending(self) -> bool:
        return self._ending is not None or self._cancellation is not None

    def cancel(self, signal: int | None = None, grace: float | None = None) -> None:
        """End the run. `signal` is one that we got; `grace` can only shorten the policy's."""
        self._grace = self._grace if grace is None else min(grace, self._grace)
        exit_code = 128 + (signal or 15)
        self._cancellation = self._cancellation or Ending("cancelled", exit_code, "cancelled")
        self.keeper.send("cancel", signal=signal, grace=grace)
        self._on_cancel()
        self._expect_word_by(host.now() + self._grace + KILL_PATIENCE)

    def send_signal(self, number: int, group: bool = False) -> None:
        """Pass a signal on to the command, or to its process group."""
        self.init.channel.send("signal", number=int(number), group=group)

    def look(self, answer: Callable[[list[dict[str, Any]]], object]) -> None:
        """Have `answer` called with the run's processes, unless the run is over first."""
        if not self._lookers:
            self.keeper.send("look")
        self._lookers.append(answer)

    def wait(self) -> Report:
        """Run the loop until the run has been verified and reported."""
        self.loop.run_until(lambda: self._published or self.keeper.ended or self._gave_up)
        self._expect_word_by(None)
        if not self._published:
            self._stand_in()
        return self.report

    def close(self) -> None:
        for channel in (self.keeper, self.init.channel):
            self.loop.forget(channel)
            channel.close()
        self.launch.close()

    def _on_init(self, message: Message) -> None:
        self.init.hear(message)
        if message["event"] == "exited" and not self._keeper_is_finishing:
            self._expect_word_by(host.now() + KILL_PATIENCE)

    def _on_keeper(self, message: Message) -> None:
        self._keeper_is_finishing |= message["event"] in ("ending", "busy", "verified")
        match message["event"]:
            case "draft":
                self.site, self.report = message["site"], message["report"]
            case "notice":
                self.report["notices"].append(message["text"])
                self.on_notice(message["text"])
            case "starting":
                self._began = message["began"]
                if self._cancellation is None:
                    self._expect_word_by(message["deadline"])
            case "launched":
                self.launched = True
                self.on_launch(self.report)
            case "ending":
                self._ending, self._kill_at = Ending(*message["ending"]), message["kill_at"]
                self._expect_word_by(message["kill_at"] + 2 * KILL_PATIENCE)
            case "seen":
                while self._lookers:
                    self._lookers.pop()(message["processes"])
            case "busy":
                self._expect_word_by(message["until"])
            case "verified":
                self.report, self._verified = message["report"], True
                self._expect_word_by(host.now() + PATIENCE)
            case "published":
                self._published = True
            case "crashed":
                self._crash = message["error"]

    def _expect_word_by(self, when: float | None) -> None:
        self.loop.at(None, self._give_up)
        self.loop.at(None if when is None else when + 1, self._nudge)

    def _nudge(self) -> None:
        self._signal_keeper(signal.SIGCONT)
        self.loop.at(host.now() + PATIENCE, self._give_up)

    def _give_up(self) -> None:
        self._signal_keeper(signal.SIGKILL)
        self._gave_up = True

    def _signal_keeper(self, number: int) -> None:
        if "keeper" in self.site:
            rescue.send(self.site["keeper"], number)

    def _stand_in(self) -> None:
        """Do what the keeper left undone."""
        if self._verified and self._gave_up:
            report.fail(self.report, "writing the report or the record hung")
            return
        state, lock = self._take_over_record()
        try:
            if not self._verified:
                self._rescue()
            publish(self.launch, state, self.site, self.report)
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
        cause = "hung" if self._gave_up else "was killed"
        reason = f"sandbox's keeper process {f'failed: {self._crash}' if self._crash else cause}"
        ending = self._ending or self._cancellation or Ending("abandoned", EXIT_FAILED, reason)
        self.report["notices"].append(f"{reason}, so the client finished the run")
        if "init" in self.site:
            rescue.send(self.site["init"], signal.SIGCONT)
        self.loop.run_until(lambda: init.started or init.channel.ended, host.now() + PATIENCE)
        helper = Rescue(self.loop, self.report["id"], self.site, init)
        try:
            if init.started or not init.channel.ended:
                self.report["cleanup"] = self._finish_teardown(helper)
                self.report["usage"] |= {"cpu_s": init.cpu_s} | helper.remains.usage()
            else:
                # The command's process, if there was one, exits without executing anything.
                self.loop.run_until(helper.remains.is_empty, host.now() + 1)
                self.report["cleanup"] = report.nothing_to_clean()
                ending = Ending("not_started", EXIT_FAILED, reason)
        finally:
            helper.remains.release()
        report.conclude(self.report, ending, init.status, host.now() - self._began)

    def _finish_teardown(self, helper: Rescue) -> dict[str, Any]:
        def shorten_grace() -> None:
            helper.teardown.kill_at = min(helper.teardown.kill_at, host.now() + self._grace)

        helper.teardown.kill_at = self._kill_at or float("inf")
        shorten_grace()  # also by a cancellation that the keeper did not live to hear
        self._on_cancel = shorten_grace
        self.init.channel.send("ending", kill_at=helper.teardown.kill_at)
        # Not the first signal twice; but the keeper may have died with the tree stopped.
        return helper.finish(signal.SIGCONT if self._kill_at else self.launch.policy.signal)
