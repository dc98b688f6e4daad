"""The keeper's first half: choose what works here, and bring the command to the brink of exec.

Each mechanism is tried for real. Nothing of the command's runs until the keeper says so, so a
choice that fails half-way can be undone and the next one tried.
"""

import errno
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from sandbox import features
from sandbox.core import timing
from sandbox.core.helpers import Helpers
from sandbox.core.init import become_init
from sandbox.core.plan import Launch
from sandbox.core.protocol import Hello, Proceed
from sandbox.core.reaper import ReaperLink
from sandbox.features.base import Feature, Interrupted, LateGateway, Making, Publisher
from sandbox.keeper.endings import Endings
from sandbox.keeper.record import RunRecord
from sandbox.policy import command_rules, environment
from sandbox.records import reach, scratch
from sandbox.text import well_formed
from sandbox.units import parse_ports
from sandbox_platform import host, mechanisms
from sandbox_platform.contract import (
    Backend,
    Part,
    Refused,
    Request,
    RunLocation,
    Seal,
    Unavailable,
)
from sandbox_platform.contract.causes import shortage_advice
from sandbox_platform.contract.messages import Failed, Message, PassedOver, Ready
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.forking import reap
from sandbox_platform.posix.loop import Loop

_T = TypeVar("_T")

# These say nothing of the mechanism, and must not win a run a weaker one. EAGAIN from a backend is
# a busy manager or a quota of cgroups; from a seal it is the limit of processes.
_NO_ROOM = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGES = {"backend": _NO_ROOM, "seal": (*_NO_ROOM, errno.EAGAIN)}


class Spawner(NamedTuple):
    """The process that forks the runners."""

    channel: Channel
    pid: int


class PreparedRun(NamedTuple):
    """A sandbox whose init and first process are in place, and wait."""

    backend: Backend
    seal: Seal
    parts: Sequence[Part]
    init_pid: int
    init: ReaperLink
    leader: int
    command: Channel  # ends at the exec, unless it brings `ExecFailed`; or leads to the spawner
    features: Sequence[Feature]
    spawner: Spawner | None
    gateway: tuple[Channel, int] | None = None  # its line and its pid
    catch_up: Callable[[Callable[[], object]], object] = lambda done: done()  # as in `Making`
    publish: Publisher | None = None
    late_gateway: LateGateway | None = None


class Setup:
    """Sets one sandbox up. `resources` gives back what was taken, also when a step has raised."""

    def __init__(
        self,
        launch: Launch,
        record: RunRecord,
        loop: Loop,
        client_to_init: Channel,
        endings: Endings,
        helpers: Helpers,
    ) -> None:
        self._launch = launch
        self._policy = launch.policy
        self._record = record
        self._loop = loop
        self._client_to_init = client_to_init
        self._endings = endings
        self._helpers = helpers
        self._parts: list[Part] = []
        self._init_pid: int | None = None
        self._features: list[Feature] = []
        self.resources = ExitStack()

    def run(self) -> PreparedRun:
        """Raises `Refused`, `Interrupted`, `OSError` or `ImportError`."""
        if refusal := self._launch.plan.refusal:
            raise Refused(refusal)
        # Not through the loop, since many steps wait for a child outside it.
        forking.catch_signal(signal.SIGCHLD, partial(_continue_children, os.getpid()))
        run = Making(
            self._launch,
            self._make_request(),
            self._record,
            self._loop,
            self._helpers,
            lambda: self._endings.chosen,
        )
        for entry in features.wanted_by(self._launch):
            self._features.append(feature := entry.load()(run))
            self._hold(feature)
        for feature in self._features:
            feature.prepare()
        backend = self._choose_backend(run.request)
        attempt = partial(self._try_seal, run.request, backend)
        prepared = self._first_that_works("seal", (*mechanisms.SEALS, "off"), attempt)
        self._hold(*prepared.seal.layers)
        saved = {
            "writable": reach.writable_paths(prepared.seal, run.copy.places if run.copy else {})
        }
        for feature in self._features:
            saved |= feature.start(backend, prepared.seal)
        self._announce(self._weaker_choices({"backend": backend.name, "seal": prepared.seal.name}))
        self._write_down(prepared, saved)
        for feature in self._features:
            feature.await_ready()
        return prepared._replace(
            gateway=run.gateway,
            catch_up=run.catch_up,
            publish=run.publish,
            late_gateway=run.late_gateway,
        )

    def abort(self) -> None:
        """End and reap an init whose command has not started, if there is one.

        The command's process exits when its pipe from init closes. As the keeper adopts that one,
        and has no other child that lives on, it can wait for all.
        """
        if self._init_pid is not None:
            os.kill(self._init_pid, signal.SIGKILL)
            self._init_pid = None
            give_up = host.now() + timing.ABORT
            while not reap(lambda pid, status: None) and host.now() < give_up:
                time.sleep(0.0005)

    def _hold(self, *parts: Part) -> None:
        for part in parts:
            self._parts.append(part)
            self.resources.callback(part.release)

    def _choose_backend(self, request: Request) -> Backend:
        create = partial(mechanisms.create_backend, request=request)
        backend = self._first_that_works("backend", mechanisms.BACKENDS, create)
        self._hold(backend, *backend.limits)
        self._record.report.update({"backend": backend.name, "backend_route": backend.route})
        if backend.adopts_orphans:
            host.become_subreaper()
        return backend

    def _try_seal(self, request: Request, backend: Backend, name: str) -> PreparedRun:
        """On failure nothing is left of the attempt."""
        create: Callable[[Request], Seal] = partial(mechanisms.create_seal, name, backend=backend)
        for feature in self._features:
            create = partial(feature.seal, name, create=create)
        seal = create(request)

        def be_init() -> int:
            to_init.close()
            to_command.close()
            if to_guests:
                to_guests.close()
            channels = (init_end, self._client_to_init, command_end, guests_end)
            return become_init(self._launch, request.run_id, backend, seal, *channels)

        with ExitStack() as undo:
            for layer in seal.layers:
                undo.callback(layer.release)
            undo.callback(self.abort)
            with ExitStack() as theirs:
                to_init, init_end = self._pair(undo, theirs)
                to_command, command_end = self._pair(undo, theirs)
                takes_guests = self._launch.plan.takes_guests
                to_guests, guests_end = self._pair(undo, theirs) if takes_guests else (None, None)
                self._init_pid = pid = _fork_into(seal, be_init)
            for feature in self._features:
                feature.beside_init(
                    seal, undo
                )  # undone before `abort`, which waits for every child
            leader = self._await_ready(seal, pid, init := ReaperLink(to_init), to_command)
            spawner = Spawner(to_command, leader) if request.stays_open else None
            if to_guests:
                spawner = self._await_spawner(seal, pid, to_guests)
            undo.pop_all()
        return PreparedRun(
            backend, seal, self._parts, pid, init, leader, to_command, self._features, spawner
        )

    def _pair(self, our_stack: ExitStack, their_stack: ExitStack) -> tuple[Channel, Channel]:
        ours, theirs = Channel.pair_on(our_stack, their_stack)
        our_stack.callback(self._loop.forget, ours)
        return ours, theirs

    def _await_ready(self, seal: Seal, pid: int, init: ReaperLink, command: Channel) -> int:
        """Returns the pid of the command's process."""
        for layer in seal.layers:
            layer.adopt(pid)
        init.channel.send(Proceed())
        heard: list[Message] = []
        self._loop.on_message(init.channel, init.hear)
        self._loop.on_message(command, heard.append)

        def settled() -> bool:
            ready = bool(heard) and init.leader is not None
            return ready or command.ended or init.channel.ended or bool(self._endings.chosen)

        self._loop.run_until(settled, host.now() + timing.SET_UP)
        self._loop.forget(command)
        if self._endings.chosen:
            raise Interrupted
        word = heard[0] if heard else command.receive()
        if isinstance(word, Failed):
            if word.is_unavailable:
                raise Unavailable(word.reason, word.fix, word.code, word.is_passing)
            raise Refused(word.reason)
        leaders: Sequence[int | None] = host.children(pid) if seal.owns_pids else [init.leader]
        if len(leaders) > 1 and init.leader:
            leaders = [host.outer_pid(init.leader, host.children(pid))]
        if not isinstance(word, Ready) or init.channel.ended or not leaders or leaders[0] is None:
            # Not `Unavailable`: a stray kill must not win the run a weaker seal.
            raise Refused("init died or hung while the run was being set up")
        for layer, (notices, open_ways, enforcement) in zip(seal.layers, word.notes, strict=True):
            layer.notices += notices
            layer.open_ways += open_ways
            layer.enforcement |= enforcement
        return leaders[0]

    def _await_spawner(self, seal: Seal, init: int, channel: Channel) -> Spawner | None:
        if not isinstance(hello := channel.wait(timing.SET_UP), Hello):
            return None
        pid = host.outer_pid(hello.pid, host.children(init)) if seal.owns_pids else hello.pid
        self._loop.on_message(channel, lambda message: None)
        return Spawner(channel, pid) if pid else None

    def _make_request(self) -> Request:
        sandbox, policy, record = self._launch.plan, self._policy, self._record

        def make_scratch() -> str:
            path = scratch.path_for(record.run_id, sandbox.caller_environ)
            if "scratch" not in record.location:
                record.claim({"scratch": path})
                os.mkdir(path, 0o700)
            return path

        return Request(
            run_id=record.run_id,
            cwd=sandbox.cwd,
            environ=sandbox.caller_environ,
            fds=self._launch.descriptors.fds,
            lifetime=policy.timeout + policy.grace + timing.KILL_LIMIT if policy.timeout else None,
            stays_open=sandbox.stays_open,
            takes_commands=sandbox.takes_commands,
            state_folder=sandbox.state_folder,
            installation=tuple(sandbox.installation),
            claim=record.claim,
            scratch=make_scratch,
            own_home=sandbox.home.path if sandbox.home else "",
            listed=tuple(sandbox.home.listed or ()) if sandbox.home else (),
            **{name: getattr(policy, name) for name in Request._fields if hasattr(policy, name)},
        )._replace(publish=tuple(parse_ports(each)[1] for each in policy.publish))

    def _first_that_works(
        self, kind: str, names: Sequence[str], attempt: Callable[[str], _T]
    ) -> _T:
        """The report gets the reason for each that does not. Raises `Refused` if none does."""
        wanted = getattr(self._policy, kind)
        if wanted != "auto" and wanted not in names:
            raise Refused(f"--{kind} {wanted} does not exist on this platform; use --{kind} auto")
        for name in names if wanted == "auto" else [wanted]:
            try:
                return attempt(name)
            except Unavailable as error:
                entry = error.as_entry(kind, name)
                entry["reason"] = well_formed(entry["reason"])
                self._record.report["passed_over"].append(entry)
                if error.code in _SHORTAGES[kind]:
                    entry["fix"] = fix = shortage_advice(error.code) or "run fewer at once"
                    raise Refused(
                        f"the {name} {kind} ran out of resources: {error}; {fix}"
                    ) from None
        subject = f"no {kind} can" if wanted == "auto" else f"that {kind} cannot"
        reasons = _reasons(self._passed_over(kind))
        way_out = "; leave out --seal off" if wanted == "off" else ""
        raise Refused(f"{subject} do what was asked here. {reasons}{way_out}")

    def _passed_over(self, kind: str) -> list[PassedOver]:
        return [entry for entry in self._record.report["passed_over"] if entry["kind"] == kind]

    def _weaker_choices(self, chosen: dict[str, str]) -> list[str]:
        """Notices. What a host always lacks is only in the report, unless no seal is left."""
        notices = []
        for kind, name in chosen.items():
            entries = self._passed_over(kind)
            if name == "off" and entries:
                notices.append(f"the run is not sealed. {_reasons(entries)}")
            elif passing := [entry for entry in entries if entry["passing"]]:
                notices.append(f"the run has the weaker {name} {kind}. {_reasons(passing)}")
        return notices

    def _announce(self, shortfalls: list[str]) -> None:
        draft = self._record.report
        open_ways: list[str] = []
        for part in self._parts:
            shortfalls += part.notices
            open_ways += part.open_ways
            draft["enforcement"] |= {key: well_formed(how) for key, how in part.enforcement.items()}
            draft["network"] = part.network or draft["network"]
            draft["passed_over"] += part.passed_over
        draft["open_ways"] = list(dict.fromkeys(map(well_formed, open_ways)))
        if self._launch.command:
            shortfalls += command_rules.notices(self._launch.plan.command_rules, self._launch.argv)
        if shared := [each for part in self._parts for each in part.shared]:
            shortfalls += self._on_sharing(shared)
        if shortfalls and self._policy.strict:
            raise Refused(f"--strict refuses to go on: {'; '.join(dict.fromkeys(shortfalls))}")
        for text in [*shortfalls, *environment.notices(self._policy, self._launch.plan.environ)]:
            self._record.notice(text)
        for text in self._launch.plan.notices or ():
            self._record.notice(text)
        if self._policy.allow_socket:
            opened = ", ".join(self._policy.allow_socket)
            self._record.notice(f'"clean" does not cover work started through {opened}')

    def _on_sharing(self, shared: list[str]) -> list[str]:
        """The notice of what every world shares with this host, unless the user has had it."""
        fixes = [each["fix"] for each in self._passed_over("seal")] or ["use --seal namespaces"]
        text = (
            f"under Landlock the run shares these with the host: {'; '.join(shared)}. "
            f"To have namespaces, which share none: {fixes[0] or 'see `sandbox doctor`'}"
        )
        if self._policy.strict or self._launch.plan.dry_run:
            return [text]
        state = self._record.state
        if self._policy.quiet or (state and not state.note_as_said(" ".join(shared))):
            return []
        return [f"{text}. This is said only once; each report lists them"]

    def _write_down(self, prepared: PreparedRun, saved: RunLocation) -> None:
        backend = prepared.backend
        self._record.report["seal"] = prepared.seal.name
        self._record.report["cleanup"]["guarantee"] = backend.guarantee
        self._record.claim(
            {
                "backend": backend.name,
                "init": [prepared.init_pid, host.birth(prepared.init_pid)],
                "leader": [prepared.leader, host.birth(prepared.leader)],
                "session": os.getsid(prepared.leader),
                "owns_pids": prepared.seal.owns_pids,
                "stays_open": self._launch.plan.stays_open,
                "is_world": self._launch.is_world,
                **({"spawner": prepared.spawner.pid} if prepared.spawner else {}),
                "began": time.time(),
                "timeout": self._policy.timeout or None,
                "grace": self._policy.grace,
                **saved,
            }
        )


def _continue_children(keeper: int, *_: object) -> None:
    """Those that someone has stopped. In a fork, which inherits this handler, it finds none."""
    with suppress(OSError):
        for pid in host.children(keeper):
            if host.take_stop(pid):
                os.kill(pid, signal.SIGCONT)


def _fork_into(seal: Seal, body: Callable[[], int]) -> int:
    flags = 0
    for layer in seal.layers:
        flags |= layer.clone_flags
    try:
        return forking.spawn(body, partial(host.fork, flags))
    except OSError as error:
        if not flags:
            raise
        raise mechanisms.explain_refused_fork(error) from None


def _reasons(entries: list[PassedOver]) -> str:
    return "; ".join(
        f"{each['name']}: {each['reason']}" + (f" (to fix: {each['fix']})" if each["fix"] else "")
        for each in entries
    )
