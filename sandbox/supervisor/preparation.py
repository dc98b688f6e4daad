"""The keeper's first half: choose what works here, and bring the command to the brink of exec."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from sandbox.policy import environment, merge
from sandbox.state import scratch
from sandbox.supervisor.ledger import Ledger
from sandbox.supervisor.spec import Launch
from sandbox.supervisor.staging import Stage, Stager
from sandbox.supervisor.teardown import KILL_LIMIT
from sandbox.text import well_formed
from sandbox_platform import host
from sandbox_platform.contract import Backend, Part, Refused, Request, RunLocation, Unavailable
from sandbox_platform.contract.causes import shortage_advice

_T = TypeVar("_T")

# These say nothing of the mechanism, and must not win a run a weaker one. EAGAIN from a backend is
# a busy manager or a quota of cgroups; from a seal it is the limit of processes.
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
        if self._launch.watches_output:
            from sandbox.streams.relay import interpose

            self.parts.append(interpose(self._launch))
        create = partial(host.create_backend, request=request)
        backend = self._first_that_works("backend", host.BACKENDS, create)
        self.parts += [backend, *backend.limits]
        self._ledger.report.update(backend=backend.name, backend_route=backend.route)
        if backend.adopts_orphans:
            host.become_subreaper()
        attempt = partial(stager.attempt, request, backend)
        self.stage = stage = self._first_that_works("seal", (*host.SEALS, "off"), attempt)
        self.parts += stage.enclosure.layers
        self._announce(
            self._weaker_choices({"backend": backend.name, "seal": stage.enclosure.seal})
        )
        self._record(backend, stage, self._survey_protected_paths(request))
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
            state_folder=launch.state_folder,
            installation=tuple(launch.installation),
            claim=ledger.claim,
            scratch=make_scratch,
            **{name: getattr(policy, name) for name in Request._fields if hasattr(policy, name)},
        )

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
                entry = error.as_entry(kind, name) | {"reason": well_formed(str(error))}
                self._ledger.report["passed_over"].append(entry)
                if error.code in _SHORTAGES[kind]:
                    entry["fix"] = fix = shortage_advice(error.code) or "run fewer at once"
                    raise Refused(
                        f"the {name} {kind} ran out of resources: {error}; {fix}"
                    ) from None
        subject = (
            f"no {kind} can do what was asked" if wanted == "auto" else f"that {kind} does not work"
        )
        raise Refused(f"{subject} here. {_reasons(self._passed_over(kind))}")

    def _passed_over(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in self._ledger.report["passed_over"] if entry["kind"] == kind]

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
        draft = self._ledger.report
        open_ways: list[str] = []
        for part in self.parts:
            shortfalls += part.notices
            open_ways += part.open_ways
            draft["enforcement"] |= {key: well_formed(how) for key, how in part.enforcement.items()}
            draft |= part.fields
            draft["passed_over"] += part.passed_over
        draft["open_ways"] = list(dict.fromkeys(map(well_formed, open_ways)))
        shortfalls += merge.notices(self._policy, self._launch.argv)
        if shortfalls and self._policy.strict:
            raise Refused(f"--strict refuses to go on: {'; '.join(dict.fromkeys(shortfalls))}")
        for text in [*shortfalls, *environment.notices(self._policy, self._launch.environ)]:
            self._ledger.notice(text)
        if self._policy.allow_socket:
            opened = ", ".join(self._policy.allow_socket)
            self._ledger.notice(f'"clean" does not cover work started through {opened}')

    def _survey_protected_paths(self, request: Request) -> RunLocation:
        if self._launch.dry_run or not (request.protect or request.write):  # git's come unasked
            return {}
        from sandbox.changes import protection

        return protection.survey(request, self._launch.bookkeeping)

    def _record(self, backend: Backend, stage: Stage, protected: RunLocation) -> None:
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
                **protected,
            }
        )


def _reasons(entries: list[dict[str, Any]]) -> str:
    return "; ".join(
        f"{each['name']}: {each['reason']}" + (f" (to fix: {each['fix']})" if each["fix"] else "")
        for each in entries
    )
