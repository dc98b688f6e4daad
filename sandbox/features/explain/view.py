"""The files as a run's seal lets it use them, and the advice that follows from that."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sandbox.core.plan import Home
from sandbox.policy.options import Policy
from sandbox.policy.user import RunUser
from sandbox_platform.contract import FileRule
from sandbox_platform.posix import pathrules
from sandbox_platform.posix.pathrules import HIDE, PRIVATE, READ, WRITE, is_within, parents

_NO_RULE = FileRule("/", WRITE, "", "")
_XDG_FOLDERS = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}


class Advice(NamedTuple):
    """How to be let at a path. A `flag` is one that the run would not be refused for."""

    flag: str | None = None
    first: str | None = None  # a command that makes the path, without which the flag is refused
    note: str | None = None  # why there is no flag, or what else must change


class Enforced(NamedTuple):
    """What a seal's layers say that they enforce. Paths are real."""

    rules: list[FileRule]
    shut_sockets: list[str]
    unguarded: list[str]  # protected paths that the run can write all the same, as named
    copied: list[str]  # by --copy


class Setting(Protocol):
    """What advice depends on: a part of `core.plan.Plan`."""

    @property
    def policy(self) -> Policy: ...
    @property
    def caller_environ(self) -> dict[str, str]: ...
    @property
    def installation(self) -> list[str]: ...
    @property
    def flagged_paths(self) -> list[str]: ...
    @property
    def home(self) -> Home | None: ...


class FileView:
    """The rules that a seal enforces, by real path."""

    def __init__(self, seal: str, enforced: Enforced, sandbox: Setting) -> None:
        self.seal = seal
        self.rules = {rule.path: rule for rule in enforced.rules}
        self.copied, self.unguarded = enforced.copied, enforced.unguarded
        self._shut_sockets = enforced.shut_sockets
        self._sandbox = sandbox
        account = RunUser(sandbox.policy.host_user, sandbox.caller_environ)
        self.home, self.uid = os.path.realpath(account.home or "/"), account.uid
        self.own_home = os.path.realpath(sandbox.home.path) if sandbox.home else None
        self.is_world = bool(sandbox.home) or self.rule_for("/").access == HIDE

    def rule_for(self, path: str) -> FileRule:
        return next((self.rules[p] for p in (path, *parents(path)) if p in self.rules), _NO_RULE)

    def is_covered(self, path: str) -> bool:
        """Whether the host's file there is out of the run's reach."""
        return self.rule_for(path).access in (HIDE, PRIVATE)

    def first_covered(self, real: str, links: Sequence[str]) -> str | None:
        """Where the way to a file is barred. A mount hides a link too, unless a rule uses it."""
        return real if self.is_covered(real) else self.first_hidden(links)

    def first_hidden(self, links: Sequence[str]) -> str | None:
        hidden = [link for link in links if self.seal != "landlock" and self.is_covered(link)]
        names = self.shown_names() if hidden else []
        kept = {link for name in names for link in pathrules.follow(name)[1]}
        return next((link for link in hidden if link not in kept), None)

    def shown_names(self) -> list[str]:
        """The paths that the run can reach, as they were named. The links in them work."""
        policy = self._sandbox.policy
        names = [rule.named for rule in self.rules.values() if rule.access in (READ, WRITE)]
        if self.is_world and self.seal == "namespaces":
            names += ["/var/run", self._sandbox.caller_environ.get("PWD", "")]
        return [*names, *policy.read, *policy.write]

    def in_real_home(self, path: str) -> str:
        """Where a program outside would look for what the run seeks in its private home."""
        assert self.own_home
        for variable, usual in _XDG_FOLDERS.items():
            moved = self._sandbox.caller_environ.get(variable, "")
            if os.path.isabs(moved) and is_within(path, folder := f"{self.own_home}/{usual}"):
                return os.path.normpath(moved + path.removeprefix(folder))
        return self.home + path.removeprefix(self.own_home)

    def shared_in_home(self) -> list[str]:
        """The folders of the real home in which unrelated programs keep their things."""
        usual = [f"{self.home}/{each}" for each in _XDG_FOLDERS.values()]
        moved = (self._sandbox.caller_environ.get(each, "") for each in _XDG_FOLDERS)
        return [self.home, *usual, *map(os.path.normpath, filter(os.path.isabs, moved))]

    def is_allowed_socket(self, path: str) -> bool:
        return path in map(os.path.realpath, self._sandbox.policy.allow_socket)

    def is_shut_socket(self, path: str) -> bool:
        """For a socket of the host's that no --allow-socket names."""
        if self.is_world:
            return True
        is_unnamed = is_within(path, "/tmp") and not self.rule_for(path).origin
        is_in_tmp = self.seal == "landlock" and is_unnamed and self._sandbox.policy.confines_writes
        return is_in_tmp or path in self._shut_sockets

    def rules_beneath(self, folder: str) -> list[FileRule]:
        return [r for r in self.rules.values() if r.path != folder and is_within(r.path, folder)]

    def closing_rule(self, folder: str) -> FileRule | None:
        """Under Landlock: a hidden folder beneath, because of which this one cannot be listed."""
        beneath = self.rules_beneath(folder) if self.seal == "landlock" else []
        return next((r for r in beneath if r.access == HIDE and os.path.isdir(r.path)), None)

    def is_for_own_home(self, rule: FileRule) -> bool:
        return bool(self.own_home) and rule.path in (self.home, "/") and rule.access == HIDE

    def in_words(self, rule: FileRule) -> str:
        """The rule, to follow "by"."""
        if rule.origin == "seal":
            own = f"the run's own {rule.path}"
            is_own = rule.access in (PRIVATE, WRITE) or (rule.path, rule.access) == ("/dev", HIDE)
            return own if is_own else f"the seal's rule for {rule.path}"
        if not rule.origin:
            return "--write, which makes all else read-only" if rule.access == READ else "no rule"
        if self._sandbox.policy.image and rule.path == "/":
            return "the image, which hides all of the host that is not lent"
        if self.is_for_own_home(rule):
            return "the private home" + ", which hides all that is not lent" * (rule.path == "/")
        return f"--{rule.origin} {rule.named}"

    def advise(self, path: str, wanted: str, is_folder: bool = True, by: str = "") -> Advice:
        """How to get `wanted`, READ or WRITE, at a path. `is_folder` says that an absent one is
        known to be a folder.

        `by` is a name for it that leads through hidden links, which a flag has to bring along.
        """
        rule = self.rule_for(path)
        if rule.origin == "protect" and not os.path.exists(path):
            path = rule.path
        if obstacle := self._obstacle(path, wanted, rule):
            return Advice(note=obstacle)
        is_the_rules = rule.path == path and rule.origin not in ("", "seal")
        # A rule is lifted by its name.
        name = shlex.quote(by or (rule.named if is_the_rules else path))
        home = self._sandbox.home
        kept = "--write . " if wanted == WRITE and home and home.implies_write else ""
        flag, first = f"{kept}--{wanted} {name}", None
        if not os.path.exists(path) or _is_placeholder(path, rule):
            if is_the_rules and rule.origin == "protect":
                is_folder = rule.named.endswith("/")
            elif not is_folder:  # a name does not tell, and the wrong kind would break its program
                return Advice(note=f"it does not exist; once you have made it, add {flag}")
            first = f"mkdir -p {name}" if is_folder else f"touch {name}"
            if not is_folder and not os.path.isdir(folder := os.path.dirname(path)):
                first = f"mkdir -p {shlex.quote(folder)} && {first}"
        # Beside a profile's rule a flag wins. Beside another flag, the stricter does.
        replaces = is_the_rules and rule.origin != "protect"
        replaces = replaces and os.path.normpath(rule.named) in self._sandbox.flagged_paths
        note = f"in place of --{rule.origin} {name}" if replaces else None
        return Advice(flag, first, note)

    def advise_against(self, path: str, allowed: str) -> Advice:
        """How to take READ or WRITE away, at a path where the run has it."""
        rule, here = self.rule_for(path), os.path.realpath(os.curdir)
        option = HIDE if allowed == READ else READ
        is_special = any(is_within(path, each) for each in ("/proc", "/dev", self.own_home or "\0"))
        if rule.origin == "seal" or is_special or not os.path.exists(path):
            return Advice()
        if option == HIDE and is_within(here, path):
            return Advice()  # a run cannot start in a hidden folder
        if self.seal == "off":
            return Advice(note="only a seal can enforce a file rule")
        is_held = any(self.rule_for(each).access == WRITE for each in parents(path))
        if self.seal == "landlock" and is_held:
            return Advice(note="Landlock cannot make an exception beneath a writable folder")
        return Advice(f"--{option} {shlex.quote(path)}")

    def _obstacle(self, path: str, wanted: str, rule: FileRule) -> str | None:
        """Why no flag is offered."""
        if rule.is_guard:
            return "no flag opens what the seal guards"
        if is_within(self.home, path):
            whole = "no flag is offered for the whole home folder"
            own = "; --private-home gives the run one that it can write"
            return whole + own * (wanted == WRITE and not self.own_home)
        if any(is_within(path, top) for top in self.copied):
            return "the run works in a copy at another path, and the original is not to be used"
        if wanted != WRITE:
            return None
        if not (self._sandbox.policy.confines_writes or self._sandbox.policy.image):
            return "leave that rule out, since a first --write would make all else read-only"
        if self.seal == "landlock":
            for each in self.rules_beneath(path):
                if each.access != WRITE and each.origin != "protect":
                    return f"Landlock cannot open {path} and still keep the rule for {each.path}"
        code = self._sandbox.installation if self._sandbox.policy.strict else []
        if _overlaps(path, code):
            return "--strict refuses to let a run write sandbox's own code"
        return None


def _is_placeholder(path: str, rule: FileRule) -> bool:
    """Whether what is there may go with the run."""
    if (rule.path, rule.origin) != (path, "protect"):
        return False
    try:
        return pathrules.is_placeholder(path) or not os.listdir(path)
    except OSError:
        return False


def _overlaps(path: str, others: Sequence[str]) -> bool:
    reals = map(os.path.realpath, others)
    return any(is_within(path, each) or is_within(each, path) for each in reals)
