"""The options of a run. Each is defined once, here: flag, keyword and policy key alike."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

from sandbox.errors import PolicyError
from sandbox.text import quoted
from sandbox.units import (
    parse_dollars,
    parse_duration,
    parse_ports,
    parse_signal,
    parse_size,
    parse_tokens,
)

_T = TypeVar("_T")

OPTIONS: dict[str, Option[Any]] = {}
# What ends a command by its output; and all that a command in an open sandbox can set for itself.
WATCHERS = ("idle_timeout", "done_when", "fail_when", "max_output")
COMMAND_OPTIONS = (
    *("timeout", "grace", "signal", *WATCHERS),
    *("name", "report", "log", "quiet", "env", "clean_env", "user"),
)
UNATTENDED = "unattended"  # the profile that `sandbox agent` adds
FILE_RULES = ("write", "read", "hide", "protect")
SIGN_IN_OPTIONS = ("seal", "backend", "user", "read", "allow_host", "env")  # `sandbox login` has
HOME_OPTIONS = ("private_home", "temporary_home")


class Option(Generic[_T]):
    """One option: its flag, its default, its help, and how to parse its value.

    An option without a `metavar` is a switch, and one whose default is `()` is a list.
    """

    def __init__(
        self, parse: Callable[[Any], object], metavar: str | None, default: _T, help: str
    ) -> None:
        self._parse = parse
        self.metavar = metavar
        self.default = default
        self.help = help
        self.is_list = default == ()

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = "--" + name.replace("_", "-")
        OPTIONS[name] = self

    def __get__(self, policy: Policy | None, owner: type) -> _T:
        return self.default if policy is None else policy.given.get(self.name, self.default)

    def choices(self) -> list[str]:
        """What a shell may offer for its value."""
        return self.metavar.split("|") if self.metavar and "|" in self.metavar else []

    def parse(self, value: object) -> object:
        """The value in its plain form, which parses to itself. Raises `ValueError`."""
        if not self.is_list:
            return self._parse(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
            return tuple(map(self._parse, value))
        return (self._parse(value),)

    def items(self, value: Any) -> tuple[Any, ...]:
        """A plain value as a list, whether or not the option is one."""
        return value if isinstance(value, tuple) else () if value is None else (value,)


def _can_be_passed(text: str) -> bool:
    if text.isascii():
        return "\0" not in text
    try:
        return b"\0" not in text.encode(errors="surrogateescape")
    except UnicodeError:
        return False


def _text(value: object) -> str:
    if not isinstance(value, str) or not value or not _can_be_passed(value):
        raise ValueError(f"{quoted(value)} is not allowed; give some text, without NUL")
    return value


def _path(value: object) -> str:
    text = _text(os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else value)
    return _for_the_system(text)


def _policy_file(value: object) -> str:
    if isinstance(value, Policy):
        raise ValueError("only files can be listed; stack Policy objects as first | second")
    return _path(value)


def _for_the_system(text: str) -> str:
    """The text in a form that can be encoded.

    What the locale cannot spell, as under cron's, goes to the kernel as UTF-8.
    """
    try:
        if not text.isascii():
            os.fsencode(text)
    except UnicodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{quoted(value)} is not true or false")
    return value


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := _text(value).strip().lower()) not in choices:
            raise ValueError(f"{quoted(value)} is not one of {', '.join(choices)}")
        return choice

    return parse


def _number(kind: type[int] | type[float], least: float, most: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            if least <= (number := kind(str(value)[:100])) <= most:
                return number
        except ValueError:
            pass
        whole = "whole " if kind is int else ""
        raise ValueError(f"{quoted(value)} is not a {whole}number from {least} to {most}")

    return parse


def _pattern(value: object) -> str:
    if len(pattern := _text(value)) > 4096:
        raise ValueError("the pattern is longer than the limit of 4096 characters")
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{quoted(value)} is not a regular expression: {error}") from None
    return pattern


def _run_name(value: object) -> str:
    name = _text(value)  # a no-break space and an emoji's joiner print well enough
    if len(name) > 128 or not name.replace("\xa0", "").replace("\u200d", "").isprintable():
        raise ValueError(f"{quoted(value)} is not a name of up to 128 printable characters")
    return name


def _variable(value: object) -> str:
    # The value is never shown: it may be a secret.
    if not isinstance(value, str) or not value.partition("=")[0] or not _can_be_passed(value):
        raise ValueError("write a variable as NAME or NAME=VALUE, without NUL")
    return _for_the_system(value)


def _host(value: object) -> str:
    from sandbox_platform.posix.hostrules import normalise

    return normalise(_text(value))


def _ports(value: object) -> int | str:
    outside, inside = parse_ports(value)
    return inside if outside == inside else f"{outside}:{inside}"


def _host_name(value: object) -> str:
    from sandbox_platform.posix.hostrules import as_name

    if not (name := as_name(_text(value))) or len(name) > 64:
        raise ValueError(f"{quoted(value)} is not a host name of up to 64 letters, digits and -_.")
    return name


def _secret(value: object) -> str:
    from sandbox.policy.secrets import SecretRule

    return str(SecretRule.parse(value if isinstance(value, str) else ""))


def _request(value: object) -> str:
    from sandbox.policy.secrets import RequestRule

    return str(RequestRule.parse(_text(value)))


_BACKENDS = ("auto", "systemd", "cgroup", "subreaper", "session")
_SEALS = ("auto", "namespaces", "landlock", "seatbelt", "off")


class Policy:
    """How a command is to be run: an immutable, picklable set of options.

    >>> Policy(timeout="10m", write=["."]).timeout
    600.0

    Values are checked at once, and may be given as on the command line. None means "not given".
    """

    # fmt: off
    timeout = Option[float](parse_duration, "DUR", 0.0,
        "End the run after this long: 90, 1.5s, 500ms, 10m, 1h30m or 1d. 0 means never.")
    grace = Option[float](parse_duration, "DUR", 5.0,
        "Time between the first signal and KILL. Default: 5s.")
    signal = Option[int](parse_signal, "SIG", 15,
        "The first signal, sent to every process of the run. Default: TERM.")
    idle_timeout = Option[float](parse_duration, "DUR", 0.0,
        "End the run once it has printed nothing for this long.")
    done_when = Option[str | None](_pattern, "REGEX", None,
        "Once a line matches, allow the grace period to exit, then end the run with 0.")
    fail_when = Option[str | None](_pattern, "REGEX", None,
        "The same, with exit code 1. It wins when both match.")
    backend = Option[str](_one_of(*_BACKENDS), "|".join(_BACKENDS), "auto",
        "How processes are found and ended. Default: the strongest that works.")
    seal = Option[str](_one_of(*_SEALS), "|".join(_SEALS), "auto",
        "What keeps the run from undoing that. Default: the strongest that works.")
    strict = Option[bool](_switch, None, False,
        "Refuse to run with anything short of the kernel's enforcement.")
    user = Option[str | None](_text, "NAME", None,
        "Run the command as this user: one of the image's, or for root one of the host's.")
    image = Option[str | None](_text, "REF", None,
        "Run in this image: a registry's name, or oci:, docker-archive: or dir: and a path.")
    hostname = Option[tuple[str, ...]](_host_name, "NAME", (),
        "In an image: the name of its host. Any further ones are aliases.")
    name = Option[str | None](_run_name, "NAME", None,
        "A name by which ps, tree, show and kill know the run.")
    report = Option[str | None](_path, "FILE", None,
        "Write a JSON report here, after verification.")
    log = Option[str | None](_path, "FILE", None,
        "Keep a copy of the output here.")
    quiet = Option[bool](_switch, None, False,
        "Print only errors, leaks and alerts.")
    explain = Option[bool](_switch, None, False,
        "Watch the run, and end with the files that it was refused and the flags for them.")
    memory = Option[int | None](parse_size, "SIZE", None,
        "End the run if all its processes together need more memory: 200M, 2G.")
    cpus = Option[float | None](_number(float, 0.01, 100_000), "N", None,
        "Let the run use at most this many CPUs' worth of time.")
    pids = Option[int | None](_number(int, 1, 4_194_304), "N", None,
        "Allow the run at most this many processes and threads.")
    max_output = Option[int | None](parse_size, "SIZE", None,
        "End the run once it has printed more than this.")
    max_disk = Option[int | None](parse_size, "SIZE", None,
        "End the run once the folders that it may write have grown by more than this.")
    max_tokens = Option[int | None](parse_tokens, "N", None,
        "End the run once models have read and written this many tokens for it: 500k, 2M.")
    max_cost = Option[float | None](parse_dollars, "DOLLARS", None,
        "End the run once its models' replies have cost this much, at list prices.")
    default_limits = Option[bool](_switch, None, False,
        "Keep the run from using up memory, processes or disk space. sandbox agent does so.")
    write = Option[tuple[str, ...]](_path, "PATH", (),
        "Allow writes here, and make everything else read-only.")
    read = Option[tuple[str, ...]](_path, "PATH", (),
        "Let the run read this, but not change it.")
    hide = Option[tuple[str, ...]](_path, "PATH", (),
        "Make this unreadable.")
    protect = Option[tuple[str, ...]](_path, "PATH", (),
        "Like --read, but where this host cannot enforce it, say so and go on.")
    checkpoint = Option[bool](_switch, None, False,
        "Record the working folder first, for `sandbox diff` and `sandbox undo`.")
    checkpoint_skip = Option[tuple[str, ...]](_path, "PATH", (),
        "Leave this out of a copy. In the real folder, a run's changes to it cannot be undone.")
    put_back = Option[tuple[str, ...]](_path, "PATH", (),
        "Let the run change this, and restore it afterwards. It implies --checkpoint.")
    work_copy = Option[bool](_switch, None, False,
        "Work in a copy of the project, and carry changes both ways. sandbox agent does so.")
    copy = Option[bool](_switch, None, False,
        "Work in a copy, and carry nothing until `sandbox apply`. It includes --write .")
    in_place = Option[bool](_switch, None, False,
        "Have an agent write the real folder, with a checkpoint, instead of a work copy.")
    private_home = Option[bool](_switch, None, False,
        "Hide all but the system, toolchains and project. Give the run a home, kept per project.")
    temporary_home = Option[bool](_switch, None, False,
        "The same, with a new home that is removed with the run.")
    net = Option[str](_one_of("host", "none"), "host|none", "host",
        "none: no network but the run's own loopback and the allowed hosts.")
    allow_host = Option[tuple[str, ...]](_host, "HOST[:PORT]", (),
        "Let the run reach this host and no other: *.example.com, port 443 by default.")
    ask = Option[bool](_switch, None, False,
        "Ask at the terminal about other hosts and spent budgets. Agents do, unless --no-ask.")
    secret = Option[tuple[str, ...]](_secret, "NAME@HOST[:PORT]", (),
        "Keep this variable's value outside the run, and add it to requests to this host.")
    allow_request = Option[tuple[str, ...]](_request, "RULE", (),
        "Allow a host only such requests: 'POST api.example.com/v1/chat/**'.")
    keys = Option[str](_one_of("inside", "outside"), "inside|outside", "inside",
        "outside: treat each key of the profile's agent as --secret does. sandbox agent does so.")
    publish = Option[tuple[int | str, ...]](_ports, "[OUTSIDE:]INSIDE", (),
        "Make a server in the run reachable on the host's loopback.")
    allow_socket = Option[tuple[str, ...]](_path, "PATH", (),
        "Let the run reach a service's socket that the seal would shut.")
    env = Option[tuple[str, ...]](_variable, "NAME[=VALUE]", (),
        "Set this variable, or keep it under --clean-env. A NAME to keep may have *.")
    clean_env = Option[bool](_switch, None, False,
        "Keep only a small base of environment variables.")
    profile = Option[tuple[str, ...]](_path, "NAME", (),
        "Start from a profile, such as workspace, codex or a file of your own. Profiles stack.")
    policy = Option[tuple[str, ...]](_policy_file, "FILE", (),
        "Read options from this TOML file. Files stack in order, and flags go on top.")
    rules = Option[str | None](
        _one_of("remembered", "unbudgeted", "given"), "remembered|unbudgeted|given", None,
        "given: ignore sandbox.toml, your defaults and hosts. unbudgeted: only their budgets.")
    # fmt: on

    given: dict[str, Any]  # the options that were set, in their plain form
    # What `|` made it of. Only at a run's start is it known whether two names mean one path.
    _layers: tuple[Policy, ...] = ()

    def __init__(self, **options: object) -> None:
        given = {}
        for name, value in options.items():
            if name not in OPTIONS:
                raise PolicyError(f"there is no option {quoted(name)}{suggest(name, OPTIONS)}")
            try:
                if value is not None:
                    given[name] = OPTIONS[name].parse(value)
            except ValueError as error:
                raise PolicyError(f"{OPTIONS[name].flag}: {error}") from None
        self.__dict__["given"] = given

    @property
    def published_ports(self) -> set[int]:
        """Every number that --publish names, of the host's or of the run's."""
        return {port for each in self.publish for port in parse_ports(each)}

    @property
    def confines_writes(self) -> bool:
        """Whether all that `write` does not name is read-only. An empty list names nothing."""
        return "write" in self.given

    @property
    def has_way_out(self) -> bool:
        """Whether it has a gateway that leads to hosts, or will once they are allowed."""
        return bool(self.allow_host) or (self.ask and self.net == "none")

    @property
    def has_budget(self) -> bool:
        return bool(self.max_tokens or self.max_cost)

    @property
    def has_copy(self) -> bool:
        """Whether the run works in a copy of its project."""
        return self.copy or self.is_carried

    @property
    def is_carried(self) -> bool:
        """Whether it works in a copy whose changes are carried as they are made."""
        return self.work_copy and not (self.copy or self.in_place)

    @property
    def host_user(self) -> str | None:
        """In an image, `user` is none of the host's."""
        return None if self.image else self.user

    def __or__(self, later: Policy) -> Policy:
        """This policy with `later` on top: single values are replaced, and lists added to.

        A later rule for a path replaces the earlier ones for it, and a later `net="host"` drops
        the earlier `allow_host`, which would keep the network shut.
        """
        if not isinstance(later, Policy):
            return NotImplemented
        merged = dict(self.given)
        granted = (*later.write, *later.read, *later.hide, *later.allow_socket)
        ruled = set(map(os.path.normpath, granted))  # by name: a planted link lifts nothing
        for name in merged.keys() & FILE_RULES:
            merged[name] = tuple(p for p in merged[name] if os.path.normpath(p) not in ruled)
        if later.given.get("net") == "host":
            merged.pop("allow_host", None)
        for name, value in later.given.items():
            merged[name] = merged.get(name, ()) + value if OPTIONS[name].is_list else value
        stacked = Policy.of_plain(merged)
        stacked.__dict__["_layers"] = (*layers_of(self), *layers_of(later))
        return stacked

    @classmethod
    def of_plain(cls, given: dict[str, Any]) -> Policy:
        """From values that other policies have parsed. Planning stacks long lists many times."""
        (policy := cls()).__dict__["given"] = given
        return policy

    def to_json(self) -> dict[str, Any]:
        """For a message between our processes."""
        return self.given

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> Policy:
        return cls(**given)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Policy cannot be changed; use policy | Policy({name}=...)")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self.given == other.given

    def __hash__(self) -> int:
        return hash(frozenset(self.given.items()))

    def __repr__(self) -> str:
        shown = dict(self.given)
        if self.env:
            shown["env"] = tuple(re.sub(r"(?s)=.*", "=...", each) for each in self.env)
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def layers_of(policy: Policy) -> tuple[Policy, ...]:
    """The policies that were stacked to make this one, the lowest first."""
    return policy._layers or (policy,)


def suggest(wrong: str, names: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(wrong[:100].lower(), list(names), n=1, cutoff=0.5)
    return f"; did you mean {quoted(nearest[0])}?" if nearest else ""
