"""The answers of `sandbox why`, as plain data."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, TypedDict

from sandbox.errors import PolicyError
from sandbox.features.changes.obeyed import by_name
from sandbox.features.explain.view import Advice, FileView
from sandbox.plan.sources import Sources
from sandbox.policy.options import Policy
from sandbox.policy.secrets import inspected_hosts
from sandbox.policy.user import RunUser
from sandbox.text import well_formed
from sandbox_platform.contract import FileRule
from sandbox_platform.posix import hostrules, pathrules
from sandbox_platform.posix.pathrules import HIDE, PRIVATE, READ, WRITE, is_within, parents

_PORTS = {"http": 80, "ws": 80, "ssh": 22, "git": 9418}
_NO_ADVICE = Advice()


class Question(NamedTuple):
    path: str | None = None
    host: str = ""
    port: int = hostrules.DEFAULT_PORT


class Access(TypedDict):
    action: str  # read, write or connect
    allowed: bool
    rule: str
    source: str | None
    flag: str | None  # the one that would turn `allowed` round
    first: str | None
    note: str | None


class Answer(TypedDict):
    kind: str  # path or host
    subject: str
    leads_to: str | None
    access: list[Access]
    notes: list[str]


def parse(text: str, cwd: str) -> Question:
    """A path if it looks like one or exists; else a host or a URL. Raises `PolicyError`."""
    scheme, is_url, rest = text.partition("://")
    is_path = "/" in text or text.startswith(("~", ".")) or os.path.lexists(os.path.join(cwd, text))
    if text and is_path and not is_url:
        if len(text) > 4096:
            raise PolicyError("the path is longer than a path can be")
        return Question(path=text)
    place = rest.partition("/")[0].partition("?")[0].rpartition("@")[2] if is_url else text
    try:
        if "*" in place:
            raise ValueError("ask about one host, without *")
        rule = hostrules.as_advice(place) or hostrules.normalise(place)
    except ValueError as error:
        raise PolicyError(f"{error}. For a file, write ./NAME") from None
    host, port = hostrules.split(rule)
    if is_url and not hostrules.split(place)[1]:
        port = _PORTS.get(scheme.lower())
    return Question(host=host, port=port or hostrules.DEFAULT_PORT)


class Oracle:
    """Answers for one run: `view` is from its rehearsal, and `policy` the effective one."""

    def __init__(self, view: FileView, policy: Policy, sources: Sources, cwd: str) -> None:
        self._view = view
        self._policy = policy
        self._sources = sources
        self._cwd = cwd

    def answer(self, question: Question) -> Answer:
        if question.path is None:
            return self._for_host(question.host, question.port)
        account = RunUser(self._policy.host_user, os.environ)
        return self._for_path(account.absolute(question.path, self._cwd))

    # Paths

    def _for_path(self, given: str) -> Answer:
        real, links = pathrules.follow(given)
        path = self._view.first_covered(real, links) or real
        rule = self._view.rule_for(path)
        if _is_socket(real):
            access = [self._for_socket(path, rule)]
        else:
            is_folder = given.endswith("/")
            by = given if self._view.first_hidden(links) else ""
            access = [self._for_action(each, path, rule, is_folder, by) for each in (READ, WRITE)]
        return Answer(
            kind="path",
            subject=well_formed(given if links else real),
            leads_to=well_formed(real) if links else None,
            access=access,
            notes=list(map(well_formed, self._notes(real, rule))),
        )

    def _for_action(
        self, action: str, path: str, rule: FileRule, is_folder: bool, by: str
    ) -> Access:
        view = self._view
        # Where a copy has another path, the original is hidden as a whole.
        if self._is_copied(path) and (rule.access != HIDE or rule.path in self._view.copied):
            return self._in_copy(action, path)
        # The host's files in a private folder are out of sight, and the run can make its own.
        is_own = rule.access == PRIVATE and (rule.path == path or not os.path.lexists(path))
        is_allowed = is_own or rule.access == WRITE or (rule.access, action) == (READ, READ)
        words, source = view.in_words(rule), self._sources.of(rule.origin, rule.named)
        if view.is_for_own_home(rule):
            source = None
        elif rule.origin == "protect" and not source:
            source = "git runs what it holds" if "/.git" in rule.named else "from a protected link"
        if not is_allowed:
            is_vain = action == READ and not os.path.exists(path)
            advice = _NO_ADVICE if is_vain else view.advise(path, action, is_folder, by)
            return _access(action, False, words, source, advice)
        if not rule.origin:
            words = "no rule hides it" if action == READ else "no --write confines the run"
        is_told = action == WRITE and view.seal == "landlock"  # the same would be said twice
        advice = view.advise_against(path, action)
        return _access(action, True, words, source, Advice(advice.flag) if is_told else advice)

    def _for_socket(self, path: str, rule: FileRule) -> Access:
        allowed = {os.path.realpath(name): name for name in self._policy.allow_socket}
        if name := allowed.get(path):
            source = self._sources.of("allow_socket", name)
            return _access("connect", True, f"--allow-socket {name}", source)
        if rule.access in (HIDE, PRIVATE) or self._view.is_shut_socket(path):
            advice = Advice(f"--allow-socket {shlex.quote(path)}")
            is_covered = rule.access in (HIDE, PRIVATE) and not rule.is_guard
            words = self._view.in_words(rule) if is_covered else "the seal shuts it"
            is_said = self._view.is_for_own_home(rule)
            source = None if is_said else self._sources.of(rule.origin, rule.named)
            return _access("connect", False, words, source, advice)
        return _access("connect", True, "no rule hides it")

    def _in_copy(self, action: str, path: str) -> Access:
        policy = self._policy
        for option in ("hide", "checkpoint_skip"):
            for name in getattr(policy, option):
                if is_within(path, real := os.path.realpath(name)) and self._is_copied(real):
                    words = f"--{option.replace('_', '-')} {name} leaves it out of the copy"
                    return _access(action, False, words, self._sources.of(option, name))
        named = {os.path.realpath(name): name for name in (*policy.write, *policy.read)}
        name = next((named[each] for each in (path, *parents(path)) if each in named), "")
        if action == WRITE and name in policy.read and self._is_copied(os.path.realpath(name)):
            return _access(action, False, f"--read {name}", self._sources.of("read", name))
        option = "--work-copy" if policy.is_carried else "--copy"
        return _access(action, True, f"the run has a copy of it, by {option}")

    def _is_copied(self, path: str) -> bool:
        return any(is_within(path, top) for top in self._view.copied)

    def _notes(self, path: str, rule: FileRule) -> Iterator[str]:
        view, policy = self._view, self._policy
        if not os.path.lexists(path):
            yield "it does not exist"
        elif view.uid == os.geteuid() and not os.access(path, os.R_OK):
            yield "its permissions keep you from reading it, whatever the rules"
        elif view.uid == os.geteuid() and rule.access != HIDE and not os.access(path, os.W_OK):
            yield "its permissions keep you from writing it, whatever the rules"
        if policy.image and rule.path == "/":
            yield "that is for the host's file; the run has the image's, and may change that"
        if view.own_home and rule.access == HIDE and is_within(path, view.home):
            own = os.path.normpath(os.path.join(view.own_home, os.path.relpath(path, view.home)))
            yield f"a program that looks beneath HOME uses {own}, which it can write"
        if rule.access != HIDE and (closing := view.closing_rule(path)):
            yield f"Landlock cannot let it be listed, since {closing.path} is hidden"
        if rule.access != HIDE and (top := next(filter(partial(is_within, path), view.copied), "")):
            inside, guarded = path[len(top) :], map(os.path.realpath, policy.protect)
            is_gits = "/.git/hooks" in inside or inside.endswith("/.git/config")
            if is_gits or by_name(inside) or any(is_within(path, each) for each in guarded):
                yield "a change to it is held back until you accept it"
        if rule.access == WRITE and not self._is_copied(path):
            for name in dict.fromkeys((*policy.put_back, *view.unguarded)):
                if not is_within(path, os.path.realpath(name)):
                    continue
                if policy.checkpoint:
                    yield f"a change to {name} is put back after the run"
                else:
                    yield f"this seal cannot protect {name}; an alert tells of a change"

    # Hosts

    def _for_host(self, host: str, port: int) -> Answer:
        policy, notes = self._policy, []
        wanted = hostrules.spell(host, port)
        matching = [
            each for each in policy.allow_host if hostrules.Rules([each]).allows(host, port)
        ]
        is_local = hostrules.is_loopback(host)
        if policy.net == "host" and not policy.allow_host:
            access = _access(
                "connect", True, "the network is not confined", None, Advice("--net none")
            )
        elif matching:
            source = self._sources.of("allow_host", matching[0])
            access = _access("connect", True, f"--allow-host {matching[0]}", source)
            if not is_local and not hostrules.as_address(host):
                notes.append("if it resolves only to a private address, allow that address too")
            if wanted in inspected_hosts(policy.secret, policy.allow_request):
                notes.append("the gateway reads its requests, for --secret or --allow-request")
        else:
            advice = Advice(f"--allow-host {shlex.quote(wanted)}")
            if is_local and port in policy.published_ports:
                advice = Advice(note=f"--publish {port} gives that port to the run's own server")
            words = "it is not among the allowed hosts" if policy.allow_host else "--net none"
            source = None if policy.allow_host else self._sources.of("net", "none")
            access = _access("connect", False, words, source, advice)
            if ports := sorted(hostrules.Rules(policy.allow_host).ports(host)):
                notes.append(f"it is allowed on port {', '.join(map(str, ports))}")
            if is_local and self._view.seal != "seatbelt":
                notes.append("this is about the host's server; the run can always reach its own")
        subject = hostrules.join(host, port)
        return Answer(kind="host", subject=subject, leads_to=None, access=[access], notes=notes)


def _access(
    action: str, is_allowed: bool, rule: str, source: str | None = None, advice: Advice = _NO_ADVICE
) -> Access:
    source, flag, first, note = (text and well_formed(text) for text in (source, *advice))
    return Access(
        action=action,
        allowed=is_allowed,
        rule=well_formed(rule),
        source=source,
        flag=flag,
        first=first,
        note=note,
    )


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode) and not pathrules.is_placeholder(path)
    except OSError:
        return False
