"""The shipped policies. Each is a policy file beside this module, with these additions:

$NAME/...        the folder that the variable names. `[places]` has the defaults, and
                 `$PRIVATE_CACHE` is ours, one for each project
write, read      a missing path is dropped, unless it ends in /: that folder is made
hide             a missing path is dropped; an absolute one may have * in its last part
protect          may have * in its last part; one that ends in / is a folder
[placeholders]   path -> content: protected, and made if missing so that the run cannot make it.
                 One that ends in ? is dropped unless its folder exists
[bookkeeping]    the last part of a protected path -> a regular expression for what may change in
                 it with no alert: paths of files beneath a folder, or keys of a JSON file
[[command]]      `arguments` go after `program`, unless its own (one a line) match `unless`.
                 It is refused if they match `conflict`, which turns its own sandbox on
"""

from __future__ import annotations

import functools
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from typing import Any

from sandbox.errors import PolicyError
from sandbox.policy.options import suggest
from sandbox.text import quoted

Profile = dict[str, Any]

_FOLDER = os.path.dirname(__file__)


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(sorted(name[:-5] for name in os.listdir(_FOLDER) if name.endswith(".toml")))


def stack(wanted: Iterable[str]) -> dict[str, Profile]:
    """These profiles, each after those it builds on, and each once."""
    found: dict[str, Profile] = {}
    for text in wanted:
        if (name := text.strip().lower()) not in names():
            raise PolicyError(f"--profile: {_why_unknown(text)}")
        found |= stack(_load(name).get("profile", ())) | {name: _load(name)}
    return found


def _why_unknown(text: str) -> str:
    if "," in text:
        return f"{quoted(text)} is not one name; give each profile by itself"
    if "/" in text or text.endswith(".toml"):
        return f"{quoted(text)} is not a shipped profile; a file goes after --policy"
    nearest = suggest(text, names()) or "."
    return f"there is no profile {quoted(text)}{nearest} Choose from {', '.join(names())}"


@functools.cache
def _load(name: str) -> Profile:
    with open(os.path.join(_FOLDER, f"{name}.toml"), "rb") as file:
        return tomllib.load(file)


def adapt_command(wanted: Iterable[str], argv: Sequence[bytes]) -> list[bytes]:
    """The command, with the arguments that these profiles add.

    Only a command that is the agent itself is changed.
    """
    program, *words = map(os.fsdecode, argv)
    options = "\n".join(word for word in _before("--", words) if "\n" not in word)
    added: list[str] = []
    for rule in _command_rules(wanted):
        if os.path.basename(program) != rule["program"]:
            continue
        if "conflict" in rule and (found := re.search(rule["conflict"], options)):
            raise PolicyError(
                f"{' '.join(found[0].split())} turns on {rule['program']}'s own sandbox, which "
                "fails inside this one; leave it out (sandbox's --read . keeps a project read-only)"
            )
        if not re.search(rule["unless"], options):
            added += rule["arguments"]
    return [argv[0], *map(os.fsencode, added), *argv[1:]]


def notices(wanted: Iterable[str], argv: Sequence[bytes]) -> list[str]:
    """A notice for an agent that a wrapper seems to start, whose arguments are out of our reach."""
    line = os.fsdecode(b" ".join(argv))
    found = []
    for rule in _command_rules(wanted):
        if "conflict" not in rule or os.path.basename(os.fsdecode(argv[0])) == rule["program"]:
            continue
        mentioned = re.search(rf"(^|[\s/;&(]){rule['program']}(@\S*|\.js)?(\s|$)", line)
        if mentioned and not re.search(rule["unless"], "\n".join(line.split())):
            found.append(
                f"{rule['program']}'s own sandbox is still on, and fails inside this one; "
                f"give it {' '.join(rule['arguments'])}"
            )
    return found


def _command_rules(wanted: Iterable[str]) -> list[dict[str, Any]]:
    return [rule for profile in stack(wanted).values() for rule in profile.get("command", ())]


def _before(end: str, words: list[str]) -> list[str]:
    return words[: words.index(end)] if end in words else words
