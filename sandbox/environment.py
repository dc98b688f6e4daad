"""The command's environment."""

from __future__ import annotations

from sandbox.errors import PolicyError
from sandbox.policy import Policy


def build(policy: Policy, inherited: list[bytes]) -> list[bytes]:
    """`NAME=VALUE` entries: the caller's, byte for byte, unless the policy says otherwise."""
    if policy.env or policy.clean_env:
        raise PolicyError("--env and --clean-env are not built yet")
    return inherited


def secrets(policy: Policy, entries: list[bytes]) -> dict[str, str]:
    """Value -> name, for the values that must not show in a command line that we record."""
    return {}
