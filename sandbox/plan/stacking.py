"""Stacking the sources of a run's options, and what they come to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from sandbox.core.plan import Home
from sandbox.policy.command_rules import CommandRule
from sandbox.policy.options import OPTIONS, Policy

if TYPE_CHECKING:
    from sandbox.policy.secrets import Secret

PROJECT_FILE = "sandbox.toml"
HOST_LISTS = ("allow_host", "allow_request")


class Resolved(NamedTuple):
    """The effective policy, and what else its profiles give. `Plan` explains most."""

    policy: Policy
    missing: dict[str, str]  # what must be made for it: path -> content
    home: Home | None = None  # the private one, which the keeper makes
    notices: Sequence[str] = ()  # of credentials that stay with the run
    bookkeeping: Mapping[str, str] = MappingProxyType({})
    command_rules: Sequence[CommandRule] = ()
    background_hosts: Sequence[str] = ()
    stored: Sequence[Secret] = ()  # from an agent's files, and for the gateway alone
    awaited_sign_in: str | None = None
    refusal: str | None = None
    remembered: Mapping[str, Policy] = MappingProxyType({})  # by the file that has them
    login_hosts: Sequence[str] = ()


def stacked(sources: list[Policy]) -> Policy:
    """The sources as one policy. Later ones go on top, and what is listed twice is listed once."""
    merged = reduce(or_, sources)
    ordered = ("env", "policy")  # in these the last word counts
    lists = (name for name in merged.given if OPTIONS[name].is_list and name not in ordered)
    return Policy.of_plain(
        merged.given | {name: tuple(dict.fromkeys(merged.given[name])) for name in lists}
    )


def shut_if_no_host_is_listed(source: Policy) -> Policy:
    """A list of what may be reached confines the network, also when it is empty."""
    is_empty = any(source.given.get(name) == () for name in HOST_LISTS)
    return source | Policy(net="none") if is_empty else source
