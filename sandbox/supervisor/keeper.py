"""The keeper: one thread that waits on events, and takes every run through the one lifecycle.

    prepare -> launch -> watch -> snapshot -> first signal and CONT -> grace
            -> KILL until empty -> verify -> release -> report

It hears `cancel` (signal, grace) and `look` from the client, and tells the client:

    draft      site, report     where the run lives; sent before anything is made
    notice     text
    starting   began, deadline
    launched                    the command has been executed
    seen       processes        the answer to `look`
    ending     ending, kill_at  the teardown has begun
    busy       until            do not take silence for a hang until then; null: at all
    verified   report
    published                   the report and the record are written
"""

from __future__ import annotations

import os
import resource
import signal
import time
from functools import partial

from sandbox import report, report_file
from sandbox.launch import Launch
from sandbox.report import EXIT_FAILED, EXIT_LIMIT, EXIT_TIMED_OUT, Ending
from sandbox.supervisor import scratch, staging
from sandbox.supervisor.ledger import Ledger
from sandbox.supervisor.services import Services
from sandbox.supervisor.sides import Sides
from sandbox.supervisor.snapshot import LOOK_MOST_DESCRIBED, LOOK_TIME_LIMIT, Camera, Snapshot
from sandbox.supervisor.staging import Stage
from sandbox.supervisor.teardown import KILL_PATIENCE, Teardown
from sandbox.units import format_duration, signal_name
from sandbox_platform import forking, host
from sandbox_platform.channel import Channel, Message
from sandbox_platform.contract import Backend, Lineage, Member, Part, Refused
from sandbox_platform.loop import Loop

CANCELLING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_FINISH_LIMIT = 2.0  # for services to say their last, and for our own processes to exit
_RELEASE_LIMIT = 60.0  # the run may have left a great many temporary files
_BY_ITSELF = ("exited", "signalled")
_EXIT_CODES = {"idle": EXIT_TIMED_OUT, "limit": EXIT_LIMIT}


def become_keeper(launch: Launch, client: Channel, client_to_init: Channel) -> None:
    """The whole life of a newly forked keeper, in which every signal starts out blocked."""
    os.setsid()  # before anything is made, so that a kill of the client's group leaves nothing
    forking.close_all_but([2, client.fd, client_to_init.fd, *launch.descriptors()])
    host.take_role("sandbox-keeper")
    os.umask(launch.umask & 0o077)
    _allow_many_descriptors()
    try:
        if "cwd" in launch.handles:
            os.fchdir(launch.handles["cwd"])
        Keeper(launch, client, client_to_init).run()
    except Exception as error:
        client.send("crashed", error=repr(error))
        raise
    finally:
        client.flush()


def _allow_many_descriptors() -> None:
    """A teardown holds one for each process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else hard
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    except (OSError, ValueError):
        pass


class Keeper:
    def __init__(self, launch: Launch, client: Channel, client_to_init: Channel) -> None:
        self._launch = launch
        self._policy = launch.policy
        self._client = client
        self._client_to_init = client_to_init
        self._loop = Loop(self_waking=True)
        self._sides = Sides()
        self._services = Services(self._loop, self._sides, self._on_service, self._abandon)
        self._ledger = Ledger(launch, client)
        self._parts: list[Part] = []
        self._began = host.now()
        self._deadline: float | None = None
        self._grace = self._policy.grace
        self._ending: Ending | None = None
        self._matched: Ending | None = None  # --done-when or --fail-when, waiting out the grace
        self._cancelled = False
        self._cancelling_signal: int | None = None
        self._teardown: Teardown | None = None
        self._init_reaped = False

    def run(self) -> None:
        self._loop.on_message(self._client, self._on_client, self._on_client_death)
        for number in CANCELLING_SIGNALS:
            reason = f"the keeper got {signal_name(number)}"
            self._loop.on_signal(number, partial(self._cancel, reason, 128 + number))
        self._loop.on_signal(signal.SIGCHLD, lambda: None)  # the caller may have ignored it
        status = None
        if prepared := self._prepare():
            status = self._supervise(*prepared)
        else:
            self._ledger.report["cleanup"] = report.nothing_to_clean()
        assert self._ending
        if self._cancelling_signal:  # the client will let that signal end it
            self._ending = self._ending._replace(exit_code=128 + self._cancelling_signal)
        report.conclude(self._ledger.report, self._ending, status, host.now() - self._began)
        self._client.send("busy", until=host.now() + _RELEASE_LIMIT)
        for part in reversed(self._parts):
            part.release()
        scratch.remove(self._ledger.run_id, self._ledger.site)
        self._ledger.close()
        if prepared:
            self._loop.run_until(self._ours_are_reaped, host.now() + _FINISH_LIMIT)

    # Before the command

    def _prepare(self) -> tuple[Backend, Stage] | None:
        """None, with the ending set, if the command is not to start."""
        stage = None
        try:
            backend, stage, shortfalls = self._choose()
            self._announce(backend, stage, shortfalls)
            root = os.getpid() if backend.adopts_orphans else None
            backend.follow(Lineage(root, stage.init_pid, stage.leader, self._sides.pids))
            if not self._launch.dry_run:
                self._loop.turn(0)  # a cancellation may be waiting
                if self._ending is None:
                    for part in self._parts:
                        for service in part.services():
                            self._services.start(service)
                    return backend, stage
            self._end(Ending("not_started", 0, "dry run"))
        except staging.Interrupted:
            pass
        except Refused as error:
            self._end(Ending("not_started", EXIT_FAILED, str(error)))
        except OSError as error:
            self._end(Ending("not_started", EXIT_FAILED, f"cannot set the run up: {error}"))
        if stage:
            for pid in self._sides.pids:
                self._sides.kill(pid)
            staging.abort(stage.init_pid)
        return None

    def _choose(self) -> tuple[Backend, Stage, list[str]]:
        policy = self._policy
        if policy.report and not self._launch.dry_run:
            report_file.clear(self._launch.handles["report"], policy.report)
        watched = (policy.idle_timeout, policy.done_when, policy.fail_when, policy.max_output)
        if (any(watched) or policy.log) and not self._launch.dry_run:
            from sandbox.relay import interpose

            self._parts.append(interpose(self._launch))
        request = staging.make_request(self._launch, self._ledger)
        create = partial(host.create_backend, request=request)
        backend, _ = staging.first_that_works("backend", policy.backend, host.BACKENDS, create)
        self._parts += [backend, *backend.limits]
        self._ledger.report.update(backend=backend.name, backend_route=backend.route)
        if backend.adopts_orphans:
            host.become_subreaper()
        stager = staging.Stager(
            self._launch,
            request,
            backend,
            self._loop,
            self._client_to_init,
            lambda: self._ending is not None,
        )
        seals = (*host.SEALS, "off")
        stage, reasons = staging.first_that_works("seal", policy.seal, seals, stager.attempt)
        self._parts += stage.enclosure.layers
        unsealed = stage.enclosure.seal == "off" and reasons
        return backend, stage, [f"the run is not sealed. {'; '.join(reasons)}"] if unsealed else []

    def _announce(self, backend: Backend, stage: Stage, shortfalls: list[str]) -> None:
        draft = self._ledger.report
        draft["seal"] = stage.enclosure.seal
        draft["cleanup"]["guarantee"] = backend.guarantee
        for part in self._parts:
            shortfalls += [text for text in part.notices if text not in shortfalls]
            draft["open_ways"] += [way for way in part.open_ways if way not in draft["open_ways"]]
            draft["enforcement"] |= part.enforcement
            draft |= part.fields
        draft["open_ways"] = list(dict.fromkeys(draft["open_ways"]))
        shortfalls = list(dict.fromkeys(shortfalls))
        if shortfalls and self._policy.strict:
            raise Refused(f"--strict refuses to go on: {'; '.join(shortfalls)}")
        for text in shortfalls:
            self._ledger.notice(text)
        if self._policy.allow_socket:
            opened = ", ".join(self._policy.allow_socket)
            self._ledger.notice(f'"clean" does not cover work started through {opened}')
        timeout = self._policy.timeout
        self._ledger.claim(
            {
                "backend": backend.name,
                "init": [stage.init_pid, host.birth(stage.init_pid)],
                "leader": [stage.leader, host.birth(stage.leader)],
                "session": os.getsid(stage.leader),
                "owns_pids": stage.enclosure.owns_pids,
                "grace": self._policy.grace,
                "signal": self._policy.signal,
                "began": time.time(),
                "timeout": timeout or None,
            }
        )

    # While it runs

    def _supervise(self, backend: Backend, stage: Stage) -> int | None:
        """From the launch to the verdict. Returns the command's wait status."""
        self._stage, self._backend = stage, backend
        backend.watch(self._loop)
        camera = self._camera = Camera(self._loop, self._sides, backend, self._launch)
        self._start(stage)
        if control := self._ledger.control:
            cancel = partial(self._cancel, "`sandbox kill` ended it", 128 + signal.SIGTERM)
            control.serve(self._loop, self._sides, camera, cancel)
        self._watch(stage)
        self._tear_down(backend, stage, camera)
        return stage.init.status

    def _start(self, stage: Stage) -> None:
        host.refuse_tracing()
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._began = host.now()
        self._deadline = self._began + self._policy.timeout if self._policy.timeout else None
        stage.init.channel.send("start", deadline=self._deadline)
        self._client.send("starting", began=self._began, deadline=self._deadline)
        self._loop.on_message(stage.command, self._on_exec_failure, self._on_exec)
        self._client_to_init.close()
        self._launch.close(keep=["report"])
        for part in self._parts:
            part.launched()
        self._reap()

    def _watch(self, stage: Stage) -> None:
        init = stage.init

        def command_ended() -> bool:
            return (init.status is not None and stage.command.ended) or init.channel.ended

        self._loop.run_until(lambda: self._ending or command_ended(), self._deadline)
        while message := stage.command.receive():
            self._on_exec_failure(message)
        late = self._deadline is not None and (init.exited_at or host.now()) >= self._deadline
        if late:
            reason = f"timed out after {format_duration(self._policy.timeout)}"
            self._end(self._matched or Ending("timed_out", EXIT_TIMED_OUT, reason))
        elif init.status is not None:
            self._end(Ending.by_itself(init.status))
        else:
            self._abandon("sandbox's init process was killed")

    def _tear_down(self, backend: Backend, stage: Stage, camera: Camera) -> None:
        teardown = self._teardown = Teardown(self._loop, backend, self._descendants_are_gone)
        details = {}
        self._set_kill_time(host.now() + self._grace)
        if not teardown.is_over():
            details = camera.take().details
            self._set_kill_time(host.now() + self._grace)
            teardown.terminate(self._policy.signal)
            teardown.kill(self._last_resort)
        over = teardown.is_over()
        self._finish_services(patient=over)
        verdict, evidence = teardown.verify(self._missing_proof())
        if verdict == "leaked":
            details |= camera.take().details
        draft = self._ledger.report
        draft["cleanup"] = teardown.account(verdict, evidence, details, self._ledger.site)
        draft["usage"] |= {"cpu_s": stage.init.cpu_s} | backend.usage()
        if over and not stage.init.empty:
            stage.init.channel.send("release")
        elif not over:
            self._kill_init()

    def _set_kill_time(self, when: float) -> None:
        assert self._teardown
        self._teardown.kill_at = when
        self._stage.init.channel.send("ending", kill_at=when)
        self._client.send("ending", ending=self._ending, kill_at=when)

    def _finish_services(self, patient: bool) -> None:
        services = self._services
        services.finish()
        assert self._ending
        if patient and self._ending.outcome in _BY_ITSELF and services.are_draining():
            # Without us the command would have waited for a slow reader. So do we.
            self._client.send("busy", until=self._deadline)
            self._loop.run_until(
                lambda: self._cancelled or not services.are_draining(), self._deadline
            )
            if services.are_draining() and not self._cancelled:
                reason = "timed out while its last output was waiting for a reader"
                self._ending = Ending("timed_out", EXIT_TIMED_OUT, reason)
        self._loop.run_until(services.are_finished, host.now() + _FINISH_LIMIT)
        if services.are_draining():
            self._ledger.notice("some output was dropped, since nothing was reading it")
        for pid in self._sides.pids:
            self._sides.kill(pid)
        if not self._stage.init.empty:  # then the proof is our own ECHILD
            self._loop.run_until(lambda: not self._sides.pids, host.now() + _FINISH_LIMIT)

    # Evidence

    def _descendants_are_gone(self) -> bool:
        init = self._stage.init
        if init.empty:
            return init.status is not None or init.channel.ended
        if not self._backend.adopts_orphans:
            return init.status is not None or init.channel.ended
        return self._init_reaped and set(host.children(os.getpid())) <= self._sides.pids

    def _missing_proof(self) -> str | None:
        if self._stage.init.empty or not self._backend.adopts_orphans or self._reap():
            return None
        return "a descendant is left, but it cannot be seen in /proc"

    def _last_resort(self, left: list[Member]) -> None:
        """Without its pid 1 the kernel ends a namespace; and a stalled init is no use."""
        if self._stage.enclosure.owns_pids or not left:
            self._kill_init()
        self._client.send("busy", until=host.now() + KILL_PATIENCE)

    def _kill_init(self) -> None:
        if not self._init_reaped:
            os.kill(self._stage.init_pid, signal.SIGKILL)

    def _ours_are_reaped(self) -> bool:
        leaked = self._ledger.report["cleanup"]["verdict"] != "clean"
        return leaked or (self._init_reaped and not self._sides.pids)

    def _reap(self) -> bool:
        """True on ECHILD. One of ours that has been stopped is continued."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | host.WAIT_ALL))[0]:
                pid, status = found
                if os.WIFSTOPPED(status):
                    if pid == self._stage.init_pid or pid in self._sides.pids:
                        os.kill(pid, signal.SIGCONT)
                elif pid == self._stage.init_pid and not self._init_reaped:
                    self._init_reaped = True
                    self._backend.follow(self._backend.lineage._replace(init=None))
                elif pid == self._stage.leader and self._stage.init.status is None:
                    self._stage.init.status = status  # we adopted it when init died
                else:
                    self._sides.pids.discard(pid)
        except ChildProcessError:
            return True
        return False

    # Events

    def _end(self, ending: Ending) -> None:
        """The first reason to end stands."""
        self._ending = self._ending or ending

    def _abandon(self, reason: str) -> None:
        self._end(Ending("abandoned", EXIT_FAILED, reason))

    def _cancel(self, reason: str, exit_code: int, grace: float | None = None) -> None:
        self._cancelled = True
        self._end(Ending("cancelled", exit_code, reason))
        if grace is not None:
            self._grace = min(self._grace, grace)
            if self._teardown and host.now() + grace < self._teardown.kill_at:
                self._set_kill_time(host.now() + grace)

    def _on_client(self, message: Message) -> None:
        if message["event"] == "look":
            self._camera.begin(LOOK_MOST_DESCRIBED, LOOK_TIME_LIMIT, self._show_client)
            return
        number = message["signal"]
        self._cancelling_signal = self._cancelling_signal or number
        reason = f"cancelled by {signal_name(number)}" if number else "cancelled"
        self._cancel(reason, 128 + (number or signal.SIGTERM), message["grace"])

    def _show_client(self, snapshot: Snapshot) -> None:
        self._client.send("seen", processes=snapshot.entries(self._ledger.site))

    def _on_client_death(self) -> None:
        self._cancelled = True
        self._abandon("the process that started the run died")

    def _on_exec(self) -> None:
        if self._ending is None or self._ending.outcome != "not_started":
            self._client.send("launched")

    def _on_exec_failure(self, message: Message) -> None:
        self._end(Ending("not_started", message["exit_code"], message["reason"]))

    def _on_service(self, message: Message) -> None:
        if message["event"] == "report":
            self._ledger.report.update(message["fields"])
        elif message["event"] == "notice":
            self._ledger.notice(message["text"])
        elif message["event"] == "end":
            outcome = message["outcome"]
            exit_code = message.get("exit_code", _EXIT_CODES.get(outcome, EXIT_FAILED))
            ending = Ending(outcome, exit_code, message["reason"], message.get("limit"))
            self._on_service_ending(ending, message.get("after_grace", False))

    def _on_service_ending(self, ending: Ending, after_grace: bool) -> None:
        if after_grace:
            if self._matched is None:
                self._loop.at(host.now() + self._grace, lambda: self._end(self._matched or ending))
            elif self._ending == self._matched:
                self._ending = ending  # --fail-when wins, even during the teardown
            self._matched = ending
        elif ending.outcome == "idle":
            self._end(self._matched or ending)
        elif self._ending and self._ending.outcome in _BY_ITSELF:
            self._ending = ending  # the news of an OOM kill comes after the death that it caused
        else:
            self._end(ending)
