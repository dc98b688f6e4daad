"""Finding the secrets in a file of settings, and putting a stand-in in the place of each.

A secret is known by its name, by where it stands, or by its looks. JSON and TOML are read as data,
and written anew if they hold one. Any other file is searched as text, and so is each of their
strings.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from sandbox.features.secrets.stand_ins import DISTINCT, KEY_PREFIX, is_subscriptions, stand_in_for
from sandbox.policy.profiles.provider_settings import table_in

Place = tuple[str, ...]  # the names that lead to a value

_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_SECRET_WORD = (
    r"\w*(token|secret|password|passwd|passphrase|(api|access|private|secret)key)s?|pass|pwd?|pat"
    r"|jwt|bearer|authorization|cookie|credentials?|creds"
)
_VAGUE_WORDS = {"key", "keys", "auth", "access", "refresh", "session", "sig", "signature"}
# The last word of a name that says something about a secret, and holds none.
_ABOUT = (
    r"ids?|name|user|username|url|uri|endpoint|host|path|file|dir|env|var|vars|type|mode|method"
    r"|mechanism|store|helper|command|model|version|region|header|limit|at|ms|ttl|scopes?"
    r"|sha|digest|ref|rev|commit|project|workspace|org|team"
)
_NO_SECRETS_NAME = r"(.* )?(env|public|project|space|cache) key|(.* )?(max|last) .*tokens|no .*"
_PASSED_ON = {"env", "environment", "set", "args", "command", "query_params", "queryparams"}
_SIGN_OF_A_NAME = re.compile(
    r"token|secret|pass|pat(?!h)|key|auth|pw|jwt|bearer|cookie|cred|access|refresh|session|sig"
)
_SIGN_OF_A_VALUE = re.compile(rf"://|Bearer|Basic |AKIA|eyJ|-u|echo |printf |{KEY_PREFIX.pattern}")
_PLAIN_HEADER = r"(?i)accept.*|content-.*|user-agent|.*-(beta|title|referer|version)"
_NO_VALUE = (
    r"(?i)(\w+ )?(\$[({].*|\$[A-Z_]\w*([/:$ \\].*)?|\{(env|file):.*|\{\{.*|<.*>|%\w+%)"
    r"|~?\.{0,2}/[\w.@ -]+/[\w./@ -]*|[\w./-]*\.(json|[jt]s|py|pem|env|ya?ml|toml|txt)"
    r"|true|false|none|null|yes|no|on|off|auto|(en|dis)abled|\d{1,5}|your[-_ ].*|\*+"
)
_TOKEN = r"[\w+/=.~-]"
_RANDOM_PART = r"(?<![a-zA-Z\d])(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{12,}"
_SERIAL = r"(?=.*[A-Z]{2})[A-Z\d]+(-[A-Z\d]{2,}){2,}"  # as a licence's key is written
_LEADS = ("", "export", "-")  # of a line that is one assignment
_LONG = 32  # so long a value cannot be guessed from its stand-in
_LONG_WORDS_SIZE, _MOST_SIGNS = 512, 48

# Most patterns here stay text, since few starts need them and compiling them takes time.
_LONG_WORD = rf"""(?<![^\s"'`])[^\s"'`]{{{_LONG_WORDS_SIZE},}}"""
_URL = r"""\b[a-z][a-z\d+.-]{1,20}://[^\s"'`<>]+"""
# People do not always escape the signs in a password.
_PARTS_OF_A_URL = r"(.*?://)(?:([^/?#]*|[\w.-]*:(?![\d${])[^@]*)@)?([^/?#]*)([^?#]*)(.*)"
_SCHEME = rf"\b((?:Bearer|Basic)(?: +|%20))({_TOKEN}{{8,}})"
_PRINTED = (
    rf"""\b((?:echo|printf) +(?:-n +|["']?%s(?:\\n)?["']? +)?["']?)({_TOKEN}{{8,}})(?=["']?\s*$)"""
)
# curl's account, and a database's as Go writes it.
_ACCOUNT = (
    r"""((?<![\w-])(?:-u|--user)[ =]["']?[\w.@-]+:|^[\w.-]+:(?=\S+@tcp\())"""
    r"""([^\s"'$/][^\s"']{7,}?)(?=@tcp\(|[\s"']|$)"""
)
_FLAG_IN_A_LIST = r"""(["']--([\w-]+)["'],\s*["'])([^"'\n-][^"'\n]*)"""
_YAML_LINE = r"""( *(?:- +)?)(?:([\w-]+):(?: +|(?=\s*$)))?["']?([^\s"'#]*)["']?\s*(?:#.*)?"""
_ASSIGNMENT = (
    r"""(?<![\w-])(-{0,2}[A-Za-z][\w-]{0,80})(?=(:[-=]|["']?[ \t]*[=:][ \t]*|[ \t]+)"""
    r"""(?:"((?:[^"\n\\]|\\.)*)"|'([^'\n]*)'|((?:(?:Bearer|Basic|[Tt]oken) +)?[^\s"'`]+)))"""
)
_WELL_KNOWN = (
    rf"(?<![\w-])(?:(?!at-)(?:{KEY_PREFIX.pattern})(?=[\w-]*[A-Z\d][\w-]*[A-Z\d])[\w-]{{16,}}"
    r"|AKIA[A-Z\d]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
)
_PRIVATE_KEY = r"(?s)(?<=PRIVATE KEY-----).{32,}?(?=-----END)"
_KEY_LIST = r"""(?m)^["']?api-key["']?[ \t]*:.*(\n[ \t#\]-].*|\n(?=\n))*"""  # aider's
# It may be followed by what marks a backup or a variant, as in a.json~ and .env.production.
_FORMAT = re.compile(r".*\.(env|ya?ml|json|toml|ini|conf|cfg|md|sh|py|[cm]?js|ts)[c5]?\b[^/]*$")
_NO_SETTINGS = ("", "md", "sh", "py", "js", "cjs", "mjs", "ts")  # `token = other` is no secret here
_SERVERS = re.compile(r"(?i)(mcp|lsp)(_?servers)?$|servers$")


class Found(NamedTuple):
    source: str  # the file
    place: Place
    value: str
    stand_in: str
    url: str = ""  # where the settings say that it is sent
    spot: str = ""  # where in a request to that URL, as in `Secret`

    @property
    def name(self) -> str:
        return as_variable(self.place[-1])

    def __repr__(self) -> str:
        return f"Found({self.source!r}, {self.place!r})"


class Concealer:
    """Of the files of one private home."""

    def __init__(self, seed: str, is_wanted: Callable[[Place], bool]) -> None:
        """The same `seed` gives the same stand-ins, which runs that share a home need."""
        self.found: list[Found] = []
        self.urls: dict[Place, str] = {}  # all that the files name
        self.has_left_out_a_token = False  # of a Claude subscription
        self._seed, self._is_wanted = seed, is_wanted
        self._source = ""
        self._stand_ins: dict[str, str] = {}  # by value
        # By a file's name, the setting that takes its key from that file, and the URL beside it.
        self._referrers: dict[str, tuple[Place, str]] = {}

    def table(self, source: str, table: object, chosen: Mapping[Place, str]) -> object:
        """A file's data. `chosen` has the stand-ins for certain places."""
        self._source, self._chosen = source, chosen
        return self._walk(table, (), "")

    def text(self, source: str, text: str) -> str:
        self._source = source
        kind, word = format_of(source), text.strip()
        is_referred_to = os.path.basename(source) in self._referrers
        if not kind and (_is_token(word) or (is_referred_to and _is_odd(word) and " " not in word)):
            return text.replace(word, self._unnamed(word, (), ""))
        if "--" in text:
            text = re.sub(_FLAG_IN_A_LIST, self._after_flag, text)
        if is_yaml := kind in ("yml", "yaml"):
            text = re.sub(_KEY_LIST, self._in_key_list, text)
        lines = self._without_private_keys(text, ()).split("\n")
        lines = list(self._in_yaml(lines)) if is_yaml else lines
        return "\n".join(self._in_text(line, (), "", kind not in _NO_SETTINGS) for line in lines)

    def wherever(self, source: str, data: bytes, known: Mapping[str, str]) -> bytes:
        """Without the `known` variables' values, or any that has been found in another place."""
        self._source = source
        for name, value in known.items():
            if os.fsencode(value) in data and value not in self._stand_ins:
                self._note((name,), value)
        for value in sorted(self._stand_ins, key=len, reverse=True):
            if len(value) >= DISTINCT or value in known.values():
                data = data.replace(_encoded(value), _encoded(self._stand_ins[value]))
        return data

    def _walk(self, value: Any, place: Place, url: str) -> Any:
        if isinstance(value, str):
            return self._chosen.get(place) or self._leaf(value, place, url)
        if isinstance(value, list):
            return list(self._items(value, place, url))
        if not isinstance(value, dict):
            return value
        url = (place and _url_in(value)) or (url if place[2:] else "")
        kept = {k: v for k, v in value.items() if not is_subscriptions(k, v)}
        self.has_left_out_a_token |= len(kept) < len(value)
        return {key: self._walk(each, (*place, key), url) for key, each in kept.items()}

    def _items(self, items: list[Any], place: Place, url: str) -> Iterator[Any]:
        """In a command's arguments, a flag names the word after it."""
        for before, item in zip([None, *items], items, strict=False):
            is_named = isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before)
            if before in ("-u", "--user") and isinstance(item, str):
                yield self._leaf(f"-u {item}", (*place, "user"), url).removeprefix("-u ")
            elif is_named and isinstance(item, str) and not item.startswith("-"):
                yield self._leaf(item, (*place, before.lstrip("-")), url)
            else:
                yield self._walk(item, place, url)

    def _leaf(self, value: str, place: Place, url: str) -> str:
        if not place or _is_web(value):
            self.urls[place] = value
        elif any(map(_may_name_a_secret, place[-2:])) and _is_secret(place, value):
            is_header = len(place) > 1 and place[-2].lower().endswith("headers")
            return self._whole(place, value, url, f"{place[-1].lower()}:" * is_header)
        elif place[-1].lower().startswith("apikey") and "/" in value:
            self._referrers[os.path.basename(value.rstrip("}\"' "))] = place, url
        is_settings = any(map(_is_passed_on, place))
        return self._in_text(self._without_private_keys(value, place), place, url, is_settings)

    def _whole(self, place: Place, value: str, url: str, spot: str = "") -> str:
        """A value that is all secret, but for a word such as Bearer."""
        scheme = re.match(r"(?i)\s*((bearer|basic|token|api-?key) +)?", value)
        start = scheme[0] if scheme else ""
        return start + self._conceal(place, value[len(start) :].rstrip(), url, spot)

    def _conceal(self, place: Place, value: str, url: str = "", spot: str = "") -> str:
        if is_subscriptions(place[-1], value):
            self.has_left_out_a_token = True
            return ""
        if not value or value in self._stand_ins.values() or not self._is_wanted(place):
            return value
        return self._note(place, value, url, spot)

    def _note(self, place: Place, value: str, url: str = "", spot: str = "") -> str:
        if value not in self._stand_ins:
            earlier = sum(each.place == place for each in self.found)
            own = value if len(value) >= _LONG else (self._source, place, earlier)
            self._stand_ins[value] = stand_in_for(value, ascii((self._seed, own)))
        self.found.append(Found(self._source, place, value, self._stand_ins[value], url, spot))
        return self._stand_ins[value]

    def _in_text(self, text: str, place: Place, url: str, is_settings: bool) -> str:
        if len(text) < 8 or not (is_settings or _has_a_sign(text)):
            return text

        def after_lead(pattern: str, is_secret: Callable[[str], object]) -> str:
            def conceal(it: re.Match[str]) -> str:
                return it[1] + self._unnamed(it[2], place, url) if is_secret(it[2]) else it[0]

            return re.sub(pattern, conceal, text)

        # The rest of a word is searched anew at each sign, so one with very many goes whole.
        words = re.findall(_LONG_WORD, text) if len(text) >= _LONG_WORDS_SIZE else ()
        if word := next((w for w in words if w.count("=") + w.count(":") > _MOST_SIGNS), None):
            others = (self._in_text(each, place, url, is_settings) for each in text.split(word))
            return self._unnamed(word, place, url).join(others)
        if "://" in text:
            text = re.sub(_URL, lambda found: self._in_url(found[0], place), text)
        if "=" in text or ":" in text or "--" in text:
            text = self._in_assignments(text, place, url, is_settings)
        if "Bearer" in text or "Basic " in text:
            text = after_lead(_SCHEME, _is_odd)
        if "-u" in text or "@tcp(" in text:
            text = after_lead(_ACCOUNT, bool)
        if "echo " in text or "printf " in text:
            name = place[-1] if place else os.path.basename(self._source)
            if name in self._referrers or _SIGN_OF_A_NAME.search(name.lower()):
                text = after_lead(_PRINTED, lambda word: _is_odd(word) or _is_token(word))
        return re.sub(_WELL_KNOWN, lambda found: self._unnamed(found[0], place, url), text)

    def _unnamed(self, value: str, place: Place, url: str) -> str:
        if not place:
            place, url = self._referrers.get(os.path.basename(self._source), (("token",), url))
        return self._conceal(place, value, url)

    def _after_flag(self, found: re.Match[str]) -> str:
        is_secret = _is_odd(found[3]) and _is_secret((found[2],), found[3])
        return found[1] + self._whole((found[2],), found[3], "") if is_secret else found[0]

    def _in_yaml(self, lines: list[str]) -> Iterator[str]:
        """The words that only an earlier line shows to be secret."""
        above, depth = "", 0
        for line in lines:
            found = re.fullmatch(_YAML_LINE, line)
            lead, name, word = found.groups("") if found else ("", "", "")
            if name and re.fullmatch(r"([|>][+-]?)?", word):
                above, depth = name, len(lead)
            elif found and word and len(lead) > depth and above:
                place = (above, name) if name else (above,)
                if (_is_passed_on(above) or not name) and _is_secret(place, word):
                    start, end = found.span(3)
                    yield line[:start] + self._whole(place, word, "") + line[end:]
                    continue
            elif name:
                above = ""
            yield line

    def _without_private_keys(self, text: str, place: Place) -> str:
        if "PRIVATE KEY-----" not in text:
            return text
        head, end, rest = text.rpartition("-----END")  # past it each search would fail, slowly
        keys = re.sub(_PRIVATE_KEY, lambda it: self._conceal((*place, "key"), it[0]), head + end)
        return keys + rest

    def _in_assignments(self, text: str, place: Place, url: str, is_settings: bool) -> str:
        """`NAME=VALUE`, `name: value` and `--name value`."""
        pieces: list[str] = []
        done = 0
        for found in re.finditer(_ASSIGNMENT, text):
            name, sign, group = found[1].lstrip("-"), found[2], found.lastindex or 0
            if found.start() < done or not (sign.strip() or found[1].startswith("--")):
                continue
            value, is_bare = found[group], group == 5
            is_a_flag = found[1].startswith("--") and value.startswith("-")
            is_expanded = text.endswith("${", 0, found.start()) and value.startswith(("?", "+"))
            if is_bare and (is_a_flag or is_expanded):
                continue
            if _is_web(value):
                self.urls[(*place, name)] = value
                continue
            if is_bare:
                is_whole_line = (
                    is_settings and not place and text[: found.start()].strip() in _LEADS
                )
                value = _bare_value(text[found.start(group) :], value, is_whole_line)
            if any(stand_in in value for stand_in in self._stand_ins.values() if len(stand_in) > 7):
                continue
            if is_settings:
                is_header = place and re.search(r"(?i)headers?$|^H$", place[-1])
                is_secret = _is_secret(("headers" if is_header else "env", name), value)
            else:
                is_code = is_bare and self._source.endswith((".py", "js", ".ts"))
                is_secret = not is_code and _is_odd(value) and _is_secret((name,), value)
            if is_secret or is_subscriptions(name, value):
                spot = f"{name.lower()}:" * bool(place and ":" in sign)
                pieces += (
                    text[done : found.start(group)],
                    self._whole((*place, name), value, url, spot),
                )
                done = found.start(group) + len(value)
        return "".join(pieces) + text[done:]

    def _in_key_list(self, found: re.Match[str]) -> str:
        def conceal(item: re.Match[str]) -> str:
            return f"{item[1]}={self._conceal((f'{item[1]}_API_KEY',), item[2])}"

        return re.sub(r"""([\w-]+)=([^\s,"'\]]+)""", conceal, found[0])

    def _in_url(self, url: str, place: Place) -> str:
        parts = re.fullmatch(_PARTS_OF_A_URL, url)
        assert parts
        scheme, account, host, path, query = parts.groups("")
        origin = scheme + host

        def conceal(name: str, value: str, spot: str = "") -> str:
            is_reference = re.fullmatch(_NO_VALUE, value) and not value.isdigit()
            return value if is_reference else self._conceal((*place, name), value, origin, spot)

        def in_query(found: re.Match[str]) -> str:
            if not _is_secret(("query_params", found[1]) if place else (found[1],), found[2]):
                return found[0]
            return f"{found[1]}={conceal(found[1], found[2], f'{found[1]}=')}"

        user, colon, password = account.partition(":")
        if _looks_random(user) or KEY_PREFIX.match(user) or (len(user) >= 16 and not password):
            user = conceal("token", user)
        account = user + colon + conceal("password", password)
        if is_for_a_server(place) or re.search("(?i)hook|dsn", "".join(place)):
            segments = path.split("/")
            for index, segment in enumerate(segments):
                if _looks_random(segment) and not re.match(r"[\da-f]{40}\.", segment):  # a commit
                    segments[index] = conceal("token", segment, "/".join(segments[:index]) + "/")
            path = "/".join(segments)
        query = re.sub(r"(?<=[?&;#])([\w.-]+)=([^&;#)]+)", in_query, query)
        return f"{scheme}{account}{'@' * bool(account)}{host}{path}{query}"


def format_of(path: str) -> str:
    """Such as json, env or sh. Empty if its name does not tell."""
    found = _FORMAT.match(os.path.basename(path).lower())
    return found[1] if found else ""


def parsed(source: str, text: str) -> object:
    """None unless it is well-formed JSON or TOML."""
    kind = format_of(source)
    try:
        return table_in(f".{kind}", text) if kind in ("json", "toml") else None
    except (ValueError, RecursionError):
        return None


def is_for_a_server(place: Place) -> bool:
    """Whether it is in the settings of an MCP server or a language server."""
    return any(map(_SERVERS.match, place))


def server_at(place: Place) -> str:
    """The name of that server, or an empty string."""
    return next((name for key, name in pairwise(place[:-1]) if _SERVERS.match(key)), "")


def as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name[:60], flags=re.ASCII).upper()


def is_secret_by_name(variable: str, value: str) -> bool:
    """Whether its name says so. A value that merely looks random does not count."""
    return _is_secret(("env", variable), value, goes_by_looks=False)


def _is_secret(place: Place, value: str, goes_by_looks: bool = True) -> bool:
    value = value.strip()
    if not value or (re.fullmatch(_NO_VALUE, value) and not _looks_random(value.replace("/", ""))):
        return False
    if re.search(r"^[\w+.:-]+://|\s\w+://|^\$[{(]|^[/~$].*\.\w{2,5}$|^~/", value):
        return False  # a URL is searched part by part
    name, above = place[-1], place[-2] if len(place) > 1 else ""
    is_word = len(value) >= 8 and " " not in value
    words = _words(name)
    is_a_count = value.isdigit() and bool(re.search("(?i)tokens|token.*(budget|count|size)", name))
    is_a_keystroke = words == ["key"] and not _is_passed_on(above) and re.fullmatch("[a-z]+", value)
    is_the_folder = name == "PWD" and value.startswith("/")
    if is_a_count or is_a_keystroke or is_the_folder:
        return False
    if re.fullmatch(_NO_SECRETS_NAME, " ".join(words)) and not KEY_PREFIX.match(value):
        return False
    if words and re.fullmatch(_SECRET_WORD, words[-1]):
        return True
    if words and words[-1] in _VAGUE_WORDS and words[-2:-1] in (["api"], ["private"], ["secret"]):
        return True
    if words and re.fullmatch(_ABOUT, words[-1]) and ":" not in name:
        return False
    if "://" in value:
        return False
    if (
        words
        and words[-1] in _VAGUE_WORDS
        and is_word
        and not re.search(r"(ctrl|shift|alt)\+", value)
    ):
        return _is_passed_on(above) or words[-1] == "key" or _is_odd(value)
    if (outer := _words(above)) and re.fullmatch("tokens|secrets|credentials|keys", outer[-1]):
        return is_word
    if not any(map(_is_passed_on, place[-2:])) or above.lower().startswith("env_"):
        return False
    if above.lower().endswith("headers"):
        is_long = len(value) >= 16 or _is_odd(value)
        return is_long and not re.fullmatch(_PLAIN_HEADER, name) and "$" not in value
    is_named = any(re.fullmatch(_SECRET_WORD, word) or word == "key" for word in words)
    return (is_named and is_word) or (goes_by_looks and _is_token(value))


@lru_cache(1024)
def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(_WORD, name)]


def _bare_value(rest: str, word: str, is_whole_line: bool) -> str:
    """One without quotes, at the start of `rest`. What closes a list around it is no part of it."""
    if word.startswith(("[", "|", ">")):  # in YAML, a list or a block begins
        return ""
    return re.split(r"\s#", rest)[0].strip() if is_whole_line else word.rstrip(",;)]}")


def _is_passed_on(name: str) -> bool:
    """Whether what is beneath that name goes to a program or a server as it is."""
    name = name.lower()
    return name.endswith("headers") or name in _PASSED_ON


def _may_name_a_secret(name: str) -> bool:
    return _is_passed_on(name) or bool(_SIGN_OF_A_NAME.search(name.lower()))


def _has_a_sign(text: str) -> bool:
    """Of a secret. Most text has none, and is spared the slow searches."""
    return bool(_SIGN_OF_A_VALUE.search(text)) or (
        ("=" in text or ":" in text or "--" in text) and bool(_SIGN_OF_A_NAME.search(text.lower()))
    )


def _is_token(value: str) -> bool:
    """By its looks alone."""
    known = KEY_PREFIX.match(value)
    is_known = known and known[0] not in ("at-", "npm_", "pypi-") and " " not in value
    return bool(is_known and _is_odd(value)) or _looks_random(value)


def _looks_random(value: str) -> bool:
    if len(value) >= 11 and re.fullmatch(_SERIAL, value):
        return True
    is_token = len(value) >= 16 and re.fullmatch(f"{_TOKEN}+", value) and value[0] not in "-."
    is_path = value.startswith(("/", "~")) and (value.count("/") > 3 or os.path.lexists(value))
    return bool(is_token and not is_path and re.search(_RANDOM_PART, value))


def _is_odd(value: str) -> bool:
    """Whether it could be a token, and is neither a word nor a name in a program."""
    last = value.rpartition(" ")[2]
    return bool(re.fullmatch(f"{_TOKEN}{{8,}}", last) and re.search(r"\d|-.*-", last))


def _is_web(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("https://", "http://"))


def _url_in(table: Mapping[str, Any]) -> str:
    """The address of the server that this part of the settings describes."""
    for key, value in table.items():
        if _is_web(value) and re.fullmatch(r"(?i)(http|server|base|api)?_?url|endpoint", key):
            return str(value)
    for key in ("args", "command"):  # a bridge to a remote server
        if isinstance(table.get(key), list) and (urls := list(filter(_is_web, table[key]))):
            return str(urls[0])
    return ""


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
