"""From the options as given to the effective policy: profiles, policy files, absolute paths."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sandbox.errors import PolicyError
from sandbox.plan.stacking import (
    HOST_LISTS,
    PROJECT_FILE,
    Resolved,
    shut_if_no_host_is_listed,
    stacked,
)
from sandbox.policy.options import FILE_RULES, HOME_OPTIONS, OPTIONS, Policy, layers_of
from sandbox.policy.user import RunUser, callers_path, defaults_file, is_within
from sandbox.records.folder import TRUST_FILE, default_folder
from sandbox.text import quoted
from sandbox_platform.posix import hostrules
from sandbox_platform.posix.pathrules import parents

_PATH_LISTS = (*FILE_RULES, "put_back", "allow_socket", "checkpoint_skip")
_OUTPUTS = ("report", "log")
_COPIES = ("copy", "work_copy")
_NEED_PLANNING = (
    *(*_PATH_LISTS, *_OUTPUTS, *HOME_OPTIONS, *HOST_LISTS, *_COPIES, "profile", "policy"),
)
_MAY_REACH_HOSTS = (*HOST_LISTS, "secret", "ask", "profile", "policy")
_LONGEST_PATH = 4096


def resolve(
    policy: Policy,
    cwd: str,
    environ: Mapping[str, str],
    program: str = "",
    inherited: Mapping[str, str] | None = None,
    remembers: bool = False,
) -> Resolved:
    """Plan, and make the folders and placeholders that the profiles need."""
    planned = plan(policy, cwd, environ, program, inherited, remembers)
    for path, content in planned.missing.items():
        RunUser(planned.policy.host_user, environ).create(path, content)
    return planned


def names_an_image(policy: Policy, environ: Mapping[str, str]) -> bool:
    return any(source.image for source in sources_of(policy, environ))


def flagged_paths(policy: Policy, cwd: str, environ: Mapping[str, str]) -> list[str]:
    """The paths that the caller's own --read and --hide name, and no file's or profile's."""
    named = (*policy.read, *policy.hide)
    return [os.path.normpath(_absolute(path, policy.host_user, cwd, environ)) for path in named]


def check_creation(policy: Policy, missing: Iterable[str], environ: Mapping[str, str]) -> None:
    """For a dry run: raise what `resolve` would over these paths, without making them."""
    for path in missing:
        RunUser(policy.host_user, environ).check_creation(path)


def plan(
    policy: Policy,
    cwd: str,
    environ: Mapping[str, str],
    program: str = "",
    inherited: Mapping[str, str] | None = None,
    remembers: bool = False,
) -> Resolved:
    """What the options come to, for a command whose first word is `program`. Changes nothing.

    File rules are relative to `cwd`, the run's folder; our own files, to the caller's.
    `inherited` is the environment from which the run's is made, where that is not `environ`.
    `remembers` is whether remembered rules count if the option `rules` does not say.
    """
    sources = sources_of(policy, environ, cwd)
    wish = next((source.rules for source in reversed(sources) if source.rules), None)
    remembered = None
    if (wish != "given" if wish else remembers) and _may_be_remembered(policy, cwd, environ):
        from sandbox.plan.remembered import Remembered

        remembered = Remembered(stacked(sources), cwd, environ)
        sources[:0] = remembered.layers.values()
    elif policy.given.keys().isdisjoint(_NEED_PLANNING):
        return Resolved(_with_implied_hosts(policy), {})
    files = [callers_path(path, environ) for path in policy.policy]
    files += remembered.layers if remembered else ()
    sources = list(map(shut_if_no_host_is_listed, sources))
    user = next((source.user for source in reversed(sources) if source.user), None)
    if any(source.image for source in sources):  # then that is no user of the host's
        user = None
    sources = [_with_absolute_paths(source, user, cwd, environ) for source in sources]
    resolved = Resolved(stacked(sources), {})
    if any(getattr(resolved.policy, name) for name in ("profile", *HOME_OPTIONS)):
        from sandbox.plan.with_profiles import with_profiles

        resolved = with_profiles(sources, cwd, environ, program, inherited)
        files += filter(os.path.isabs, resolved.policy.profile)
    effective, missing = resolved.policy, resolved.missing
    # A profile's work copy gives way to --in-place, but not one that the caller has asked for.
    if effective.in_place and (effective.copy or policy.work_copy):
        flag = "--copy" if effective.copy else "--work-copy"
        raise PolicyError(f"--in-place writes the real folder, and {flag} does not; give only one")
    if effective.has_copy and cwd:
        effective = stacked([Policy(write=cwd), effective])
        missing = {path: text for path, text in missing.items() if not path.startswith(f"{cwd}/")}
    for file in filter(os.path.isfile, files):
        if any(is_within(file, each) for each in effective.write):
            effective = stacked([Policy(protect=file), effective])
    if effective.put_back:
        effective = stacked([effective, Policy(checkpoint=True)])
    resolved = resolved._replace(policy=effective, missing=missing)
    resolved = remembered.complete(resolved) if remembered else resolved
    if resolved.refusal:
        return resolved
    return resolved._replace(policy=_with_implied_hosts(resolved.policy))


def _may_be_remembered(policy: Policy, cwd: str, environ: Mapping[str, str]) -> bool:
    """A quick look, so that a run with no such rules does not load their code."""
    if not cwd:
        return False
    folder = os.path.realpath(cwd)
    paths = [defaults_file(environ), *(f"{up}/{PROJECT_FILE}" for up in (folder, *parents(folder)))]
    if not policy.given.keys().isdisjoint(_MAY_REACH_HOSTS) and (state := default_folder()):
        paths.append(f"{state}/{TRUST_FILE}")
    return any(os.access(path, os.F_OK) for path in paths if path)


def check_paths(policy: Policy, environ: Mapping[str, str]) -> None:
    """Raises `PolicyError` for a rule that would do nothing, because its path is mistyped."""
    for name in ("hide", "protect", "put_back"):
        for text in getattr(policy, name):
            if not text.startswith("~") or text.startswith("~/"):
                _as_on_disk(OPTIONS[name].flag, text, _absolute(text, None, "/", environ))


def _with_implied_hosts(policy: Policy) -> Policy:
    """--secret and --allow-request allow their hosts."""
    if policy.ask and "net" not in policy.given:
        policy |= Policy(net="none")
    if policy.has_budget:
        from sandbox.plan import budget

        budget.check(policy)
    if not (policy.secret or policy.allow_request):
        return policy
    from sandbox.policy.secrets import inspected_hosts

    hosts = inspected_hosts(policy.secret, policy.allow_request)
    if policy.given.get("net") == "host" and not policy.allow_host:
        raise PolicyError(
            f"with --net host, requests to {hosts[0]} would go round the gateway, which --secret "
            "and --allow-request need; allow each host with --allow-host instead"
        )
    for address, port in hostrules.Rules(hosts).addresses():
        if hostrules.is_loopback(address) and port in policy.published_ports:
            raise PolicyError(
                f"--publish {port} would let requests go round the gateway, to a server of the "
                "run's own; publish another port"
            )
    return stacked([policy, Policy(allow_host=hosts)])


def sources_of(policy: Policy, environ: Mapping[str, str], cwd: str = "") -> list[Policy]:
    """Its layers and the files that they name, the lowest first. Profiles are not among them."""
    return [
        source
        for layer in layers_of(policy)
        for source in (*(_load(path, cwd, environ) for path in layer.policy), layer)
    ]


def _load(path: str, cwd: str, environ: Mapping[str, str]) -> Policy:
    from sandbox.policy import files as policy_file
    from sandbox.policy.subfolders import rules_above

    policy = policy_file.load(file := callers_path(path, environ))
    table = {policy_file.flag_name(name): value for name, value in policy.given.items()}
    return Policy(**policy.given | rules_above(table, file, cwd, RunUser(None, environ).home))


def _with_absolute_paths(
    policy: Policy, user: str | None, cwd: str, environ: Mapping[str, str]
) -> Policy:
    given: dict[str, Any] = dict(policy.given)
    for name in given.keys() & _PATH_LISTS:
        given[name] = [
            _as_on_disk(OPTIONS[name].flag, text, _absolute(text, user, cwd, environ))
            for text in given[name]
        ]
    for name in given.keys() & _OUTPUTS:
        given[name] = callers_path(given[name], environ)
    given["policy"] = [callers_path(path, environ) for path in policy.policy] or None
    return Policy(**given)


def _absolute(path: str, user: str | None, cwd: str, environ: Mapping[str, str]) -> str:
    return path if os.path.isabs(path) else RunUser(user, environ).absolute(path, cwd)


def _as_on_disk(flag: str, text: str, path: str) -> str:
    """The path as the disk spells it. Raises `PolicyError` for a missing one that looks mistyped.

    A rule for a path that is not there does nothing, so the slip would go unseen.
    """
    if len(path) > _LONGEST_PATH:
        raise PolicyError(f"{flag}: {quoted(text)} is longer than a path can be")
    if os.path.lexists(path):
        return path
    if not path.isascii():
        import unicodedata

        for form in ("NFC", "NFD"):  # an accent can be typed in two ways that look the same
            if os.path.lexists(other := unicodedata.normalize(form, path)):
                return other
    found = path
    while found.strip("/") and not os.path.lexists(found):
        found = os.path.dirname(found)
    rest = path[len(found) :].lstrip("/")  # the folders that do exist may have any name
    for slip, cause in (
        (any(name != name.strip() for name in rest.split("/")), "it has a stray space"),
        ("$" in rest, "variables are not expanded; use ~ or the full path"),
        ("*" in rest, "patterns are not expanded; name the folder, or each file"),
        ("\\" in rest, "folders are separated by /"),
        (", " in rest or ",~" in rest or ",/" in rest, "give each path by itself"),
    ):
        if slip:
            raise PolicyError(f"{flag}: {quoted(text)} does not exist: {cause}")
    return path
