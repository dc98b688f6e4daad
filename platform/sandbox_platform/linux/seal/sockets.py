"""Shutting services' sockets without mounts: by Landlock from Linux 7.1, else by the broker."""

from __future__ import annotations

import os

from sandbox_platform.contract import Layer, Request, Unavailable
from sandbox_platform.linux.seal import host_services, temporary
from sandbox_platform.linux.seal.account import Account
from sandbox_platform.linux.seal.grants import grant
from sandbox_platform.linux.sys import landlock
from sandbox_platform.posix.pathrules import HIDE, WRITE, FileRules, PathRule, is_within

_FOLDER_VARIABLES = {"tmux": b"TMUX_TMPDIR", "screen": b"SCREENDIR"}


class Sockets:
    def __init__(self, request: Request, account: Account, files: FileRules, version: int) -> None:
        self._request = request
        self._account = account
        self._files = files
        self._version = version
        self._ways = ways = host_services.HostServices(request, account)
        self._allowed = {rule.path for rule in ways.allowed}
        self._services = ways.sockets()
        if version < landlock.WITH_SCOPES:
            self._services |= dict.fromkeys(ways.abstract_sockets(), "an abstract socket")
        self._identities = {_identity(path) for path in self._services} - {None}
        self._own_folders: dict[str, str] = {}
        for rule in ways.places.rules:
            service = ways.services.get(rule.path)
            if (
                service in host_services.STARTED_ON_DEMAND
                and service not in self._services.values()
            ):
                rule.access = WRITE  # no server is there, so one that appears is the run's own
        if request.state_folder:
            ways.places.add(PathRule(f"{request.state_folder}/open", HIDE))

    def is_shut(self, path: str, identity: tuple[int, int] | None = None) -> bool:
        """`identity`, its device and inode, gives away a socket that the run has renamed."""
        if path.startswith("@"):
            return self._version >= landlock.WITH_SCOPES or path in self._services
        if path in self._allowed:
            return False
        if HIDE in (self._ways.places.access(path), self._files.access(path)):
            return True
        if self._request.write and is_within(path, "/tmp") and not self._files.rule_for(path):
            return True  # as a private /tmp would have it
        return (identity or _identity(path)) in self._identities

    def layers(self, seal: Layer) -> list[Layer]:
        """The broker, if it is needed. What stays open is added to `seal`."""
        seal.open_ways += self._ways.opened()
        by_landlock = self._version >= landlock.WITH_CONNECT
        has_work = self._services or self._request.confines_files
        layers = []
        if self._request.confines_network or (has_work and not by_landlock):
            from sandbox_platform.linux.net import broker_layer

            try:
                layers.append(broker_layer(self._request, self.is_shut))
            except Unavailable as error:
                if self._request.confines_network or error.is_passing:
                    raise
                seal.passed_over.append(error.as_entry("sockets", "broker"))
        if layers or by_landlock:
            self._plan_multiplexers()
        else:
            self._admit(seal)
        return layers

    def grant(self, ruleset: landlock.Ruleset) -> None:
        """The run's own sockets need no grant.

        Outside /run each socket gets its own, since a file cannot be moved into a folder that
        has a right which its old folder lacks.
        """
        hidden = [rule for rule in self._files.rules if rule.access == HIDE]
        places = FileRules(WRITE, [*self._ways.places.rules, *hidden])
        for rule in places.rules:
            if rule.access != HIDE and self._files.access(rule.path) == HIDE:
                places.add(PathRule(rule.path, HIDE))
        grant(ruleset, landlock.CONNECT, places, (WRITE,), top="/run")
        named = {self._request.environ.get("SSH_AUTH_SOCK", ""), *self._allowed}
        for name in host_services.bound_sockets() | named:
            if name in named or (name.startswith("/") and not name.startswith("/run/")):
                path = os.path.realpath(name)
                if host_services.is_socket(path) and not self.is_shut(path):
                    ruleset.grant(path, landlock.CONNECT)

    def redirect_multiplexers(self, environ: dict[bytes, bytes]) -> None:
        for service, folder in self._own_folders.items():
            environ[_FOLDER_VARIABLES[service]] = os.fsencode(folder)
            environ.pop(b"TMUX" if service == "tmux" else b"STY", None)

    def _plan_multiplexers(self) -> None:
        """Where the host's server has the usual socket, the run's own needs another folder."""
        for service in host_services.MULTIPLEXERS:
            places = [place for place, each in self._ways.services.items() if each == service]
            opened = any(is_within(path, place) for path in self._allowed for place in places)
            is_confined = self._request.write and host_services.is_installed(service)
            if not opened and (service in self._services.values() or is_confined):
                folder = temporary.make(self._request, self._account)
                self._own_folders[service] = folder

    def _admit(self, seal: Layer) -> None:
        services = sorted(set(self._services.values()))
        for service in services:
            paths = sorted(path for path, each in self._services.items() if each == service)
            seal.open_ways.append(f"{service}: {', '.join(paths)}")
        if services:
            seal.notices.append(
                f'"clean" does not cover work started through {", ".join(services)}'
            )
        hidden = [rule.path for rule in self._files.rules if rule.access == HIDE]
        names = host_services.bound_sockets() | set(filter(host_services.is_socket, hidden))
        if any(name.startswith("/") and self._files.access(name) == HIDE for name in names):
            seal.notices.append("before Linux 7.1, Landlock cannot hide a socket")
        if self._request.state_folder and self._account.uid == os.geteuid():
            seal.open_ways.append(f"the control sockets in {self._request.state_folder}")


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino
