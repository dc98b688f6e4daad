"""The part of planning that only a run with profiles or a private home needs, and loads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sandbox.errors import PolicyError
from sandbox.features.home.planning import Planner
from sandbox.features.secrets import providers
from sandbox.plan import sign_in
from sandbox.plan.stacking import HOST_LISTS, Resolved, shut_if_no_host_is_listed, stacked
from sandbox.policy import agent_settings, profiles
from sandbox.policy.options import HOME_OPTIONS, Policy
from sandbox.policy.profiles.expansion import Expansion
from sandbox.policy.subfolders import rules_above
from sandbox.policy.user import RunUser, is_within
from sandbox.text import quoted
from sandbox_platform.posix import gitfolders, pathrules


def with_profiles(
    sources: list[Policy],
    cwd: str,
    environ: Mapping[str, str],
    program: str,
    inherited: Mapping[str, str] | None,
) -> Resolved:
    asked = stacked(sources)
    stack = profiles.stack(asked.profile, environ, cwd)
    has_project = _has_a_project(stack, asked)
    if "workspace" in stack and not has_project:
        stack = {**stack, "workspace": stack["workspace"] | {"write": []}}
    account = RunUser(asked.host_user, environ)
    assigned = dict(item.partition("=")[::2] for item in asked.env if "=" in item)
    homes = [home for home in (account.home, account.listed_home) if home]
    if os.path.isabs(assigned.get("HOME", "")):
        account.home = assigned["HOME"]  # where the agent will look for its folders
    expansion = Expansion(stack.values(), account, cwd, environ, assigned)

    def expanded(planner: Planner | None) -> list[Policy]:
        policies = []
        for key, profile in stack.items():
            above = rules_above(profile, key, cwd, account.home) if os.path.isabs(key) else {}
            policy = expansion.policy_of(profile | above, planner)
            policies.append(_with_empty_lists(policy, profile))
        return policies

    home = None
    variables = environ if inherited is None else inherited
    if wish := _wish_for_home(stack.values(), asked):
        planner = Planner(asked, wish, account, cwd, environ, variables)
        given = stacked([Policy(), *expanded(planner)])
        layers, home = planner.finish(given, expansion.agents_places, program, has_project)
        effective = stacked(layers)
    elif "workspace" in stack:
        raise PolicyError(
            "the shipped profiles keep your files from the run by a private home, so that cannot "
            "be turned off; leave it on, and name what the run needs with --read or --write "
            "(--explain finds those paths)"
        )
    else:
        effective = stacked([*expanded(None), *sources])
    if not effective.confines_writes and any(each.get("write") for each in stack.values()):
        raise PolicyError(  # with no such rule left, everything would be writable
            "none of the paths that the profile lets the run write exists; end a folder with / "
            "to have it made"
        )
    named = map(os.path.realpath, (*asked.write, *asked.read, *asked.hide))
    holds_home = any(is_within(each, cwd) for each in homes)
    if holds_home and cwd in effective.write and os.path.realpath(cwd) not in named:
        raise PolicyError(
            f"a profile makes the working folder writable, and {quoted(cwd)} holds the whole home "
            "folder; start in a project's folder, or add --read . or --write ."
        )
    effective = Policy(**effective.given | {"profile": list(stack) or None})
    if home and agent_settings.PROFILE in stack:
        effective = _fit_for_git(effective, asked, cwd, home.project)
    is_read_only = (effective.strict or not effective.checkpoint) and not effective.has_copy
    if agent_settings.PROFILE in stack and is_read_only:
        scripts = agent_settings.scripts_in(cwd, account.home or "/")
        effective = stacked([Policy(protect=scripts or None), effective])
    effective, home, stored, said = providers.settle(
        effective, asked, stack, expansion, home, variables
    )
    tables = stack.values()
    resolved = Resolved(
        effective,
        expansion.missing,
        home,
        tuple(said),
        {name: keys for each in tables for name, keys in each.get("bookkeeping", {}).items()},
        profiles.command_rules(stack),
        [host for each in tables for host in each.get("background", ())],
        stored=stored,
        login_hosts=[host for each in tables for host in each.get("login-hosts", ())],
    )
    if effective.has_budget:
        from sandbox.plan import budget

        if refusal := budget.missing_key(effective, tables, {**environ, **variables, **assigned}):
            return resolved._replace(refusal=refusal)
    if home and (login := sign_in.of(stack, account, environ)):
        return login.settle(resolved, asked, {**environ, **variables})
    return resolved


def _chosen(stack: Iterable[dict[str, Any]], asked: Policy, *names: str) -> dict[str, object]:
    """The last value that is given for each of these options."""
    given: dict[str, object] = {}
    for table in (*stack, asked.given):
        named = {key.replace("-", "_"): value for key, value in table.items()}
        given |= {name: named[name] for name in names if name in named}
    return given


def _has_a_project(stack: Mapping[str, dict[str, Any]], asked: Policy) -> bool:
    """Whether the caller's project is lent unasked: to an image, only for an agent or a copy."""
    given = Policy(**_chosen(stack.values(), asked, "image", "copy", "work_copy", "in_place"))
    return not given.image or given.has_copy or agent_settings.PROFILE in stack


def _wish_for_home(stack: Iterable[dict[str, Any]], asked: Policy) -> Policy | None:
    """The options that choose a private home, if in the end one asks for it."""
    given = _chosen(stack, asked, *HOME_OPTIONS, "keys")
    return Policy(**given) if any(map(given.get, HOME_OPTIONS)) else None


def _with_empty_lists(expanded: Policy, profile: dict[str, Any]) -> Policy:
    """Put back the lists of what is allowed that a profile gives as empty."""
    names = ("write", *HOST_LISTS)
    empty = {name: () for name in names if profile.get(name.replace("_", "-")) == []}
    return expanded | shut_if_no_host_is_listed(Policy(**empty)) if empty else expanded


def _fit_for_git(effective: Policy, asked: Policy, cwd: str, top: str) -> Policy:
    """Let git do in the project what it does anywhere.

    It has to change agents' settings that are checked in, and trips over placeholders, so those are
    put back instead of guarded. And from a subfolder or a worktree it commits elsewhere.
    """
    if effective.has_copy or cwd not in effective.write:
        return effective
    given = dict(effective.given)
    if effective.checkpoint and not effective.strict:
        loose = [
            p for p in effective.protect if pathrules.is_within(p, cwd) and p not in asked.protect
        ]
        given["protect"] = [path for path in effective.protect if path not in loose]
        given["put_back"] = [*loose, *effective.put_back]
    here = os.path.realpath(cwd)
    if (
        (found := gitfolders.find(top))
        and (folder := found.folder)
        and not pathrules.is_within(folder, here)
    ):
        # A rule for that folder stands, but not a wide one that the project is an exception to.
        ruled = map(os.path.realpath, (*asked.read, *asked.hide))
        above = os.path.dirname(top)
        is_ruled = any(
            pathrules.is_within(folder, each) and not pathrules.is_within(above, each)
            for each in ruled
        )
        if not (is_ruled or os.path.islink(f"{top}/.git")):  # an earlier run may have made the link
            given["write"] = [*effective.write, folder]
            given["read"] = [path for path in effective.read if path != folder]
    return Policy(**given)
