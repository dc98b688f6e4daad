"""The keeper's first half: choose what works here, and bring the command to the brink of exec."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial

from sandbox import policy_sources, report_file
from sandbox.launch import Launch
from sandbox.supervisor import scratch
from sandbox.supervisor.ledger import Ledger
from sandbox.supervisor.staging import Stage, Stager
from sandbox.supervisor.teardown import KILL_LIMIT
from sandbox.text import well_formed
from sandbox_platform import host
from sandbox_platform.contract import Backend, Part, Refused, Request, Unavailable
from sandbox_platform.hints import TypeVar

_T = TypeVar("_T")

# These say nothing of the mechanism, and must not win a run a weaker one. They are known by their
# text, as they come from other processes. EAGAIN from a backend is a hung manager, or a quota.
_NO_ROOM = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGES = {"backend": _NO_ROOM, "seal": (*_NO_ROOM, errno.EAGAIN)}


class Preparation:
    """`parts` and `stage` hold what has been set up so far, also when a step has raised."""

    def __init__(self, launch: Launch, ledger: Ledger) -> None:
        self._launch = launch
        self._policy = launch.policy
        self._ledger = ledger
        self.parts: list[Part] = []
        self.stage: Stage | None = None

    def run(self, stager: Stager) -> tuple[Backend, Stage]:
        """Raises `Refused`, `Interrupted` or `OSError`."""
        request = self._make_request()
        if not self._launch.dry_run:
            self._add_own_parts(request)
        create = partial(host.create_backend, request=request)
        backend, _ = first_that_works("backend", self._policy.backend, host.BACKENDS, create)
        self.parts += [backend, *backend.limits]
        self._ledger.report.update(backend=backend.name, backend_route=backend.route)
        if backend.adopts_orphans:
            host.become_subreaper()
        attempt = partial(stager.attempt, request, backend)
        stage, reasons = first_that_works("seal", self._policy.seal, (*host.SEALS, "off"), attempt)
        self.stage = stage
        self.parts += stage.enclosure.layers
        unsealed = stage.enclosure.seal == "off" and reasons
        self._announce([f"the run is not sealed. {'; '.join(reasons)}"] if unsealed else [])
        self._record(backend, stage)
        return backend, stage

    def _make_request(self) -> Request:
        launch, policy, ledger = self._launch, self._policy, self._ledger

        def make_scratch() -> str:
            path = scratch.path_for(ledger.run_id, launch.caller_environ)
            if "scratch" not in ledger.site:
                ledger.claim({"scratch": path})
                os.mkdir(path, 0o700)
            return path

        return Request(
            run_id=ledger.run_id,
            cwd=launch.cwd,
            environ=launch.caller_environ,
            fds=launch.fds,
            lifetime=policy.timeout + policy.grace + KILL_LIMIT if policy.timeout else None,
            state_folder=ledger.state.path if ledger.state else None,
            claim=ledger.claim,
            scratch=make_scratch,
            **{name: getattr(policy, name) for name in Request._fields if hasattr(policy, name)},
        )

    def _add_own_parts(self, request: Request) -> None:
        policy = self._policy
        if policy.report:
            report_file.clear(self._launch.handles["report"], policy.report)
        if self._launch.watches_output:
            from sandbox.relay import interpose

            self.parts.append(interpose(self._launch))
        if policy.protect:
            from sandbox.protection import ChangeWatch

            self.parts.append(ChangeWatch(request, self._ledger.notice))

    def _announce(self, shortfalls: list[str]) -> None:
        draft = self._ledger.report
        open_ways: list[str] = []
        for part in self.parts:
            shortfalls += part.notices
            open_ways += part.open_ways
            draft["enforcement"] |= {key: well_formed(how) for key, how in part.enforcement.items()}
            draft |= part.fields
        draft["open_ways"] = list(dict.fromkeys(map(well_formed, open_ways)))
        shortfalls += policy_sources.notices(self._policy, self._launch.argv)
        if shortfalls and self._policy.strict:
            raise Refused(f"--strict refuses to go on: {'; '.join(dict.fromkeys(shortfalls))}")
        for text in shortfalls:
            self._ledger.notice(text)
        if self._policy.allow_socket:
            opened = ", ".join(self._policy.allow_socket)
            self._ledger.notice(f'"clean" does not cover work started through {opened}')

    def _record(self, backend: Backend, stage: Stage) -> None:
        self._ledger.report["seal"] = stage.enclosure.seal
        self._ledger.report["cleanup"]["guarantee"] = backend.guarantee
        self._ledger.claim(
            {
                "backend": backend.name,
                "init": [stage.init_pid, host.birth(stage.init_pid)],
                "leader": [stage.leader, host.birth(stage.leader)],
                "session": os.getsid(stage.leader),
                "owns_pids": stage.enclosure.owns_pids,
                "began": time.time(),
                "timeout": self._policy.timeout or None,
                "grace": self._policy.grace,
            }
        )


def first_that_works(
    kind: str, wanted: str, names: Sequence[str], attempt: Callable[[str], _T]
) -> tuple[_T, list[str]]:
    """Also returns why the stronger ones did not work. Raises `Refused` if none does."""
    if wanted != "auto" and wanted not in names:
        raise Refused(f"--{kind} {wanted} does not exist on this platform; use --{kind} auto")
    reasons: list[str] = []
    for name in names if wanted == "auto" else [wanted]:
        try:
            return attempt(name), reasons
        except Unavailable as error:
            if any(os.strerror(code) in str(error) for code in _SHORTAGES[kind]):
                raise Refused(f"the {name} {kind} ran out of resources: {error}") from None
            reasons.append(f"{name}: {error}" + (f" (to fix: {error.fix})" if error.fix else ""))
    subject = (
        f"no {kind} can do what was asked" if wanted == "auto" else f"that {kind} does not work"
    )
    raise Refused(f"{subject} here. {'; '.join(reasons)}")


def split_refusal(text: str) -> tuple[str, str | None]:
    """The reasons in a message of `first_that_works`, and the first fix that it names."""
    pattern = r" \(to fix: (.*?)\)(?=; \w+: |$)"
    reasons = text.partition(" here. ")[2] or text
    return re.sub(pattern, "", reasons), next(iter(re.findall(pattern, reasons)), None)
