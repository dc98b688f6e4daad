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

from sandbox_platform.contract import Handover, Layer, Peer, Request, Service, Unavailable
from sandbox_platform.linux.net import filters, resolver, sockdiag
from sandbox_platform.linux.net.notify import credentials, reader
from sandbox_platform.linux.net.notify.connector import PROXY, Connector
from sandbox_platform.linux.socketrules import SocketRules
from sandbox_platform.linux.sys import procfs, seccomp
from sandbox_platform.posix import forking, hostrules, variables
from sandbox_platform.posix.channel import packet_pair, send_with_fds

assert sys.platform == "linux"

_CAP_SYS_PTRACE = 1 << 19
_WAY_OUT = "allow namespaces (see `sandbox doctor`), or use `sudo sandbox run --user NAME`"


class BrokerLayer(Layer):
    """Has seccomp hand the run's connections to us. Raises `Unavailable`.

    It confines the network if the request asks for that, and shuts Unix sockets by `socket_rules`.
    """

    def __init__(self, request: Request, socket_rules: SocketRules) -> None:
        super().__init__()
        _check_access(request)
        _check_listener_is_free()
        self._request = request
        self._socket_rules = socket_rules
        if request.confines_network:
            self._confine(request)
        self._gateway_end, self._init_end = packet_pair()

    def _confine(self, request: Request) -> None:
        self.gateway_route = "seccomp"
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
        self._init = init

    def init_fds(self) -> Sequence[int]:
        return [self._init_end.fileno()]

    def beside_command(self) -> None:
        threading.Thread(target=reader.serve, args=(self._init_end,), daemon=True).start()

    def in_command(self, environ: dict[bytes, bytes]) -> None:
        confines = self._request.confines_network
        if self._request.allow_host:
            # The GNU C library then sends its queries over TCP, and asks for each name only once.
            environ[b"RES_OPTIONS"] = b"use-vc"
            environ[b"LOCALDOMAIN"] = b"."
            variables.point_at_proxy(environ, *PROXY)
        elif confines:
            variables.forget_proxy(environ, self._request.environ)
        listener = _install(filters.for_confining() if confines else filters.for_shutting())
        try:
            for end in (self._gateway_end, self._init_end):  # each arrives at the other
                send_with_fds(end, b"listener", [listener])
        finally:
            os.close(listener)

    def before_launch(self) -> list[Service]:
        if self.gateway_route:
            return []
        return [Service("gateway", self._shut_sockets, [self._gateway_end.fileno()])]

    def hand_over(self) -> Handover:
        settings = {"init": self._init, "socket_rules": self._socket_rules}
        return Handover([("init", self._gateway_end.fileno())], settings)

    def _shut_sockets(self, keeper: Peer) -> None:
        """Make the calls of a run whose network is not confined. That takes only a helper."""
        ownership = sockdiag.Ownership(self._init)
        Connector(self._gateway_end, ownership, self._socket_rules, None).run(keeper)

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
    """Raise `Unavailable` unless a filter with a listener can be installed.

    A process can have one supervisor. Found out now, the seal can still do without us.
    """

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
    """Try pidfd_getfd on this process. Returns the errno, if it fails."""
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
