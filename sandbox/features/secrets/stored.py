"""The hosts at which the stand-ins in an agent's files work.

A file opens no host. A secret is bound to its own only if the policy allows that already.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from sandbox.core.plan import Home
from sandbox.features.secrets.concealing import Found, as_variable, is_for_a_server, server_at
from sandbox.features.secrets.copies import Copies
from sandbox.features.secrets.stand_ins import is_usable
from sandbox.policy.options import Policy
from sandbox.policy.profiles import keys
from sandbox.policy.secrets import STORED, RequestRule, Secret, SecretRule, inspected_hosts
from sandbox.text import printable
from sandbox_platform.posix import hostrules
from sandbox_platform.posix.pathrules import is_within, listed

# Where a token goes that the settings give to a program without an address, by how it or its name
# starts.
_SERVICES = {
    "gh[pousr]_|github_pat_|(GITHUB|GH)_": "https://api.github.com",
    "glpat-|GITLAB_": "https://gitlab.com",
    "xox[a-z]-|SLACK_": "https://slack.com",
    "[sr]k_(live|test)_|STRIPE_": "https://api.stripe.com",
    "hf_|HF_": "https://huggingface.co",
    "ntn_|NOTION_": "https://api.notion.com",
    "lin_api_|LINEAR_": "https://api.linear.app",
    "BRAVE_": "https://api.search.brave.com",
}

Key = dict[str, Any]  # a profile's section


class Stored:
    """The secrets in the files that a private home gets.

    Make it, then have `keys.keep_outside` bind its `variables`, and then call `finish`.
    """

    def __init__(
        self,
        home: Home,
        policy: Policy,
        stack: Mapping[str, dict[str, Any]],
        locate: Callable[[str], str],
        environ: Mapping[str, str],
    ) -> None:
        described = [key for each in stack.values() for key in each.get("key", ())]
        self._providers = {keys.host_of(url) for key in described for url in key.get("url", ())}
        self._home, self._sections = home, described if policy.keys == "outside" else []
        settings = (
            it for each in stack.values() for it in each.get("home", {}).get("settings", ())
        )
        self._folders = {
            it
            for text in settings
            if "*." not in os.path.basename(text)
            for it in _matches(locate(text))
        }
        self._named = {SecretRule.parse(rule).name for rule in policy.secret}
        names = (*self._named, *(name for key in self._sections for name in key["names"]))
        known = {name: value for name in names if is_usable(value := environ.get(name, "").strip())}
        oauth = [section for each in stack.values() for section in each.get("oauth", ())]
        self._copies = copies = Copies(home, policy, oauth, locate, known)
        is_keyless = not known and all(each.name != "GEMINI_API_KEY" for each in copies.found)
        if "gemini" in stack and self._sections and is_keyless:
            copies.add_geminis_key(policy)
        self._allowed = hostrules.Rules(list(policy.allow_host))
        self._runs = keys.run_environment(policy, environ)
        self._rules: list[str] = []
        self._requests: list[str] = []
        self._rest: list[tuple[Found, str]] = []  # each with its variable's name
        self._unbound: list[tuple[Found, str]] = []  # each with its host, if that is known
        self.variables: dict[str, str] = {}  # the keys that serve as exported ones do
        self.secrets: list[Secret] = []
        self.notices: list[str] = []
        if copies.has_left_out_a_token:
            self.notices.append(
                "the agent's settings hold a Claude subscription's token, which is left out"
            )
        for secret, section in copies.logins:
            self._bind_login(secret, section)
        for found in copies.found:
            self._sort(found, environ)
        self.has_an_account = bool(self._rules)  # at a provider, apart from `variables`

    def finish(self, policy: Policy, asked: Policy) -> tuple[Policy, Home]:
        """With the rules for all that is no variable, and with the contents of the copies."""
        given = list(map(SecretRule.parse, policy.secret))
        inspected = inspected_hosts(policy.secret, policy.allow_request)
        reached = hostrules.Rules([*policy.allow_host, *inspected])
        # An agent's own sign-in may go to a provider that is not inspected, and must not be.
        unread = self._providers.difference(inspected)
        for found, name in self._rest:
            is_named = name in self._named or not found.url
            if hosts := [rule.host for rule in given if rule.name == name and is_named]:
                self._bind(found, hosts)
                continue
            url = _base(self._own_url(found))
            if not url or not _covers(reached, url.host) or url.host in unread:
                self._unbound.append((found, url.host if url else ""))
                continue
            is_for_models = "provider" in found.place[0].lower() or found.place[1:] == ("key",)
            self._bind(found, [url.host], is_strict=is_for_models)
            if is_for_models and url.host not in map(_host_of_rule, asked.allow_request):
                self._requests += _rules_for(keys.ANY_MODEL, url)
        self._tell_of_the_unbound()
        # A file that can be executed is also shown at its own path, by which a hook may name it.
        hidden = self._hidden(asked)
        shut = set(map(os.path.realpath, (*self._copies.changed, *hidden)))
        read = [p for p in policy.read if p in asked.read or os.path.realpath(p) not in shut]
        changed = {
            "hide": [*policy.hide, *hidden] or None,
            "read": read or None,
            "secret": [*policy.secret, *self._rules] or None,
            "allow_request": list(dict.fromkeys((*policy.allow_request, *self._requests))) or None,
        }
        copies = self._copies
        home = self._home._replace(contents=copies.contents, withholds=copies.has_read_a_secret)
        return Policy(**policy.given | changed), home

    def _hidden(self, asked: Policy) -> list[str]:
        """The files with a secret to which the home would link, unless the user opens them."""
        opened = [*asked.read, *asked.write]
        linked = self._folders.intersection(map(os.path.dirname, self._home.links.values()))
        found = self._copies.linked_with_secrets(sorted(linked))
        if hidden := [path for path in found if not any(is_within(path, it) for it in opened)]:
            self.notices.append(
                printable(
                    f"the run cannot see {listed(hidden)}, as there is a key or a token there; "
                    "to let it, add --read with that path"
                )
            )
        return hidden

    def _bind_login(self, secret: Secret, section: dict[str, Any]) -> None:
        api, renewal = map(keys.BaseUrl.parse, (section["url"], section["refresh-url"]))
        if not all(_covers(self._allowed, url.host) for url in (api, renewal)):
            self.notices.append(
                f"the login in {printable(secret.login['file'])} is left out, since it works only "
                f"through the gateway, at {api.host} and {renewal.host}; allow those hosts, "
                "without --net host"
            )
            return
        login = secret.login | {"host": renewal.host, "path": renewal.path}
        self.secrets.append(secret._replace(login=login))
        self._rules += dict.fromkeys(f"{secret.name}@{url.host}" for url in (api, renewal))
        self._requests += [*keys.rules_for(section, [api]), f"POST {renewal.host}{renewal.path}"]

    def _sort(self, found: Found, environ: Mapping[str, str]) -> None:
        """Into the keys of the agent's usual providers, those of others, and the rest."""
        if not is_usable(found.value):
            self._unbound.append((found, ""))
            return
        key, name = self._section_of(found)
        if key and name not in self._named:
            variable = keys.url_variable(key, self._runs)
            usual = [self._runs[variable]] if variable else key.get("url", ())
            own = self._url_beside(found, key)
            url = _base(own)
            hosts = {each.host for each in map(_base, usual) if each}
            if not (url.host in hosts if url else hosts and not own):
                if url and _covers(self._allowed, url.host):
                    self._bind(found, [url.host])
                    self._requests += _rules_for(key, url)
                else:
                    self._unbound.append((found, url.host if url else ""))
                return
        if (key or name in self._named) and not {**environ, **self.variables}.get(name, "").strip():
            self.variables[name] = found.value
            # Of several accounts, the agent's own files choose.
            rivals = (each for each in self._copies.found if each.value != found.value)
            is_alone = all(self._section_of(each)[1] != name for each in rivals)
            spots = (found.spot,) if found.spot else ()
            self.secrets.append(Secret(name, found.value, found.stand_in, is_alone, spots=spots))
        else:
            self._rest.append((found._replace(url="") if key else found, name))

    def _section_of(self, found: Found) -> tuple[Key | None, str]:
        """That of the agent's key, if it is one, and its variable's name."""
        if not is_for_a_server(found.place):
            for key in self._sections:
                if found.name in key["names"]:
                    return key, found.name
                if any(fnmatchcase(".".join(found.place), each) for each in key.get("stored", ())):
                    return key, key["names"][0]
        return None, found.name

    def _url_beside(self, found: Found, key: Key) -> str:
        """The base URL that the user's own files give for one of the agent's keys."""
        urls = self._copies.urls.items()
        named = {as_variable(p[-1]): url for p, url in urls if p and not is_for_a_server(p)}
        return (
            found.url or self._providers_url(found) or named.get(keys.url_variable(key, named), "")
        )

    def _providers_url(self, found: Found) -> str:
        """opencode keeps a provider's key in one file, and its URL in another."""
        place = ("provider", found.place[0], "options", "baseURL")
        return self._copies.urls.get(place, "") if found.place[1:] == ("key",) else ""

    def _own_url(self, found: Found) -> str:
        if url := found.url or self._providers_url(found):
            return url
        service = found.name.partition("_")[0] + "_"
        for place, url in self._copies.urls.items():  # as JIRA_URL is for JIRA_TOKEN
            if place and place[:-1] == found.place[:-1] and place[-1].startswith(service):
                return url
        if is_for_a_server(found.place) or found.place[0] == "env" or len(found.place) == 1:
            for start, url in _SERVICES.items():
                if re.match(start, found.value) or re.match(start, found.name):
                    return url
        return ""

    def _bind(self, found: Found, hosts: Iterable[str], is_strict: bool = True) -> None:
        name = first = STORED + found.name
        while name in (each.name for each in self.secrets):
            name = f"{first}_{len(self.secrets)}"
        spots = (found.spot,) if found.spot else ()
        self.secrets.append(Secret(name, found.value, found.stand_in, False, is_strict, spots))
        self._rules += (f"{name}@{host}" for host in hosts)

    def _tell_of_the_unbound(self) -> None:
        bound = {each.value for each in self.secrets}
        unbound = [(found, host) for found, host in self._unbound if found.value not in bound]
        if not unbound:
            return
        files = list(dict.fromkeys(found.source for found, _ in unbound))
        ways = dict.fromkeys(_how_to_bind(found, host) for found, host in unbound)
        self.notices.append(
            printable(
                f"the run cannot use some tokens from {listed(files)}, as it gets only "
                f"stand-ins; {'; '.join(ways)}"
            )
        )


def _how_to_bind(found: Found, host: str) -> str:
    owner = f" of the server {server}" if (server := server_at(found.place)) else ""
    flag = f"--allow-host {host}" if host else f"--secret {found.name}@HOST"
    return f"for {found.name}{owner}, add {flag}"


def _matches(path: str) -> list[str]:
    folder, pattern = os.path.split(path)
    names = glob.glob(pattern, root_dir=folder) if "*" in pattern else [pattern]
    return [os.path.join(folder, name) for name in names]


def _base(url: str) -> keys.BaseUrl | None:
    """None unless a secret can be sent there."""
    with suppress(ValueError):
        return keys.BaseUrl.parse(re.sub(r"(?<=://)[^/?#]*@|#.*", "", url))
    return None


def _rules_for(key: Key, url: keys.BaseUrl) -> list[str]:
    try:
        return keys.rules_for(key, [url])
    except ValueError:  # a rule cannot spell its path, and with no rule the host would be open
        return keys.rules_for(key, [url._replace(path="")])


def _host_of_rule(rule: str) -> str:
    return RequestRule.parse(rule).host


def _covers(rules: hostrules.Rules, host: str) -> bool:
    name, port = hostrules.split(host)
    return rules.allows(name, port or hostrules.DEFAULT_PORT)
