"""Making the outer connection. The address that was checked is the one that is connected to."""

from __future__ import annotations

import errno
import os
import select
import socket
import time
from collections.abc import Sequence

from sandbox.gateway.rules import usable
from sandbox.gateway.upstream import Proxy, Upstream
from sandbox_platform.contract.gateway import CONNECT_LIMIT
from sandbox_platform.posix import hostrules
from sandbox_platform.posix.hostrules import family_of

_HEAD_START = 0.25  # that one address gets before the next is tried as well (RFC 8305)
_ADDRESS_LIMIT = 8
_CACHE_LIFE = 10.0
_CACHE_SIZE = 1024


class Dialler:
    def __init__(self, rules: hostrules.Rules, upstream: Upstream) -> None:
        self._rules = rules
        self._upstream = upstream
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._left_to_proxy: set[str] = set()

    def dial(self, host: str, port: int) -> socket.socket:
        """Connect to a host that the rules allow. Raises `Denied` or `OSError`."""
        if proxy := self._upstream.proxy_for(host, port):
            return self._dial_through(proxy, host, port)
        return connect(usable(self._rules, self._resolve(host), port), port)

    def _dial_through(self, proxy: Proxy, host: str, port: int) -> socket.socket:
        try:
            if host not in self._left_to_proxy:
                for address in self._resolve(host):  # the proxy might pick any of them
                    usable(self._rules, [address], port)
        except socket.gaierror:
            # Behind a proxy there is often no DNS, and each try may take many seconds.
            if len(self._left_to_proxy) < _CACHE_SIZE:
                self._left_to_proxy.add(host)
        try:
            connection = connect(self._resolve(proxy.host), proxy.port)
        except OSError as error:
            raise OSError(f"the upstream proxy: {error.strerror}") from None
        try:
            connection.settimeout(CONNECT_LIMIT)
            proxy.tunnel(connection, host, port)
        except OSError:
            connection.close()
            raise
        return connection

    def _resolve(self, host: str) -> list[str]:
        if hostrules.as_address(host):
            return [host]
        if host == hostrules.LOCALHOST:
            return list(hostrules.LOOPBACK_ADDRESSES)
        expiry, found = self._cache.get(host, (0.0, []))
        if expiry < time.monotonic():
            # As bytes, since text would have the idna codec imported.
            answers = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
            spelled = (hostrules.as_address(str(each[4][0]).partition("%")[0]) for each in answers)
            found = list(dict.fromkeys(filter(None, spelled)))
            if len(self._cache) >= _CACHE_SIZE:
                self._cache.clear()
            self._cache[host] = (time.monotonic() + _CACHE_LIFE, found)
        return found


def connect(candidates: Sequence[str], port: int) -> socket.socket:
    """A connection to the first of these addresses to answer. Raises `OSError`."""
    waiting = _alternate_families(candidates)[:_ADDRESS_LIMIT]
    trying: dict[int, socket.socket] = {}
    poller = select.poll()
    give_up = time.monotonic() + CONNECT_LIMIT
    codes = []
    try:
        while (waiting or trying) and (left := give_up - time.monotonic()) > 0:
            if waiting:
                try:
                    attempt = _begin(waiting.pop(0), port)
                except OSError as error:
                    codes.append(error.errno or errno.EIO)
                    continue
                trying[attempt.fileno()] = attempt
                poller.register(attempt, select.POLLOUT)
            for fd, _ in poller.poll(1000 * (_HEAD_START if waiting else left)):
                if not (code := trying[fd].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return trying.pop(fd)
                codes.append(code)
                poller.unregister(fd)
                trying.pop(fd).close()
    finally:
        for attempt in trying.values():
            attempt.close()
    code = errno.ETIMEDOUT if trying else errno.ECONNREFUSED
    code = code if trying or code in codes else codes[0]
    raise OSError(code, os.strerror(code))


def _alternate_families(candidates: Sequence[str]) -> list[str]:
    def rank(index: int) -> int:
        return sum(family_of(each) == family_of(candidates[index]) for each in candidates[:index])

    return [candidates[index] for index in sorted(range(len(candidates)), key=rank)]


def _begin(address: str, port: int) -> socket.socket:
    attempt = socket.socket(family_of(address))
    attempt.setblocking(False)
    attempt.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if (code := attempt.connect_ex((address.encode(), port))) not in (0, errno.EINPROGRESS):
        attempt.close()
        raise OSError(code, os.strerror(code))
    return attempt
