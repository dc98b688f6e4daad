"""Policy files: TOML whose keys are the flags' names."""

from __future__ import annotations

import codecs
import os
import re
import tomllib
from collections.abc import Callable, Container, Mapping
from itertools import islice
from typing import Any

from sandbox.errors import PolicyError
from sandbox.policy.options import OPTIONS, Policy, suggest
from sandbox.text import printable, quoted

VERSION = 1
LARGEST = 1 << 18

_KEYS = ["version", *(option.flag[2:] for option in OPTIONS.values() if option.name != "policy")]
_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A string or a comment, to its end or the line's; or else a dot, as its one group.
_DOTS = re.compile(
    r'"""(?:[^"\\]|\\.?|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.?)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+|(\.)",
    re.DOTALL,
)
_MOST_DOTS = 200  # outside strings. TOML's parser takes quadratic time over a key's parts.
_LIKELY_CAUSES = {
    "[\u2018\u2019\u201c\u201d]": "it has curly quotes; use straight ones",
    "[\u00a0\u200b\u202f\ufeff]": "it has a no-break or invisible space; use a plain one",
    r"^\s*```": "remove the Markdown fence",
    r"^\s*--": 'write a key without its dashes, as in: timeout = "10m"',
    r"^\s*[\w-]+\s*(:|\s[^=\s])": "write an option as: key = value",
    r"=\s*(?i:true|false|yes|no|on|off)\s*$": "a switch is true or false, in lower case",
    r"^[^=]*=\s*\[?\s*[^\s\"'\[]": 'text needs quotes, as in: timeout = "10m"',
    r"\\": "inside double quotes, write \\ as \\\\, or use single quotes",
}


def load(path: str) -> Policy:
    """The policy in a file. Raises `PolicyError`, naming the file and the line."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise PolicyError(f"--policy: cannot read {printable(path)}: {error.strerror}") from None
    return parse(data, printable(path))


def parse(data: bytes, source: str) -> Policy:
    if not (policy := as_policy(read_table(data, source, {}))).given:
        # Cut short, it would confine nothing.
        raise PolicyError(f"{source} sets no option; fill it in, or leave --policy out")
    return policy


def read_table(
    data: bytes,
    source: str,
    parsers: Mapping[str, Callable[[Any], Any]],
    barred: Container[str] = (),
) -> dict[str, Any]:
    """A file's checked values, under keys that are spelt as flags are.

    A profile has `parsers` for keys of its own, and some options are `barred` from it.
    """
    if len(data) > LARGEST:
        raise PolicyError(f"{source} is larger than a policy file's limit of {LARGEST >> 10}K")
    text = decode(data, source)
    table, checked = _parse_toml(text, source), {}
    # A later format may have keys that this release does not know: the version is the cause.
    for key, value in sorted(table.items(), key=lambda item: flag_name(item[0]) != "version"):
        try:
            if (name := flag_name(key)) in barred:
                raise ValueError(f"a profile cannot set {name}; give --{name}, or a policy file")
            _check_key(key, table, [*_KEYS, *parsers])
            checked[name] = _checked(name, value, parsers)
        except ValueError as error:
            raise PolicyError(f"{_place_of(key, text, source)}: {error}") from None
    return checked


def reports_in(path: str) -> list[object]:
    """What a file gives for `report`, whatever is wrong with its other lines."""
    try:
        if not os.path.isfile(path):  # a pipe cannot be read twice
            return []
        with open(path, "rb") as file:
            text = decode(file.read(LARGEST), path)
        lines = re.findall(r"(?im)^[ \t]*[\"']?report[\"']?[ \t]*=.*", text)
        return [value for line in lines[-1:] for value in _parse_toml(line, path).values()]
    except (OSError, PolicyError):
        return []


def as_policy(table: Mapping[str, Any]) -> Policy:
    options = {flag_name(key).replace("-", "_"): value for key, value in table.items()}
    options.pop("version", None)
    return Policy(**options)


def flag_name(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def _check_key(key: str, table: Mapping[str, Any], known: list[str]) -> None:
    name = flag_name(key)
    if name in ("policy", "dry-run"):
        raise ValueError(f"{name} works only as a flag: --{name}")
    if name.lstrip("-") in known and name not in known:
        raise ValueError(f"write a key without its dashes: {name.lstrip('-')}")
    if name not in known:
        if isinstance(table[key], dict):
            sections = [each for each in known if each not in _KEYS]
            way_out = suggest(name, sections) or "; put every key at the top"
            raise ValueError(f"there is no section {quoted(key)}{way_out}")
        raise ValueError(f"there is no key {quoted(key)}{suggest(name, known)}")
    if len(spellings := [each for each in table if flag_name(each) == name]) > 1:
        raise ValueError(f"{' and '.join(map(quoted, spellings))} are one key; keep one")


def _checked(name: str, value: object, parsers: Mapping[str, Callable[[Any], Any]]) -> object:
    if name == "version":
        if str(value).strip() != str(VERSION):
            raise ValueError(
                f"this release reads version {VERSION}, not {quoted(value)}; upgrade sandbox"
            )
        return value
    option = OPTIONS.get(name.replace("-", "_"))
    if option and isinstance(value, dict):  # it may hold any later line, a variable's value too
        form = "[...]" if option.is_list else "..."
        raise ValueError(f"{name} is not a section; write it as: {name} = {form}")
    try:
        if name in parsers:
            return parsers[name](value)
        OPTIONS[name.replace("-", "_")].parse(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return value


def decode(data: bytes, source: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{source}, line {line}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise PolicyError(f"{source} holds NUL bytes; save it as UTF-8 text")
    return re.sub("\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    dots = (found.start() for found in _DOTS.finditer(text) if found[1])
    if (place := next(islice(dots, _MOST_DOTS, None), None)) is not None:
        raise PolicyError(
            f"{source}, line {text.count(chr(10), 0, place) + 1}: too many dots outside quotes; "
            "a key cannot be dotted, and text needs quotes"
        )
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise PolicyError(f"{source}: lists are nested too deeply; use flat ones") from None
    except ValueError as error:
        problem = str(error)
    lines = text.rstrip().split("\n")
    where = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", problem)
    if not where:
        raise PolicyError(f"{source}: a number is too long")
    number = min(int(where[1] or len(lines)), len(lines))
    problem = problem[: where.start()]
    # The line itself is never shown: it may hold a variable's value.
    causes = (c for sign, c in _LIKELY_CAUSES.items() if re.search(sign, lines[number - 1][:500]))
    cause = "a key may appear only once; use a list" if "overwrite" in problem else next(causes, "")
    ending = f": {cause}" if cause else ""
    raise PolicyError(f"{source}, line {number}: not TOML ({printable(problem)}){ending}")


def _place_of(key: str, text: str, source: str) -> str:
    start = rf"(?m)^[ \t\[]*[\"']?{re.escape(key[:200])}[\"']?[ \t]*[=.\]]"
    if not (found := re.search(start, text)):
        return source
    return f"{source}, line {text.count(chr(10), 0, found.start()) + 1}"
