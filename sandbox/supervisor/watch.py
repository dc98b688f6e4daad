"""The keeper's part from the launch to the verdict."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sandbox.report.model import EXIT_TIMED_OUT, Ending
from sandbox.supervisor.children import Children
from sandbox.supervisor.snapshot import LOOK_MOST_DESCRIBED, LOOK_TIME_LIMIT, Camera, Snapshot
from sandbox.supervisor.staging import Stage
from sandbox.supervisor.teardown import Teardown
from sandbox.units import format_duration
from sandbox_platform import host
from sandbox_platform.contract import Backend, Lineage, Member, Part
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Message

if TYPE_CHECKING:
    from sandbox.supervisor.keeper import Keeper

_FINISH_LIMIT = 2.0  # for services to say their last, and for our own processes to exit
_MOST_EXTENSIONS = 10  # of that limit, for a service that lacks CPU time
_HEARTBEAT = 1.0


class Watch:
    def __init__(self, keeper: Keeper, backend: Backend, stage: Stage) -> None:
        self._keeper = keeper
        self._loop, self._client, self._endings = keeper.loop, keeper.client, keeper.endings
        self._policy = keeper.launch.policy
        self._first_signal: int = self._policy.signal
        self._backend = backend
        self._stage = stage
        self._init = stage.init
        self._children = Children(backend, stage, keeper.sides)
        self._camera = Camera(keeper.loop, keeper.sides, backend, keeper.launch)
        self._teardown = Teardown(keeper.loop, backend, self._children.descendants_are_gone)
        self._deadline: float | None = None
        root = os.getpid() if backend.adopts_orphans else None
        lineage = Lineage(root, stage.init_pid, stage.leader, keeper.sides.pids)
        backend.follow(lineage._replace(is_sealed=stage.enclosure.seal != "off"))

    def see_through(self, parts: Sequence[Part]) -> tuple[int | None, float]:
        """Returns the command's wait status, and the run's duration."""
        began = self._launch(parts)
        self._wait_for_an_ending()
        self._show_life()
        details = {} if self._teardown.is_over() else self._end_the_tree()
        self._finish_services()
        self._verify(details)
        self._loop.at(None, self._show_life)
        return self._init.status, host.now() - began

    def reap_our_own(self) -> None:
        if self._keeper.ledger.report["cleanup"]["verdict"] == "clean":  # else init may be stuck
            self._loop.run_until(self._children.ours_are_reaped, host.now() + _FINISH_LIMIT)

    def shorten_grace(self, grace: float | None) -> None:
        if grace is not None:
            self._endings.grace = min(self._endings.grace, grace)
            if host.now() + grace < self._teardown.kill_at:
                self._set_kill_time(host.now() + grace)

    def kill_without_warning(self) -> None:
        """Even with no grace, a signal that can be caught gives the run a moment to act."""
        self._first_signal = signal.SIGKILL
        self.shorten_grace(0)

    def show_client(self) -> None:
        def show(snapshot: Snapshot) -> None:
            self._client.send("seen", processes=snapshot.entries(self._keeper.ledger.site))

        self._camera.begin(LOOK_MOST_DESCRIBED, LOOK_TIME_LIMIT, show)

    def _launch(self, parts: Sequence[Part]) -> float:
        keeper = self._keeper
        forking.forbid_imports()
        host.refuse_tracing()
        self._backend.watch(self._loop)
        began = host.now()
        self._deadline = began + self._policy.timeout if self._policy.timeout else None
        self._client.send("starting", began=began, deadline=self._deadline)
        self._init.channel.send("start", deadline=self._deadline)
        self._loop.on_signal(signal.SIGCHLD, self._children.reap)
        self._loop.on_message(self._stage.command, self._on_exec_failure, self._on_exec)
        if keeper.ledger.control:
            keeper.ledger.control.serve(self._loop, keeper.sides, self._camera, self._on_kill)
        keeper.client_to_init.close()
        keeper.launch.close(keep=["report"])
        for part in parts:
            part.launched()
        self._children.reap()
        return began

    def _wait_for_an_ending(self) -> None:
        init, command = self._init, self._stage.command

        def has_ended() -> bool:
            exited = init.status is not None and command.ended
            return bool(self._endings.chosen) or exited or init.channel.ended

        self._keeper.waker.rest()  # a waiting run uses no CPU
        self._loop.run_until(has_ended, self._deadline)
        self._keeper.waker.resume()
        while message := command.receive():
            self._on_exec_failure(message)
        # Init's clock reading decides, since we may have been stopped for a while.
        if self._deadline is not None and (init.exited_at or host.now()) >= self._deadline:
            reason = f"timed out after {format_duration(self._policy.timeout)}"
            self._endings.time_out(Ending("timed_out", EXIT_TIMED_OUT, reason))
        elif init.exited_at is not None and init.status is not None:
            self._endings.finish_by_itself(init.status, init.exited_at)
        elif not self._endings.chosen:
            self._endings.abandon("sandbox's init process was killed")

    def _end_the_tree(self) -> dict[int, dict[str, Any]]:
        details = self._camera.take().details
        self._set_kill_time(host.now() + self._endings.grace)
        self._teardown.terminate(self._first_signal)
        self._teardown.kill(self._last_resort)
        return details

    def _set_kill_time(self, when: float) -> None:
        self._teardown.kill_at = when
        self._init.channel.send("ending", kill_at=when)
        self._client.send("ending", ending=self._endings.chosen, kill_at=when)

    def _last_resort(self, left: list[Member]) -> None:
        """Without its pid 1 the kernel ends a namespace; and a stalled init is of no use."""
        if self._stage.enclosure.owns_pids or not left:
            self._children.kill_init()

    def _show_life(self) -> None:
        """Every step from here on is bounded, so the client need only know that we are at it."""
        if not self._client.backlog:
            self._client.send("alive")
        self._loop.at(host.now() + _HEARTBEAT, self._show_life)

    def _finish_services(self) -> None:
        services, sides, scribe = self._keeper.services, self._keeper.sides, self._keeper.scribe
        services.finish()
        finished = self._endings.has_finished_its_work
        if finished and services.are_draining() and self._teardown.is_over():
            self._wait_for_slow_peers()
        services.give_up()
        for _ in range(_MOST_EXTENSIONS):
            self._loop.run_until(services.are_finished, host.now() + _FINISH_LIMIT)
            if not services.lack_cpu():
                break
        if services.hold_output():
            self._keeper.ledger.notice("some output was dropped, since nothing was reading it")
        scribe.stop()
        sides.kill_all()
        if not self._init.empty or scribe.is_writing:
            self._loop.run_until(lambda: not sides.pids, host.now() + _FINISH_LIMIT)

    def _wait_for_slow_peers(self) -> None:
        """The reader of its output, or a host that it sent data to. Without us the command would
        have waited for them. So do we."""
        services = self._keeper.services

        def is_over() -> bool:
            return self._endings.hurried or not services.are_draining()

        if not self._loop.run_until(is_over, self._deadline) and services.hold_output():
            reason = "timed out while its last output was waiting for a reader"
            self._endings.overrule(Ending("timed_out", EXIT_TIMED_OUT, reason))

    def _verify(self, details: dict[int, dict[str, Any]]) -> None:
        ledger = self._keeper.ledger
        verdict, evidence = self._teardown.verify(self._children.missing_proof())
        if verdict == "leaked":
            details |= self._camera.take().details
        ledger.report["cleanup"] = self._teardown.account(verdict, evidence, details, ledger.site)
        ledger.report["usage"] |= {"cpu_s": self._init.cpu_s} | self._backend.usage()
        if verdict != "clean":
            self._children.kill_init()
        elif not self._init.empty:
            self._init.channel.send("release")

    def _on_exec(self) -> None:
        if not self._endings.chosen or self._endings.chosen.outcome != "not_started":
            self._client.send("launched")

    def _on_exec_failure(self, message: Message) -> None:
        self._endings.end(Ending("not_started", message["exit_code"], message["reason"]))

    def _on_kill(self, grace: float | None) -> None:
        self._endings.cancel("`sandbox kill` ended it", 128 + signal.SIGTERM)
        self.shorten_grace(grace)
