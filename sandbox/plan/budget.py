"""Budgets that would count nothing, and so refuse the run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sandbox.errors import PolicyError
from sandbox.features.tokens.endpoints import is_model_host
from sandbox.policy.options import Policy
from sandbox.policy.secrets import inspected_hosts
from sandbox_platform.posix import hostrules

_UNDER_A_PROFILE = (
    "Under an agent's profile, export an API key: a sign-in's requests cannot be counted"
)


def check(policy: Policy) -> None:
    """Raises `PolicyError`. Tokens are counted only at the hosts whose requests are inspected."""
    flag = _flag(policy)
    if host := uncounted_model_host(policy):
        raise PolicyError(
            f"{flag} cannot count the replies of {host}; give the model's key with --secret "
            f"NAME@{host}. {_UNDER_A_PROFILE}"
        )
    if not (policy.secret or policy.allow_request):
        raise PolicyError(
            f"{flag} has no host at which to count; give the model's key with --secret NAME@HOST, "
            f"or name its host with --allow-request 'HOST/**'. {_UNDER_A_PROFILE}"
        )


def uncounted_model_host(policy: Policy) -> str | None:
    """A provider's host that the run may reach, if the replies of no provider are read."""
    if _providers(inspected_hosts(policy.secret, policy.allow_request)):
        return None
    return next(iter(_providers(policy.allow_host)), None)


def missing_key(
    policy: Policy, profiles: Iterable[dict[str, Any]], environ: Mapping[str, str]
) -> str | None:
    """The refusal for an agent of which no key was found. That is no mistake in the options."""
    names = [name for each in profiles for key in each.get("key", ()) for name in key["names"]]
    has_key = policy.secret or any(environ.get(name, "").strip() for name in names)
    if not names or has_key or policy.allow_request or policy.keys == "inside":
        return None
    return (
        f"the agent has no API key, and {_flag(policy)} cannot count a sign-in's requests; "
        f"export an API key, such as {names[0]}"
    )


def _flag(policy: Policy) -> str:
    return "--max-tokens" if policy.max_tokens else "--max-cost"


def _providers(rules: Sequence[str]) -> list[str]:
    return [rule for rule in rules if is_model_host(hostrules.split(rule)[0])]
