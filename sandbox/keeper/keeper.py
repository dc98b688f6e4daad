"""The keeper: one thread that waits on events, and takes a sandbox from its set-up to its report.

set up -> launch -> (the lifecycle) -> tell the client -> after_verify -> release -> report

On Linux a stopped keeper is continued by its own timers. Two gaps remain. One that is stopped
before its first step, and whose parent then dies, stays stopped, but its command has not started.
And a STOP discards a timer's undelivered CONT, which the kernel does not repeat: the keeper then
waits for its parent, a message or another timer.
"""

from __future__ import annotations

import gc
import os
import signal
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from sandbox.core import protocol, timing
from sandbox.core.helpers import Helpers
from sandbox.core.lifecycle import State
from sandbox.core.plan import Launch
from sandbox.core.protocol import CANCELLING_SIGNALS
from sandbox.core.snapshot import Subject
from sandbox.features.base import Interrupted
from sandbox.gateway.protocol import Allow, Allowed, Answer, Question, Withdrawn
from sandbox.keeper.allowing import HostOpener
from sandbox.keeper.control import ControlSocket
from sandbox.keeper.endings import Endings
from sandbox.keeper.record import RunRecord, Scribe
from sandbox.keeper.setup import PreparedRun, Setup
from sandbox.keeper.watch import Watch
from sandbox.records import model as report
from sandbox.records import processes
from sandbox.records.model import EXIT_FAILED, Cleanup, Ending, Process
from sandbox.records.processes import Details
from sandbox.units import signal_name
from sandbox_platform import host
from sandbox_platform.contract import Lineage, Member, Refused
from sandbox_platform.contract.causes import cannot_import, in_words
from sandbox_platform.contract.messages import Measured, Message, Notice, Unfinished
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.forking import reap
from sandbox_platform.posix.loop import Loop

if TYPE_CHECKING:
    from sandbox.keeper.commands import Commands


def become_keeper(
    launch: Launch,
    client: Channel,
    client_to_init: Channel,
    on_loaded: Callable[[], object] = lambda: None,
    spared: Sequence[int] = (),
) -> None:
    """Be a run's keeper, in a new process in which every signal starts out blocked.

    Every descriptor is closed but the run's and the `spared`. `on_loaded` is called once the run is
    set up, and so has imported all that it needs.
    """
    gc.disable()  # until `forbid_imports`
    waker = host.Waker()
    if os.getsid(0) != os.getpid():
        os.setsid()  # before anything is made, so that a kill of the client's group leaves nothing
    host.take_role("sandbox-keeper")
    os.umask(launch.plan.inherited.umask & 0o077)
    forking.allow_many_descriptors()  # a teardown holds one for each process
    try:
        forking.close_all_but([2, client.fd, client_to_init.fd, *launch.descriptors.all(), *spared])
        if "cwd" in launch.descriptors.handles:
            os.fchdir(launch.descriptors.handles["cwd"])
        Keeper(launch, client, client_to_init, waker).run(on_loaded)
    except OSError as error:
        client.send(protocol.Crashed(in_words(error)))
    except Exception as error:
        client.send(protocol.Crashed(repr(error)))
        raise
    finally:
        client.flush()


class Keeper:
    """What every sandbox needs, whether or not anything starts in it."""

    def __init__(
        self, launch: Launch, client: Channel, client_to_init: Channel, waker: host.Waker
    ) -> None:
        self.launch = launch
        self.waker = waker
        self.client = client
        self.client_to_init = client_to_init
        self.loop = Loop(self_waking=True)
        self.endings = Endings(self.loop, launch.policy.grace)
        self.record = RunRecord(launch, client)
        self.control: ControlSocket | None = None
        try:
            if self.record.state:
                self.control = ControlSocket(self.record.state.open, self.record.run_id)
        except OSError as error:
            self.record.notice(f"`sandbox tree` and `kill` cannot reach this run: {error}")
        self.helpers = Helpers()
        self._client_is_listening = False
        self._watch: SandboxWatch | None = None

    def run(self, on_loaded: Callable[[], object]) -> None:
        orphaned = partial(self.endings.abandon, "the process that started the run died")
        self.loop.on_message(self.client, self._on_client, orphaned)
        for number in CANCELLING_SIGNALS:
            reason = f"the keeper got {signal_name(number)}"
            self.loop.on_signal(number, partial(self.endings.cancel, reason, 128 + number))
        setup = Setup(
            self.launch, self.record, self.loop, self.client_to_init, self.endings, self.helpers
        )
        status, duration = None, 0.0
        if watch := self._set_up(setup):
            self._watch = watch
            watch.lifecycle.launch()
            on_loaded()
            self.loop.run_until(lambda: watch.lifecycle.state is State.VERIFIED)
            status = watch.parent.status if watch.parent else None
            duration = host.now() - watch.began
        else:
            self.record.report["cleanup"] = report.nothing_to_clean()
        report.conclude(self.record.report, self.endings.final(), status, duration)
        self.record.tell_verdict()
        setup.resources.close()  # not if we crash: the client then needs the container
        self.record.close(self._hang_up)
        if watch:
            watch.see_everyone_out()

    def _hang_up(self) -> None:
        if self.control:
            self.control.hang_up(self.loop)
            self.control = None

    def _set_up(self, setup: Setup) -> SandboxWatch | None:
        """None, with the ending chosen, if the command is not to start."""
        with ExitStack() as undo:
            undo.callback(setup.abort)
            undo.callback(self.helpers.kill_all)
            try:
                if watch := self._bring_to_the_brink(setup):
                    undo.pop_all()
                return watch
            except Interrupted:
                return None
            except Refused as error:
                reason = str(error)
                if files := self.launch.plan.remembered_in:
                    reason += (
                        f"; the run has rules from {' and '.join(files)} (--rules given omits them)"
                    )
            except OSError as error:
                reason = f"cannot set the run up: {in_words(error)}"
            except ImportError as error:
                reason = cannot_import(error)
        self.endings.end(Ending("not_started", EXIT_FAILED, reason))
        return None

    def _bring_to_the_brink(self, setup: Setup) -> SandboxWatch | None:
        if self.launch.plan.takes_commands:
            from sandbox.keeper import commands  # before init is forked, whose runners need it

            commands.check_host()
        prepared = setup.run()
        self._await_client()
        if self.launch.plan.dry_run:
            for part in prepared.parts:
                part.before_launch()  # which may refuse
            self.endings.end(Ending("not_started", 0, "dry run"))
        if self.endings.chosen:
            return None
        watch = SandboxWatch(self, prepared)
        if prepared.gateway:
            watch.services.adopt("gateway", *prepared.gateway, drains=True)
        for part in prepared.parts:
            for service in part.before_launch():
                watch.services.start(service)
        return watch

    def _await_client(self) -> None:
        """It may still be loading code, which the command could change. Raises `Refused`."""

        def is_settled() -> object:
            return self._client_is_listening or self.endings.chosen

        self.loop.turn(0)  # a cancellation may be waiting
        if not self.loop.run_until(is_settled, host.now() + timing.SET_UP):
            raise Refused("sandbox's client process hung while the run was being set up")

    def _on_client(self, message: Message) -> None:
        watch = self._watch
        match message:
            case protocol.Listening():
                self._client_is_listening = True
            case protocol.Cancel():
                self.endings.hear_cancel(message)
                if watch:
                    watch.shorten_grace(message.grace)
            case protocol.Close():
                self.endings.close()
            case protocol.Look() if watch:
                watch.look(lambda entries: self.client.send(protocol.Seen(entries)))
            case Allow() if watch:
                watch.opener.ask(message, self.client.send)
            case Answer() if watch:
                watch.opener.pass_on(message)
            case protocol.AddConnection([fd]) if watch and watch.commands:
                watch.commands.serve(Channel(fd))


class SandboxWatch(Watch):
    """The watch on all that runs in the sandbox. Its proof lies with init, or else with us."""

    def __init__(self, keeper: Keeper, prepared: PreparedRun) -> None:
        launch, backend = keeper.launch, prepared.backend
        secrets = ChainMap(launch.plan.secrets)  # each further command adds its own
        subject = Subject.of(backend, secrets, launch.descriptors.fds)
        super().__init__(keeper.loop, keeper.helpers, launch.policy, keeper.endings, subject)
        self._keeper, self._client, self._record = keeper, keeper.client, keeper.record
        self._prepared, self._backend, self._init = prepared, backend, prepared.init
        self._scribe = Scribe(keeper.loop, keeper.helpers, keeper.record)
        gateway = prepared.gateway[0] if prepared.gateway else None
        late = prepared.late_gateway
        self.opener = HostOpener(
            gateway, late and partial(late, self.services), keeper.record, keeper.endings
        )
        self._init_is_reaped = False
        self.commands: Commands | None = None
        self._stays_open = launch.plan.stays_open
        if prepared.spawner:
            from sandbox.keeper import commands

            self.commands = commands.Commands(
                keeper.loop,
                keeper.helpers,
                launch,
                keeper.record.report,
                keeper.record.location,
                prepared,
                self,
            )
        if not self._stays_open:
            self.parent = prepared.init
        root = os.getpid() if backend.adopts_orphans else None
        lineage = Lineage(root, prepared.init_pid, prepared.leader, keeper.helpers.pids)
        spawner = prepared.spawner and prepared.spawner.pid
        backend.follow(lineage._replace(is_sealed=prepared.seal.name != "off", spawner=spawner))

    # The lifecycle's hooks, in their order

    def before_launch(self) -> None:
        keeper, loop = self._keeper, self._loop
        forking.forbid_imports()
        host.refuse_tracing()
        self._backend.watch(loop)
        self.start_clock()
        self._client.send(protocol.Starting(self.began, self.deadline))
        self._init.channel.send(protocol.Start(self.deadline))
        loop.on_signal(signal.SIGCHLD, self._reap)
        loop.on_message(self._prepared.command, self._on_leader, self._on_exec)
        if control := keeper.control:
            join = self.commands.serve if self.commands else None
            control.serve(loop, self._helpers, self, join, self.opener, self._open_port)
        keeper.client_to_init.close()
        keeper.launch.descriptors.close(keep=["report"])
        for part in self._prepared.parts:
            part.after_launch()
        self._reap()
        keeper.waker.rest()  # a waiting run uses no CPU

    def has_ended(self) -> bool:
        if self._stays_open:
            is_broken = self._init.status is not None or self._prepared.command.ended
            return super().has_ended() or is_broken or self._init.channel.ended
        exited = self._init.status is not None and self._prepared.command.ended
        return bool(self.endings.chosen) or exited or self._init.channel.ended

    def _on_ending(self, is_before_deadline: bool) -> None:
        self._keeper.waker.resume()
        while message := self._prepared.command.receive():
            self._on_leader(message)
        super()._on_ending(is_before_deadline)

    def end(self) -> None:
        if not self.endings.chosen:
            part = "spawner" if self._stays_open and not self._init.channel.ended else "init"
            self.endings.lose_part(f"sandbox's {part} process was killed")
        if self.commands:
            self.commands.shut()
        self._show_life()
        if self.commands and not (self._stays_open or self.commands.live) and self._has_exited():
            # An idle spawner is most often all that is left, and is quicker asked than ended.
            self.commands.runners.retire()
            until = host.now() + timing.SPAWNER_EXIT
            self._loop.when(lambda: self._init.empty, until, lambda _: self.lifecycle.end())
        else:
            super().end()

    def _has_exited(self) -> bool:
        return self.endings.by_itself and self._backend.adopts_orphans

    def take_snapshot(self, done: Callable[[Details], object]) -> None:
        """An idle open sandbox has only our own processes, and so is spared the helper's fork."""
        is_idle = self.commands and not (self.commands.live or self.parent)
        is_sound = self._backend.adopts_orphans and self._init.status is None
        if is_idle and is_sound and self.lifecycle.state is State.SNAPSHOT:
            done({})
        else:
            super().take_snapshot(done)

    def descendants_are_gone(self) -> bool:
        if self._init.empty or not self._backend.adopts_orphans:
            return self._init.status is not None or self._init.channel.ended
        return self._init_is_reaped and set(host.children(os.getpid())) <= self._helpers.pids

    def describe(self, members: Iterable[Member], details: Details) -> list[Process]:
        return processes.describe_run(members, details, self._record.location)

    def on_kill_time(self, when: float) -> None:
        assert self.endings.chosen
        self._init.channel.send(protocol.KillTime(when))
        self._client.send(protocol.TearingDown(self.endings.chosen, when))
        if self.commands:
            self.commands.runners.retire()

    def last_resort(self, left: list[Member]) -> None:
        """Without its pid 1 the kernel ends a namespace; and a stalled init is of no use."""
        if self._prepared.seal.owns_pids or not left:
            self._kill_init()

    def settle(self, done: Callable[[], object]) -> None:
        def dismiss_helpers() -> None:
            self._scribe.stop()
            self._helpers.kill_all()
            if self._init.empty and not self._scribe.is_writing:
                done()
            else:
                until = host.now() + timing.FINISH
                self._loop.when(lambda: not self._helpers.pids, until, lambda _: done())

        settle_own = partial(super().settle, dismiss_helpers)
        if self.commands:
            self.commands.settle(settle_own)
        else:
            settle_own()

    def missing_proof(self) -> str | None:
        """The proof is init's ECHILD or, if init has died, our own, once the helpers have gone."""
        if self._init.empty or not self._backend.adopts_orphans or self._reap():
            return None
        return "a descendant is left, but it cannot be seen in /proc"

    def after_verify(self, cleanup: Cleanup) -> None:
        self._record.report["cleanup"] = cleanup
        report.add_usage(self._record.report, self._init.cpu_s, self._backend.usage())
        if cleanup["verdict"] != "clean":
            self._kill_init()
        elif not self._init.empty:
            self._init.channel.send(protocol.Release())
        self._loop.at(None, self._show_life)
        if self.commands:
            self.commands.conclude(cleanup)

    def see_everyone_out(self) -> None:
        """After the report."""
        if self.commands:
            self.commands.hang_up()
        if self._record.report["cleanup"]["verdict"] == "clean":  # else init may be stuck
            until = host.now() + timing.FINISH
            self._loop.run_until(lambda: self._init_is_reaped and not self._helpers.pids, until)

    # News

    def hear(self, news: Message) -> None:
        match news:
            case Measured():
                self._record.add_measurements(news)
            case Notice(text, is_alert):
                self._record.notice(text, is_alert)
            case Allowed():
                self.opener.hear(news)
            case Question() | Withdrawn():
                self._client.send(news)
            case Unfinished(fds):
                forking.close_each(fds)
        self._scribe.note_change()

    def _open_port(self, request: protocol.OpenPort) -> Message:
        if self.endings.chosen:
            return protocol.Declined("the run is ending", "closed")
        if not (publish := self._prepared.publish):
            if request.outside in (0, request.inside):
                return protocol.OpenPort(request.inside, request.inside)
            return protocol.Declined(
                "the run's network is not confined, so its server is at "
                f"localhost:{request.inside} already. For another number, start it with --publish"
            )
        try:
            outside = publish(request.outside, request.inside, self.services.start)
        except Refused as error:
            return protocol.Declined(str(error))
        self._record.tell_draft()
        self._scribe.note_change()
        return protocol.OpenPort(outside, request.inside)

    def _on_leader(self, message: Message) -> None:
        match message:
            case protocol.ExecFailed(exit_code, reason):
                launch = self._keeper.launch
                if launch.argv and exit_code != report.EXIT_FAILED:
                    for feature in self._prepared.features:
                        reason = feature.why_not_started(
                            launch.argv[0], launch.plan.environ, reason
                        )
                self.endings.end(Ending("not_started", exit_code, reason))
            case protocol.Serving() if self.commands:
                self.commands.open(on_launch=partial(self._client.send, protocol.Launched()))

    def _on_exec(self) -> None:
        has_failed = self.endings.chosen and self.endings.chosen.outcome == "not_started"
        if not has_failed and not self._stays_open:
            self._client.send(protocol.Launched())

    def _show_life(self) -> None:
        """Every step from here on is bounded, so the client need only know that we are at it."""
        if not self._client.backlog:
            self._client.send(protocol.Alive())
        self._loop.at(host.now() + timing.HEARTBEAT, self._show_life)

    # Our children: init, the helpers, and any orphans of init's

    def _reap(self) -> bool:
        return reap(
            self._on_child_exit, lambda pid: self._is_init(pid) or pid in self._helpers.pids
        )

    def _is_init(self, pid: int) -> bool:
        return pid == self._prepared.init_pid and not self._init_is_reaped

    def _on_child_exit(self, pid: int, status: int) -> None:
        if self._is_init(pid):
            self._init_is_reaped = True
            self._backend.follow(self._backend.lineage._replace(init=None))
        elif pid in self._helpers.pids:
            self._helpers.pids.remove(pid)
        elif pid == self._prepared.leader and self._init.status is None:
            self._init.status = status  # we adopted it when init died

    def _kill_init(self) -> None:
        if not self._init_is_reaped:
            os.kill(self._prepared.init_pid, signal.SIGKILL)
