"""The seccomp route: the run shares the host's network, but makes no connection itself.

command   installs the filter, and sends its listener to both of the others
init      in a thread, receives each call and reads its arguments
gateway   judges the call, makes it, and answers
"""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from sandbox_platform.contract import Layer, Peer, Request, Service, Unavailable
from sandbox_platform.linux.net import filters, parcels, resolver, sockdiag
from sandbox_platform.linux.net.notify import credentials, reader
from sandbox_platform.linux.net.notify.connector import Connector
from sandbox_platform.linux.socketrules import SocketRules
from sandbox_platform.linux.sys import procfs, seccomp
from sandbox_platform.posix import forking, hostrules, variables

if TYPE_CHECKING:
    from sandbox_platform.linux.net.notify.router import Router

assert sys.platform == "linux"

_CAP_SYS_PTRACE = 1 << 19
_WAY_OUT = "allow namespaces (see `sandbox doctor`), or use `sudo sandbox run --user NAME`"


class BrokerLayer(Layer):
    def __init__(self, request: Request, socket_rules: SocketRules) -> None:
        super().__init__()
        _check_access(request)
        _check_listener_is_free()
        self._request = request
        self._socket_rules = socket_rules
        self._router: Router | None = None
        if request.confines_network:
            self._confine(request)
        self._gateway_end, self._init_end = parcels.pair()

    def _confine(self, request: Request) -> None:
        from sandbox_platform.linux.net.notify import router

        self._router = router.Router(request)
        daemons = resolver.daemon_folders(request.allow_socket)
        self._socket_rules = self._socket_rules._replace(shut_folders=daemons)
        self.network = hostrules.empty_account("seccomp")
        self.notices += hostrules.inherited_socket_notices(request.fds)
        self.enforcement["net"] = "seccomp: the gateway makes each connection; no UDP"
        if request.allow_host:
            self.enforcement["allow_host"] = "stand-in addresses and a proxy, at the gateway"
        if request.publish:
            self.enforcement["publish"] = "the run's servers listen on the host's loopback"
        try:
            sockdiag.at_port("127.0.0.1", 1)
        except OSError:
            self.notices.append("the run cannot reach loopback, since this kernel lacks sock_diag")

    def adopt(self, init: int) -> None:
        self._ownership = sockdiag.Ownership(init)

    def init_fds(self) -> Sequence[int]:
        return [self._init_end.fileno()]

    def beside_command(self) -> None:
        threading.Thread(target=reader.serve, args=(self._init_end,), daemon=True).start()

    def in_command(self, environ: dict[bytes, bytes]) -> None:
        if self._router and self._request.allow_host:
            self._router.prepare(environ)
        elif self._router:
            variables.forget_proxy(environ, self._request.environ)
        listener = _install(filters.for_confining() if self._router else filters.for_shutting())
        try:
            for end in (self._gateway_end, self._init_end):  # each arrives at the other
                parcels.send(end, b"listener", [listener])
        finally:
            os.close(listener)

    def before_launch(self) -> list[Service]:
        fds = [self._gateway_end.fileno()]
        return [Service("gateway", self._serve, fds, drains=self._router is not None)]

    def _serve(self, keeper: Peer) -> None:
        route = partial(self._router.route, self._ownership) if self._router else None
        connector = Connector(self._gateway_end, self._ownership, self._socket_rules, route)
        if self._router:
            self._router.serve(keeper, connector.run)
        else:
            connector.run(keeper)

    def after_launch(self) -> None:
        self.release()

    def release(self) -> None:
        self._gateway_end.close()
        self._init_end.close()


def _check_access(request: Request) -> None:
    """Raises `Unavailable` unless init will be able to look into the run's processes."""
    may_trace = (
        credentials.Identity.read(credentials.status_of("self")).capabilities & _CAP_SYS_PTRACE
    )
    try:
        scope = int(procfs.read("/proc/sys/kernel/yama/ptrace_scope"))
    except (OSError, ValueError):
        scope = 0
    if scope > (2 if may_trace else 1):
        reason = f"kernel.yama.ptrace_scope is {scope}, which hides where a process connects to"
        raise Unavailable(reason, _WAY_OUT)
    if request.confines_network:
        return
    # Swapping each socket for a new one would break UDP, and whatever binds first.
    code = errno.EPERM if request.user and not may_trace else _try_taking_a_descriptor()
    if code:
        raise Unavailable("pidfd_getfd is refused", "give the container CAP_SYS_PTRACE", code)


def _check_listener_is_free() -> None:
    """A process can have one supervisor. Found out now, the seal can still do without us."""

    def try_it() -> int:
        try:
            _install([])
        except Unavailable:
            return 1
        return 0

    is_filtered = credentials.status_of("self").get(b"Seccomp") != [b"0"]
    if is_filtered and os.waitpid(forking.spawn(try_it), 0)[1]:
        raise Unavailable(
            "seccomp notifications are refused, or taken by an outer sandbox", _WAY_OUT
        )


def _try_taking_a_descriptor() -> int | None:
    """Returns the errno, if it fails."""
    probe = os.open("/", os.O_PATH)
    try:
        os.close(reader.take_descriptor(os.getpid(), os.getpid(), probe))
    except OSError as error:
        return error.errno
    finally:
        os.close(probe)
    return None


def _install(rules: Sequence[seccomp.Rule]) -> int:
    install = partial(seccomp.install, rules, listen=True, with_32_bit=True)
    try:
        try:
            return install(flags=seccomp.WAIT_KILLABLE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return install()
    except OSError as error:
        raise Unavailable.of(error, "seccomp notifications are refused", _WAY_OUT) from None
