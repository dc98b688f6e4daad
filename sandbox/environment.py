"""The command's environment."""

from __future__ import annotations

import os

from sandbox.policy import Policy

# What --clean-env keeps, beside LC_*. GitHub's runner finds a job's strays by the last one.
BASE = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LANGUAGE"),
    *("TERM", "COLORTERM", "NO_COLOR", "CI", "RUNNER_TRACKING_ID"),
)
_SECRET_WORDS = {b"KEY", b"APIKEY", b"TOKEN", b"SECRET", b"PASSWORD", b"PASSWD", b"CREDENTIALS"}
_SHORTEST_SECRET = 6  # anything shorter, such as 1 or false, is in many an innocent command line


def build(policy: Policy, inherited: list[bytes]) -> list[bytes]:
    """`NAME=VALUE` entries: the caller's, byte for byte, unless the policy says otherwise."""
    if not (policy.env or policy.clean_env):
        return inherited
    callers = {_name(entry): entry for entry in reversed(inherited)}  # getenv takes the first
    named: dict[bytes, bytes] = {}
    for item in map(os.fsencode, policy.env):
        if entry := item if b"=" in item else callers.get(item):
            named[_name(item)] = entry
    kept = [
        entry
        for entry in inherited
        if _name(entry) not in named and (not policy.clean_env or _is_in_base(_name(entry)))
    ]
    return kept + list(named.values())


def secrets(policy: Policy, entries: list[bytes]) -> dict[str, str]:
    """Value -> name, for the values that must not show in a command line that we record.

    They are those that `--env` names or whose name says so, unless the value is a file's path.
    """
    named = {_name(os.fsencode(item)) for item in policy.env}
    found = {}
    for entry in entries:
        name, _, value = entry.partition(b"=")
        private = name in named or not _SECRET_WORDS.isdisjoint(name.upper().split(b"_"))
        if private and len(value) >= _SHORTEST_SECRET and not _is_path(value):
            found[os.fsdecode(value)] = os.fsdecode(name)
    return found


def _name(entry: bytes) -> bytes:
    return entry.partition(b"=")[0]


def _is_in_base(name: bytes) -> bool:
    return name.startswith(b"LC_") or os.fsdecode(name) in BASE


def _is_path(value: bytes) -> bool:
    return value.startswith(b"/") and os.path.exists(value)
