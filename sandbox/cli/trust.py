"""`sandbox trust`: agreeing to a project's `sandbox.toml`, and taking any agreement back."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import click

from sandbox.cli import confirming
from sandbox.cli.display import json_option, print_json, print_lines, print_table
from sandbox.cli.output import refuse, tell
from sandbox.cli.trust_packages import trust_packages
from sandbox.errors import PolicyError
from sandbox.plan import merge
from sandbox.plan.remembered import project_files
from sandbox.plan.stacking import PROJECT_FILE
from sandbox.policy import environment, files, profiles
from sandbox.policy.options import OPTIONS, Policy
from sandbox.policy.project_file import LIMITS, OPENING_PATHS, ProjectFile, leads_to
from sandbox.policy.user import current_folder
from sandbox.records import remembered as store
from sandbox.records.folder import default_folder
from sandbox.units import format_dollars, format_duration, format_size, signal_name
from sandbox_platform import host
from sandbox_platform.contract import RUN_ID_VARIABLE
from sandbox_platform.posix import hostrules

_FORMATS: dict[str | None, Any] = {
    "DUR": format_duration, "SIZE": format_size, "SIG": signal_name, "DOLLARS": format_dollars,
}  # fmt: skip
_RESTRICTING = {"hide", "protect", "put_back", *LIMITS}
_RESTRICTING_VALUES = [("net", "none"), ("strict", True), ("clean_env", True), ("write", ())]


@click.command()
@click.option("--dry-run", is_flag=True, help="Show what the file opens, and trust nothing.")
@click.option("--list", "lists", is_flag=True, help="List all trusted files and remembered hosts.")
@click.option("--forget", is_flag=True, help="Take back the trust in FILE.")
@click.option("--forget-host", metavar="HOST[:PORT]", help="Stop allowing it for this project.")
@click.option("--packages", is_flag=True, help="Lend what the POMs and pre-commit hooks now name.")
@json_option
@click.argument("file", required=False, type=click.Path())
def trust(
    file: str | None,
    dry_run: bool,
    lists: bool,
    forget: bool,
    forget_host: str | None,
    packages: bool,
    as_json: bool,
) -> None:
    """Obey the project's sandbox.toml, as it is now.

    It shows what the file opens, and at a terminal asks first. From then on the file counts for
    each run in its folder, until it changes. Without trust, only its rules that tighten apply.

    \b
    Examples:
      sandbox trust
      sandbox trust --list
      sandbox trust --packages
      sandbox trust --forget-host pypi.org
    """
    if dry_run + lists + forget + bool(forget_host) > 1 or (file and (lists or forget_host)):
        raise click.UsageError("Give one option at a time, and no FILE with --list or a host.")
    if packages and (file or lists or forget or forget_host):
        raise click.UsageError("--packages goes only with --dry-run and --json.")
    if lists:
        _list(as_json)
        return
    if not dry_run and _is_in_a_run():
        refuse("a run cannot change what is trusted; its user can type `sandbox trust` outside it")
    if packages:
        trust_packages(dry_run, as_json)
    elif forget_host:
        _forget_host(forget_host)
    elif forget:
        with store.changing(default_folder()) as agreed:
            if not agreed.files.pop(path := _chosen(file), None):
                raise PolicyError(f"{path} is not trusted; `sandbox trust --list` shows what is")
        tell([f"{path} is no longer trusted"])
    else:
        _trust(ProjectFile.read(_chosen(file)), dry_run, as_json)


def _is_in_a_run() -> bool:
    """A run can hide this, but then its seal keeps it from the store."""
    keepers = host.ancestors_in_role(os.getpid(), "sandbox-keeper")
    return RUN_ID_VARIABLE in os.environ or bool(keepers)


def _chosen(file: str | None) -> str:
    if file is None:
        if found := project_files(cwd := current_folder(), store.read(default_folder())):
            return found[-1]
        file = cwd if os.path.isfile(PROJECT_FILE) else store.project_of(cwd)
    folder, name = (file, PROJECT_FILE) if os.path.isdir(file) else os.path.split(file)
    if name != PROJECT_FILE:
        raise PolicyError(f"only a file named {PROJECT_FILE} counts unasked; --policy takes {file}")
    return os.path.join(os.path.realpath(folder), name)


def _trust(file: ProjectFile, dry_run: bool, as_json: bool) -> None:
    # The fingerprint comes first, so a change during the question is not agreed to.
    fingerprint, policy = file.fingerprint(os.environ), file.policy()
    merge.check_paths(policy, os.environ)
    rules = list(_rules(policy, os.path.dirname(file.path)))
    is_trusted = store.read(default_folder()).files.get(file.path) == fingerprint
    asks = not (dry_run or is_trusted) and os.isatty(0)
    if asks and (as_json or not os.isatty(1)):
        tell(_in_words(file.path, rules))
    if not as_json:
        print_lines(_in_words(file.path, rules))
    is_agreed = not asks or confirming.ask(0, "Trust it? [y/N]") in confirming.YES
    if is_agreed and not (dry_run or is_trusted):
        with store.changing(default_folder()) as agreed:
            agreed.files[file.path] = fingerprint
        is_trusted = True
    if as_json:
        print_json({"file": file.path, "trusted": is_trusted, "rules": rules})
    else:
        tell([f"{file.path} is {'trusted, until it changes' if is_trusted else 'not trusted'}"])
    if not (is_trusted or dry_run):
        raise SystemExit(1)


def _rules(policy: Policy, folder: str) -> Iterator[dict[str, Any]]:
    """The file's own, and then all that its profiles bring."""
    yield from _described(policy.given, None, folder)
    for key, table in profiles.stack(policy.profile, os.environ, folder).items():
        given = {name.replace("-", "_"): value for name, value in table.items()}
        if not os.path.isabs(key):  # what else a shipped one does is in the manual
            given = {name: given[name] for name in (*OPENING_PATHS, "allow_host") if name in given}
        yield from _described(given, key, folder)


def _described(
    given: Mapping[str, Any], profile: str | None, folder: str
) -> Iterator[dict[str, Any]]:
    for name, value in given.items():
        for each in value if isinstance(value, tuple | list) and value else [value]:
            yield {
                "key": files.flag_name(name),
                "value": _shown(name, each, folder),
                "opens": not (name in _RESTRICTING and each)
                and (name, each) not in _RESTRICTING_VALUES,
                "profile": profile,
            }


def _shown(name: str, value: Any, folder: str) -> str:
    if isinstance(value, bool) or value in ((), []):
        return str(value).lower() if isinstance(value, bool) else "nothing"
    if name in (*OPENING_PATHS, "report", "log") and isinstance(value, str):
        real = leads_to(value, folder, os.environ)
        is_direct = real in ("", os.path.join(folder, os.path.expanduser(value)).rstrip("/."))
        is_skipped = name in OPENING_PATHS and not ("$" in value or os.path.exists(real))
        return value + f" -> {real}" * (not is_direct) + " (missing here)" * is_skipped
    if name == "env" and isinstance(value, str) and "=" in value:
        variable = value.partition("=")[0]
        return f"{variable}=..." if environment.sounds_secret(os.fsencode(variable)) else value
    if name in OPTIONS and isinstance(value, int | float):
        return str(_FORMATS.get(OPTIONS[name].metavar, str)(value))
    return str(value)


def _in_words(path: str, rules: list[dict[str, Any]]) -> Iterator[str]:
    """What opens comes last, so that no length of the rest can push it off the screen."""
    yield path if rules else f"{path} sets nothing"
    width = max((len(rule["key"]) for rule in rules), default=0)
    for title, opens in (("Restricts", False), ("Opens or changes", True)):
        if listed := [rule for rule in rules if rule["opens"] == opens]:
            yield title
        for rule in listed:
            source = f"  (profile {rule['profile']})" if rule["profile"] else ""
            yield f"  {rule['key']:{width}}  {rule['value']}{source}"


def _list(as_json: bool) -> None:
    agreed = store.read(default_folder())
    states = {path: _state_of(path, fingerprint) for path, fingerprint in agreed.files.items()}
    if as_json:
        print_json({"files": states, "hosts": agreed.hosts})
        return
    rows = [[state, path] for path, state in states.items()]
    rows += [[f"allows {rule}", top] for top, rules in agreed.hosts.items() for rule in rules]
    if rows:
        print_table(rows)
    else:
        tell(["no file is trusted, and no host is remembered"])


def _state_of(path: str, fingerprint: str) -> str:
    try:
        is_same = ProjectFile.read(path).matches(fingerprint, os.environ)
    except PolicyError:
        is_same = False
    return "trusted" if is_same else "changed" if os.path.lexists(path) else "missing"


def _forget_host(text: str) -> None:
    def place(rule: str) -> tuple[str, int]:
        name, port = hostrules.split(rule)
        return name, port or hostrules.DEFAULT_PORT

    [rule], project = Policy(allow_host=text).allow_host, store.project_of(current_folder())
    with store.changing(default_folder()) as agreed:
        rules = agreed.hosts.pop(project, [])
        if (kept := [each for each in rules if place(each) != place(rule)]) == rules:
            raise PolicyError(f"{rule} is not remembered for {project}; see `sandbox trust --list`")
        if kept:
            agreed.hosts[project] = kept
    tell([f"later runs in {project} will not be allowed {rule} unasked"])
