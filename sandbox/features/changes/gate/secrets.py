"""Stand-ins for the secrets in a project's `.env` files and in git's settings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from sandbox.features.secrets import concealing
from sandbox.features.secrets.concealing import Concealer, Place
from sandbox.features.secrets.stand_ins import DISTINCT, Kept, kept_in, stand_in_for

LARGEST = 128 << 10
_SHORTEST_KEY = 12
BARE_SETTINGS = ("config", "config.worktree")
WITHHELD = b"# sandbox has left this file's text out: it is not UTF-8, or is larger than 128K.\n"

_NAME = re.compile(  # Emacs saves unasked to #NAME#
    r"(?is)\#?\.env(rc)?([-._ ~#].*)?|\.(dev\.vars|flaskenv)(\..*)?|(?P<other>.+\.env)"
)
# In a git folder: settings, the files that they include or name, and the logs of commands.
_OF_GIT = re.compile(
    r"(?s)(modules/.+/|worktrees/[^/]+/)?(FETCH_HEAD|config[^/]*|logs/(?!refs/stash$).+)"
    r"|(?!(description|index|packed-refs|shallow)$|sharedindex\.)[^/A-Z][^/]*"
)
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:[^/\s]*|(?<=http://)[^/\s]*|(?<=https://)[^/\s]*)@")
_SETTING = re.compile(r"(?m)^([ \t]*(?:\[.*\][ \t]*)?([\w-]+)[ \t]*=[ \t]*)(.*)")
_TEMPLATE = re.compile(r"(?i)(?<![a-z])(example|sample|template|tmpl|tpl|dist|schema)(?![a-z])")
_PUBLIC = re.compile("PUBLIC|PUBLISHABLE")
# An assignment, which may have been commented out, or else any other line.
_STATEMENT = re.compile(r"""(?x)
    (?P<lead> [\ufeff\ \t]* (?P<comment> \#[\#\ \t]* )? (?: (?:export|set|declare\ -x) [\ \t]+ )?
              ["']? (?P<name> [\w.-]+ ) ["']? [\ \t]* (?: = | :(?!//) ) [\ \t]* )
    (?: (?P<quote> "{3} | '{3} | ["'`] )
        (?P<quoted> (?: \\[\s\S] | (?!(?P=quote)) (?(comment) [^\\\r\n] | [^\\] ) )* )
        (?P=quote) (?= [\s\#;,] | \Z )
      | (?P<bare> (?: -----BEGIN [^-]+ ----- [^-]+ )?
                  (?: \\\r?\n | [\ \t]+ (?=[^\s\#]) | (?<![\ \t])\# | [^\s\#] )* ) )
    (?P<rest> [^\r\n]* )
  | [^\r\n]+ | [\r\n]+
""")
_HERE = r"(?i:([\w.-]+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\]|host\.docker\.internal)"
_LOCAL_URL = re.compile(rf"[^/]*://([^/]*@)?({_HERE}(:\d+)?)?([/?][^@]*)?")
_LOCAL_CONNECTION = re.compile(
    rf"(?i)(^|[; ])(server|host|data source)={_HERE}([;,: ]|$)|@tcp\({_HERE}[:)]"
)


class _Statement(NamedTuple):
    text: str
    name: str = ""  # empty unless it is an assignment
    start: int = 0  # of the value
    end: int = 0

    @property
    def value(self) -> str:
        return self.text[self.start : self.end]

    def with_value(self, value: str) -> str:
        return self.text[: self.start] + value + self.text[self.end :]


def is_env_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _TEMPLATE.search(name)


def is_env_template(name: str) -> bool:
    return "env" in name.lower() and bool(_TEMPLATE.search(name))


def is_gits_file(path: str) -> bool:
    """Whether it lies in a `.git`, and may hold a login."""
    _, mark, inner = f"/{path}".rpartition("/.git/")
    return bool(mark and _OF_GIT.fullmatch(inner))


def is_private_by_name(name: str) -> bool:
    """`.env.local` is, even if no rule ignores it. `tests/basic.env` may be anything."""
    return name.startswith((".", "#"))


class StandIns(Concealer):
    """Of one run. A value always gets the same one, from which nothing can be learnt."""

    def __init__(self, seed: str, kept: Sequence[Kept], given: Iterable[str]) -> None:
        super().__init__(seed, lambda place: True)
        self._kept = kept
        self.given = set(given)
        self._known: dict[bytes, bytes] = {}  # by a file's digest

    def occur_in(self, text: str) -> bool:
        return any(each in text for each in self.given)

    def conceal(self, data: bytes) -> bytes:
        """A `.env` file as the run is to have it."""
        if len(data) > LARGEST or b"\0" in data:
            return WITHHELD
        if (digest := sha256(data).digest()) not in self._known:
            statements = _statements(_decoded(data))
            self._known[digest] = _encoded("".join(map(self._concealed, statements)))
        return self._known[digest]

    def conceal_merged(self, data: bytes, users: bytes) -> bytes:
        """One with lines of the `users` file among the run's, which may disguise them."""
        if data != users and self.conceal(users) != WITHHELD:
            reals = {each.text: self._concealed(each) for each in _statements(_decoded(users))}
            if secret := sorted((real for real in reals if reals[real] != real), reverse=True):
                lines = rf"(?<![^\r\n])(?:{'|'.join(map(re.escape, secret))})(?![^\r\n])"
                data = _encoded(re.sub(lines, lambda found: reals[found[0]], _decoded(data)))
        return self.conceal(data)

    def conceal_gits(self, data: bytes) -> bytes:
        """A file of which `is_gits_file` holds, as the run is to have it."""

        def concealed(found: re.Match[str]) -> str:
            return found[1] + self.setting(found[2].lower(), found[3])

        if b"\0" in data:
            return data
        text = _LOGIN.sub("", self._without_kept(_decoded(data)))
        return _encoded(_SETTING.sub(concealed, text) if "=" in text else text)

    def reveal_gits(self, data: bytes, original: bytes) -> bytes:
        """The run's version of git's settings. A URL gets its login back anywhere, and any other
        secret only if all above it is unchanged, since a section may give it to another host.
        """
        if data == (concealed := self.conceal_gits(original)):
            return original
        shown, lines = concealed.split(b"\n"), data.split(b"\n")
        reals = original.split(b"\n")
        if len(shown) != len(reals):
            return data
        pairs = zip(shown, reals, strict=True)
        logins = {line: real for line, real in pairs if not self.occur_in(_decoded(line))}
        same = len(os.path.commonprefix([shown, lines]))
        return b"\n".join([*reals[:same], *(logins.get(line, line) for line in lines[same:])])

    def reveal(self, data: bytes, original: bytes) -> bytes:
        """The run's version of a file, with the values of the user's `original` back in it.

        A value goes back only under its own name, with all that stood around it. If the run has
        changed that, the user's line stays. Under any other name a stand-in becomes nothing.
        """
        if data == (concealed := self.conceal(original)):
            return original
        if concealed == WITHHELD:
            return data.replace(WITHHELD, original)
        lines, values, by_name = dict[str, str](), dict[tuple[str, str], str](), dict[str, str]()
        for real in _statements(_decoded(original)):
            if (shown := self._concealed(real)) != real.text:
                lines[shown] = real.text
                values[real.name, next(_statements(shown)).value] = real.value
                if "#" not in real.text[: real.start]:
                    by_name[real.name] = real.text

        def revealed(each: _Statement) -> str:
            if each.text in lines or not self.occur_in(each.text):
                return lines.get(each.text, each.text)
            if each.name and (value := values.get((each.name, each.value))):
                return self._without_any(each.with_value(value))
            return (each.name and by_name.get(each.name)) or self._without_any(each.text)

        return _encoded("".join(map(revealed, _statements(_decoded(data)))))

    def mask(self, data: bytes, originals: Sequence[bytes]) -> bytes:
        """For a diff: with stand-ins for what came from the user's files, and all else as it is."""
        reals: list[_Statement] = []
        for original in originals:
            if self.conceal(original) == WITHHELD:
                data = data.replace(original, WITHHELD)
            else:
                reals += _statements(_decoded(original))
        lines, values = {each.text for each in reals}, {(each.name, each.value) for each in reals}

        def masked(each: _Statement) -> str:
            if each.text in lines:
                return self._concealed(each)
            if not (each.name and (each.name, each.value) in values):
                return each.text
            return (
                self._concealed(each._replace(text=each.text[: each.end])) + each.text[each.end :]
            )

        return _encoded("".join(map(masked, _statements(_decoded(data)))))

    def has_kept(self, data: bytes) -> bool:
        return any(kept_in(_decoded(data), self._kept))

    def setting(self, key: str, value: str) -> str:
        """The value of one of git's settings, or a URL in its key."""
        name = key.rpartition(".")[2]
        value = self._without_kept(value)
        if name == "extraheader" and (header := re.fullmatch(r"(?s)([\w-]+:)(.+)", value)):
            return header[1] + self._whole((name,), header[2], "")
        if name == "smtppass" or concealing.is_secret_by_name(name, value):
            return self._whole((name,), value, "")
        return self._in_any_text(value, name)

    def _concealed(self, statement: _Statement) -> str:
        if (text := self._without_kept(statement.text)) != statement.text:
            statement = next(_statements(text))
        name, value = statement.name, statement.value
        rest = self._in_any_text(text[statement.end :], "")
        if name and concealing.is_secret_by_name(name, value):
            value = self._whole((name,), value, "")
        elif inner := re.search(r"[\r\n]", value):  # a stray quote may have taken in other lines
            first, others = value[: inner.start()], value[inner.start() :]
            if (shown := self._without_private_keys(value, (name,))) == value:
                shown = self._in_any_text(first, name)
                shown += "".join(map(self._concealed_line, re.split(r"([\r\n]+)", others)))
            value = shown
        elif not _LOCAL_CONNECTION.search(value):
            value = self._in_any_text(value, name)
        return text[: statement.start] + value + rest

    def _concealed_line(self, line: str) -> str:
        return "".join(map(self._concealed, _statements(line)))

    def _in_any_text(self, text: str, name: str) -> str:
        return self._in_text(self._without_private_keys(text, (name,)), (name,), "", True)

    def _without_kept(self, text: str) -> str:
        for value, stand_in in kept_in(text, self._kept):
            self.given.add(stand_in)
            text = text.replace(value, stand_in)
        return text

    def _without_any(self, text: str) -> str:
        for each in sorted(self.given, key=len, reverse=True):
            text = text.replace(each, "")
        return text

    def _in_url(self, url: str, place: Place) -> str:
        return url if _LOCAL_URL.fullmatch(url) else super()._in_url(url, place)

    def _conceal(self, place: Place, value: str, url: str = "", spot: str = "") -> str:
        if not value or value in self.given:
            return value
        # A framework may decode its key as it starts.
        start, padding = "base64:" * value.startswith("base64:"), value[len(value.rstrip("=")) :]
        # A short one could not be told from other text, nor from what the run has written.
        model = value[len(start) :].rstrip("=").ljust(DISTINCT, "x")
        stand_in = start + stand_in_for(model, ascii((self._seed, value))) + padding
        self.given.add(stand_in)
        return stand_in


class Key(NamedTuple):
    path: str
    name: str
    value: bytes
    is_kept: bool  # outside the run, as a `--secret` is


class _Noting(StandIns):
    def __init__(self) -> None:
        super().__init__("", (), ())
        self.names: dict[str, str] = {}

    def _conceal(self, place: Place, value: str, url: str = "", spot: str = "") -> str:
        if value not in self.given and not _PUBLIC.search(place[0]):
            self.names[value] = place[0]
        return super()._conceal(place, value, url, spot)


def keys_in(path: str, data: bytes, kept: Sequence[Kept] = ()) -> list[Key]:
    """The secrets of a `.env` file, but for those that may well be placeholders."""
    (noting := _Noting()).conceal(data)
    outside = [value for value, _ in kept_in(_decoded(data), kept)]
    names = dict.fromkeys(outside, "") | noting.names
    return [Key(path, names[v], _encoded(v), v in outside) for v in filter(_may_be_real, names)]


def _may_be_real(value: str) -> bool:
    digits, small, capitals = (sum(map(f, value)) for f in (str.isdigit, str.islower, str.isupper))
    is_mixed = bool(digits and small + capitals) or min(small, capitals) > len(value) / 3
    return is_mixed and len(value) >= _SHORTEST_KEY and "EXAMPLE" not in value


def _statements(text: str) -> Iterator[_Statement]:
    for found in _STATEMENT.finditer(text):
        if found["name"]:
            start, end = found.span("quoted" if found["quote"] else "bare")
            yield _Statement(found[0], found["name"], start - found.start(), end - found.start())
        else:
            yield _Statement(found[0])


def _decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
