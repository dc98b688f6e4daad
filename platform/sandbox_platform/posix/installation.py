"""Whether a run could change sandbox's own code, which the next run would then load."""

from __future__ import annotations

import os
import sys

from sandbox_platform.contract import Request
from sandbox_platform.posix import users
from sandbox_platform.posix.pathrules import (
    READ,
    WRITE,
    FileRules,
    PathRule,
    is_within,
    listed,
    parents,
)

_PACKAGES = (
    *("sandbox", "sandbox_platform", "click", "psutil", "dnslib", "pystemd"),
    *("cryptography", "cffi", "_cffi_backend", "h11", "wsproto"),
)


def protect(rules: FileRules, request: Request) -> None:
    """Under --strict, make our code read-only to a run that may otherwise write anywhere."""
    if not request.strict or request.confines_writes:
        return
    names = []
    for rule in _exposed(rules, request):
        if governing := rules.rule_for(rule.path):  # it may hide the place, which must stand
            governing.links += rule.links
        elif not is_within(os.path.realpath(request.cwd or "/"), rule.path):
            rules.add(rule if rule.exists else PathRule(f"{rule.named}/", READ, soft=True))
            names.append(rule.named)
    if names:
        rules.enforcement["strict"] = f"sandbox's own code is read-only: {', '.join(names)}"


def notices(enforced: FileRules, request: Request) -> list[str]:
    """The notice for a run that can write our code.

    A run with no --write can plant code anywhere, so only --strict speaks of that.
    """
    if not (request.confines_writes or request.strict) or not (
        exposed := _exposed(enforced, request)
    ):
        return []
    return [
        f"the run can write {listed([rule.named for rule in exposed])}, from which sandbox loads "
        "its own code; install sandbox elsewhere, or take that out of PYTHONPATH or LD_LIBRARY_PATH"
    ]


def _exposed(rules: FileRules, request: Request) -> list[PathRule]:
    """The outermost of the places that the rules and the permissions both leave open."""
    entry = users.look_up(request.user) if request.user else None
    uid = entry.pw_uid if entry else os.geteuid()
    pinned = {link for rule in rules.rules if rule.access != WRITE for link in rule.links}
    writable = [rule.path for rule in rules.rules if rule.access == WRITE]

    def is_open(rule: PathRule) -> bool:
        ways = [link for link in rule.links if link not in pinned]
        if rules.access(rule.path) == WRITE:
            if users.may_change(uid, rule.path):
                return True
            ways += [rule.path, *parents(rule.path)]
        if any(rules.access_above(way) == WRITE and users.may_replace(uid, way) for way in ways):
            return True
        return any(_is_loaded(path, rule.path) and users.may_change(uid, path) for path in writable)

    found = [PathRule(os.path.join(request.cwd, path), READ) for path in request.installation]
    found = [rule for rule in found if is_open(rule)]
    by_path = {rule.path: rule for rule in reversed(found)}
    return [
        rule
        for rule in found
        if by_path[rule.path] is rule and by_path.keys().isdisjoint(parents(rule.path))
    ]


def _is_loaded(path: str, place: str) -> bool:
    """Whether a path beneath a place could hold code of ours, and not merely other files."""
    if path == place or not is_within(path, place):
        return False
    first = os.path.relpath(path, place).partition("/")[0].partition(".")[0]
    is_module = first in (*_PACKAGES, "__pycache__") or first in sys.stdlib_module_names
    return is_module or os.path.basename(place) in _PACKAGES
