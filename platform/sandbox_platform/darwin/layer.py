"""The seal, the file rules and the network rules of a run on macOS, as one Seatbelt profile."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from sandbox_platform.contract import (
    COPIES_FOLDER,
    Environ,
    FileRule,
    Handover,
    Layer,
    Request,
    Step,
    Unavailable,
)
from sandbox_platform.contract.gateway import PROXY_ROUTE, PROXY_USER
from sandbox_platform.darwin import places, probe
from sandbox_platform.darwin.mark import MayLookUp, carries_mark
from sandbox_platform.darwin.profile import RESOLVER_SOCKET, Profile
from sandbox_platform.posix import hostrules, installation, pathrules, variables
from sandbox_platform.posix.pathrules import HIDE, WRITE, FileRules, PathRule

if TYPE_CHECKING:
    from sandbox_platform.scan import SessionBackend

_LOOPBACK = "127.0.0.1"
_DEVICES = ("/dev/null", "/dev/zero", "/dev/tty", "/dev/ptmx", "/dev/fd")


def _loopback_ports(rules: tuple[str, ...]) -> set[int]:
    return hostrules.Rules(rules).ports(hostrules.LOCALHOST)


class Seatbelt(NamedTuple):
    """What only a Mac can do."""

    enter: Callable[[str, Mapping[str, str]], None]
    may_look_up: MayLookUp
    kernel_path: Callable[[str], str]  # of an existing file or folder, as the kernel spells it


class SeatbeltLayer(Layer):
    def __init__(self, request: Request, backend: SessionBackend, seatbelt: Seatbelt) -> None:
        super().__init__()
        self._request = request
        self._backend = backend
        self._seatbelt = seatbelt
        self._listener: socket.socket | None = None
        # Loopback is every local user's, and the proxy spends this user's secrets.
        self._password = os.urandom(16).hex()
        self.command_steps: list[Step] = []
        self.profile = Profile(request.run_id)
        self.enforcement["seal"] = "Seatbelt"
        self.open_ways += ["Mach and XPC services", *request.allow_socket]
        with ExitStack() as undo:
            undo.callback(self.release)
            if request.secret or request.is_world:
                self.profile.hide_others_variables()
            if request.confines_network:
                self._confine_network()
            self._confine_files()
            self._shut_services()
            self._probe()
            undo.pop_all()
        self.command_steps.append(Step("enter the Seatbelt profile", [self._enter], Unavailable.of))

    def file_rules(self) -> list[FileRule]:
        return self._file_rules

    def shut_sockets(self) -> list[str]:
        return self._shut_sockets

    def may_listen_at(self, port: int) -> bool:
        return not self._request.confines_network or port in self._request.publish

    def hand_over(self) -> Handover:
        assert self._listener
        return Handover([("proxy", self._listener.fileno())], {"password": self._password})

    def after_launch(self) -> None:
        if self._listener:
            self._listener.close()

    def release(self) -> None:
        self.after_launch()
        self._backend.trust_seatbelt_mark(False)

    def _enter(self) -> None:
        self._seatbelt.enter(self.profile.text, self.profile.parameters)

    def _real(self, path: str) -> str:
        return places.as_the_kernel_spells(path, self._seatbelt.kernel_path)

    def _confine_network(self) -> None:
        request = self._request
        outbound = list(request.publish)
        if request.has_way_out:
            outbound.append(port := self._listen_for_proxy())
            # Programs do not take loopback through a proxy, unless no_proxy leaves the port out.
            inspected = _loopback_ports(request.inspected)
            direct = sorted(_loopback_ports(request.allow_host) - inspected)
            exempt = [*request.publish, *direct] if inspected else None
            address = f"{PROXY_USER}:{self._password}@{_LOOPBACK}"
            edit = partial(variables.point_at_proxy, address=address, port=port, exempt=exempt)
            outbound += direct
            self.enforcement["allow_host"] = "a proxy on loopback"
        else:
            edit = partial(variables.forget_proxy, callers=request.environ)
            self.network = hostrules.empty_account("none")
        self.command_steps.append(Step("set the proxy variables", edit=edit))
        self.enforcement["net"] = "Seatbelt"
        if request.publish:
            self.enforcement["publish"] = "the run's servers listen on the host's loopback"
        self.notices += hostrules.inherited_socket_notices(request.fds)
        self.profile.confine_network(outbound, request.publish)

    def _listen_for_proxy(self) -> int:
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=128)
        self.gateway_route = PROXY_ROUTE
        return int(self._listener.getsockname()[1])

    def _confine_files(self) -> None:
        request = self._request
        named = {
            option: tuple(map(self._rule_name, getattr(request, option)))
            for option in ("write", "read", "hide", "protect")
        }
        cwd = request.cwd and self._real(request.cwd)
        code = tuple(map(self._rule_name, request.installation))
        copies = tuple((self._real(top), self._real(copy)) for top, copy in request.copies)
        request = request._replace(copies=copies)
        request = request._replace(cwd=cwd, installation=code, **named)  # type: ignore[arg-type]
        rules = pathrules.resolve(request)
        installation.protect(rules, request)
        own_folders = [self._real(request.own_home)] if request.own_home else []
        if request.confines_writes or request.is_world:
            own_folders.append(self._give_temporary_folder(rules))
        if request.state_folder and request.confines_files:  # the run's own copy has its own rule
            rules.add(PathRule(self._rule_name(f"{request.state_folder}/{COPIES_FOLDER}"), HIDE))
        self.profile.confine_files(rules)
        for folder in request.listed:
            self.profile.allow_listing(folder)
        self._file_rules = pathrules.as_enforced(rules, request)
        if request.is_world:
            self._make_world(own_folders + [copy for _, copy in copies])
        self.notices += rules.notices + pathrules.other_names(rules)
        self.notices += installation.notices(rules, request)
        self.enforcement |= rules.enforcement
        if request.state_folder:  # after the user's rules, so that none of them opens it
            for name in ("open", "done"):
                records = self._rule_name(os.path.join(request.state_folder, name))
                self.profile.shut_away(rules, PathRule(records, HIDE))
                self._file_rules.append(FileRule(self._real(records), HIDE, records, "seal", True))
        self.enforcement |= {option: "Seatbelt" for option in named if request.has_rule(option)}

    def _make_world(self, own_folders: list[str]) -> None:
        """Seatbelt knows a socket only by its path, and the project may hold one of the host's."""
        terminals = []
        for fd in self._request.fds.values():
            with suppress(OSError):
                terminals.append(os.ttyname(fd))
        resolver = [] if self._request.confines_network else [RESOLVER_SOCKET]
        self.profile.make_world(terminals, own_folders + resolver)
        self._file_rules += (FileRule(path, WRITE, path, "seal") for path in _DEVICES)

    def _rule_name(self, path: str) -> str:
        """The name as given if it will do, since the links in it have to be pinned."""
        real = self._real(path)
        return path if real == pathrules.follow(path)[0] else real

    def _give_temporary_folder(self, rules: FileRules) -> str:
        """Make the run a folder, and point its variables there: nothing can be mounted on /tmp."""
        folder = os.path.join(self._real(self._request.scratch()), "tmp")
        os.makedirs(folder, 0o700, exist_ok=True)
        rules.add(PathRule(folder, WRITE))

        def is_writable(path: str) -> bool:
            return rules.access(path) == WRITE

        def redirect(environ: Environ) -> None:
            variables.redirect_temporary_files(environ, folder, is_writable)
            # Apple's git and make keep in this file where the real tools are. The user's own
            # stays read-only, since it decides what those commands execute outside the run.
            environ.setdefault(b"xcrun_db", os.fsencode(f"{folder}/xcrun_db"))

        self.command_steps.append(Step("redirect temporary files", edit=redirect))
        return folder

    def _shut_services(self) -> None:
        request = self._request
        shut = [self._real(path) for path in places.service_sockets(request.environ)]
        self._shut_sockets = shut
        self.profile.set_sockets("deny", shut + [RESOLVER_SOCKET] * request.confines_network)
        self.profile.set_sockets("allow", map(self._real, request.allow_socket))

    def _probe(self) -> None:
        request = self._request
        try:
            canary = os.path.join(self._real(request.scratch()), "canary")
        except OSError as error:
            raise Unavailable.of(error, "no temporary folder to try it in", "set TMPDIR") from None
        self.profile.deny_writing(canary)

        def is_marked(pid: int) -> bool:
            return carries_mark(request.run_id, pid, self._seatbelt.may_look_up)

        if probe.try_profile(self._enter, canary, request.confines_network, is_marked):
            request.claim({"seatbelt_mark": True})
            self._backend.trust_seatbelt_mark(True)
        else:
            self.notices.append("sandbox_check does not show the run's Seatbelt mark on this macOS")
