"""--explain: which of a run's attempts on files its rules refused, in groups, with flags.

The seal's observer sees each call before the kernel judges it, and never its result. So a refusal
is inferred: the rules forbid the attempt, and nothing else would have made it fail.

It misses 32-bit programs, io_uring, `chown`, times, extended attributes, abstract sockets, and
datagrams that are sent without a connection.
"""

from __future__ import annotations

import json
import os
import select
import shlex
import socket
import stat
import time
from itertools import islice
from typing import NamedTuple

from sandbox.features.explain.view import Advice, FileView
from sandbox.text import well_formed
from sandbox_platform.contract import FileAttempt, FileRule, Peer, Service
from sandbox_platform.contract.messages import Measured, Refusal
from sandbox_platform.posix import pathrules, users
from sandbox_platform.posix.channel import receive_packet
from sandbox_platform.posix.pathrules import HIDE, PRIVATE, READ, WRITE, is_within

GROUP_LIMIT, PATH_LIMIT = 256, 20  # groups in a report, and paths that are listed of each

_LIST, _CONNECT = "list", "connect"
_REPORT_AFTER_MS = 200
_CLOCK_TICK = 0.01  # by which a file's time may lag
# Folders in which unrelated programs keep their things. Each entry of one is a group of its own.
_SHARED = (
    *("/tmp", "/var/tmp", "/var/cache", "/var/lib", "/usr/local", "/opt", "/etc", "/run"),
    *("/dev", "/home", "/media", "/mnt", "/srv"),
)
# Programs look for these to learn whether they are in a container, and work either way.
_PROBES = (
    *("/.dockerenv", "/.dockerinit", "/.flatpak-info", "/run/.containerenv"),
    *("/run/systemd/container", "/run/systemd/system", "/run/host/container-manager"),
)


class _Refused(NamedTuple):
    access: str  # READ, WRITE, _LIST or _CONNECT
    rule: FileRule
    target: str  # what a flag would have to name


class Explanation:
    """Has a helper judge the attempts that arrive on `attempts`."""

    def __init__(self, view: FileView, attempts: socket.socket) -> None:
        self._view = view
        self._attempts = attempts
        # With each, the place in the private home where a program looked for it, if one did.
        self._refused: dict[tuple[str, _Refused], str | None] = {}
        self._began = time.time()
        shared = [*_SHARED, *view.shared_in_home()]
        self._shared = {folder for each in shared for folder in (each, *pathrules.parents(each))}

    def service(self) -> Service:
        return Service("explain", self._serve, [self._attempts.fileno()], drains=True)

    def _serve(self, keeper: Peer) -> None:
        poller = select.poll()
        for fd in (keeper.fd, self._attempts.fileno()):
            poller.register(fd, select.POLLIN)

        def turn(timeout_ms: int | None) -> bool:
            if self._attempts.fileno() not in dict(poller.poll(timeout_ms)):
                return False
            if packet := receive_packet(self._attempts)[0]:
                self._note(FileAttempt(*json.loads(packet)))
            else:
                poller.unregister(self._attempts)
            return True

        has_news = False
        while keeper.receive() is None and not keeper.ended:
            if turn(_REPORT_AFTER_MS if has_news or keeper.backlog else None):
                has_news = True
            elif has_news and not keeper.backlog:
                keeper.send(Measured(refused=self._account()))
                has_news = False
            keeper.push()
        while turn(0):  # each was sent before its call went on, so all have arrived
            pass
        keeper.send(Measured(refused=self._account()))

    def _note(self, attempt: FileAttempt) -> None:
        view, path, made_as = self._view, attempt.path, None
        # Python works without its cache, and a run that wrote one could choose what runs outside.
        if path in _PROBES or "__pycache__" in path.split("/"):
            return
        if attempt.action == _CONNECT:
            found = self._judge_connecting(attempt)
        elif attempt.action not in ("look", "read"):
            found = self._judge_writing(attempt)
        elif view.own_home and is_within(path, view.own_home):
            path, made_as = view.in_real_home(path), path
            found = self._judge_missing(attempt, path)
        else:
            found = self._judge_reading(attempt)
        if found and self._is_permitted(found):
            self._refused[path, found] = made_as

    def _judge_missing(self, attempt: FileAttempt, real: str) -> _Refused | None:
        """For a path in the private home that was absent, or a folder there that was listed."""
        view = self._view
        if real in self._shared or not os.path.exists(real) or view.rule_for(real).access == WRITE:
            return None
        if os.path.isdir(real):
            lacking = _names_in(real) - (_names_in(attempt.path) if attempt.is_seen else set())
            if not lacking:
                return None
        return _Refused(READ, FileRule(view.home, HIDE, view.home, HIDE), real)

    def _judge_connecting(self, attempt: FileAttempt) -> _Refused | None:
        view, path = self._view, attempt.path
        rule = view.rule_for(path)
        try:
            found = os.stat(path)
        except OSError:
            return None
        if not stat.S_ISSOCK(found.st_mode) or view.is_allowed_socket(path):
            return None
        is_new = rule.access == WRITE and found.st_mtime > self._began - _CLOCK_TICK
        if is_new or (rule.access == PRIVATE and attempt.is_seen):
            return None  # most likely the run's own
        is_shut = view.is_covered(path) or view.is_shut_socket(path)
        return _Refused(_CONNECT, rule, path) if is_shut else None

    def _judge_reading(self, attempt: FileAttempt) -> _Refused | None:
        view, path = self._view, attempt.path
        rule = view.rule_for(path)
        # Many programs open each folder above their own, and in a world that works.
        is_passed = view.is_world and view.seal != "landlock" and path in self._shared
        if (is_passed and attempt.is_seen) or not os.path.lexists(path):
            return None
        if view.seal == "landlock":
            if attempt.action == "look":
                return None
            if closing := rule.access != HIDE and os.path.isdir(path) and view.closing_rule(path):
                return _Refused(_LIST, closing, path)
            return _Refused(READ, rule, path) if rule.access == HIDE else None
        # What lies beneath a cover is absent. The cover itself can be looked at, and holds nothing.
        is_cover = (rule.path, rule.access, attempt.action) == (path, HIDE, "read")
        is_absent = view.is_covered(path) and not attempt.is_seen
        return _Refused(READ, rule, path) if is_absent or is_cover else None

    def _judge_writing(self, attempt: FileAttempt) -> _Refused | None:
        view, path, action = self._view, attempt.path, attempt.action
        folder, rule = os.path.dirname(path), view.rule_for(path)
        exists = os.path.lexists(path) and not pathrules.is_placeholder(path)
        if action == "create":
            action = "change" if exists else "add"
        if action == "touch" and view.seal == "landlock" and not view.own_home:
            return None
        if action in ("change", "touch"):
            is_refused = exists and rule.access not in (WRITE, PRIVATE) and not self._is_open(path)
            return _Refused(WRITE, rule, path) if is_refused else None
        if action == "mkdir" and exists:
            return self._judge_reading(attempt._replace(action="look"))
        if not os.path.isdir(folder) or (action == "remove" and not exists):
            return None
        above = view.rule_for(folder)
        if above.access in (WRITE, PRIVATE):
            is_pinned = rule.path == path and rule.access in (READ, HIDE)
            return _Refused(WRITE, rule, path) if is_pinned else None
        is_its_own_place = action == "mkdir" and folder in self._shared
        return _Refused(WRITE, above, path if is_its_own_place else folder)

    def _is_open(self, path: str) -> bool:
        """A read-only mount does not keep a device, a FIFO or a socket from being written."""
        try:
            mode = os.stat(path).st_mode
        except OSError:
            return False
        is_special = not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
        return is_special and self._view.seal != "landlock" and not self._view.is_covered(path)

    def _is_permitted(self, found: _Refused) -> bool:
        """Whether the user could have done it outside the run. If not, no flag would help."""
        path = next(filter(os.path.exists, (found.target, *pathrules.parents(found.target))))
        if self._view.uid != os.geteuid():
            return found.access != WRITE or users.may_change(self._view.uid, path)
        right = os.W_OK if found.access in (WRITE, _CONNECT) else os.R_OK
        return os.access(path, right, effective_ids=True)

    def _place_of(self, path: str, found: _Refused) -> str:
        """What the group is known by: the first folder on the way that is one program's own."""
        if found.target in self._shared or found.access == _CONNECT:
            return found.target
        downwards = reversed([path, *pathrules.parents(path)])
        place = next((each for each in downwards if each not in self._shared), path)
        return found.rule.path if is_within(found.rule.path, place) else place

    def _account(self) -> list[Refusal]:
        groups: dict[tuple[str, FileRule, str], dict[str, str]] = {}  # path -> target
        replaced = set()  # what the run has one of its own of
        for (path, found), made_as in self._refused.items():
            key = (found.access, found.rule, self._place_of(path, found))
            groups.setdefault(key, {})[path] = found.target
            if made_as and os.path.lexists(made_as):
                replaced.add(path)
        entries = []
        for (access, rule, _), paths in islice(groups.items(), GROUP_LIMIT):
            # A protected path is opened as a whole.
            target = (
                rule.path if rule.origin == "protect" else os.path.commonpath([*paths.values()])
            )
            words = self._view.in_words(rule)
            if access == _LIST:
                advice = Advice(note="Landlock cannot let a folder above a hidden one be listed")
            elif access == _CONNECT:
                advice = Advice(f"--allow-socket {shlex.quote(next(iter(paths)))}")
                words = "the seal, which shuts the host's sockets"
            else:
                advice = self._view.advise(target, access)
            if replaced.issuperset(paths) and not advice.note:
                advice = advice._replace(note="in place of the one that the run has made")
            flag, first, note = (text and well_formed(text) for text in advice)
            entries.append(
                Refusal(
                    access=access,
                    place=well_formed(os.path.commonpath(list(paths))),
                    paths=[well_formed(path) for path in sorted(paths)[:PATH_LIMIT]],
                    count=len(paths),
                    rule=well_formed(words),
                    allow=flag,
                    first=first,
                    note=note,
                )
            )
        return sorted(entries, key=lambda entry: (entry["access"] != WRITE, entry["place"]))


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()
