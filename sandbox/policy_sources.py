"""From the options as given to the effective policy: profiles, a policy file, absolute paths."""

from __future__ import annotations

import os
from collections.abc import Mapping

from sandbox.errors import PolicyError
from sandbox.policy import Policy

_RULES = ("write", "read", "hide", "protect", "allow_socket")
_OUTPUTS = ("report", "log")


def resolve(policy: Policy, cwd: str, environ: Mapping[str, str]) -> Policy:
    """File rules are relative to `cwd`, the run's folder; our own files, to the caller's."""
    if policy.profile or policy.policy:
        raise PolicyError("profiles and policy files are not built yet")
    given = dict(policy.given)
    for name in given.keys() & _RULES:
        given[name] = [os.path.join(cwd, os.path.expanduser(path)) for path in given[name]]
    for name in given.keys() & _OUTPUTS:
        given[name] = os.path.join(os.getcwd(), os.path.expanduser(given[name]))
    return Policy(**given)


def adapt_command(policy: Policy, argv: list[bytes]) -> list[bytes]:
    """The command, with whatever arguments its profile needs."""
    return argv
