"""The proxy that the caller's environment names. Its URL may hold a password: never show it."""

from __future__ import annotations

import binascii
import re
import socket
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from sandbox.gateway.rules import internal_kind
from sandbox_platform.contract import Refused
from sandbox_platform.posix import hostrules

_REPLY_LIMIT = 1 << 14


class Proxy(NamedTuple):
    host: str
    port: int
    authorization: bytes  # a whole header line, or nothing

    def tunnel(self, connection: socket.socket, host: str, port: int) -> None:
        """Have the proxy join `connection` to that host. Raises `OSError`."""
        target = hostrules.join(host, port).encode()
        connection.sendall(
            b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self.authorization)
        )
        reply = bytearray()
        while not reply.endswith((b"\n\r\n", b"\n\n")):
            # Byte by byte: what follows the reply belongs to the server, which may speak first.
            if len(reply) > _REPLY_LIMIT or not (byte := connection.recv(1)):
                raise OSError("the upstream proxy gave no answer")
            reply += byte
        status = re.match(rb"HTTP/1\.\d (\d{3})", reply)
        if not status or not status[1].startswith(b"2"):
            raise OSError(f"the upstream proxy answered {int(status[1]) if status else 'oddly'}")


class Upstream:
    def __init__(self, environ: Mapping[str, str]) -> None:
        """Raises `Refused` if the proxy is of a kind that we cannot use."""
        self._plain = _proxy_from(environ, "http_proxy", "all_proxy")
        self._secure = _proxy_from(environ, "https_proxy", "all_proxy")
        exempt = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
        self._exempt = exempt.lower().replace(",", " ").split()

    def proxy_for(self, host: str, port: int) -> Proxy | None:
        proxy = self._plain if port == 80 else self._secure
        if proxy is None or host == hostrules.LOCALHOST:
            return None
        if hostrules.as_address(host) and internal_kind(host) == "loopback":
            return None
        return None if any(_covers(entry, host, port) for entry in self._exempt) else proxy


def _proxy_from(environ: Mapping[str, str], *names: str) -> Proxy | None:
    for name in (spelling for each in names for spelling in (each, each.upper())):
        if value := environ.get(name, "").strip():
            try:
                return _parse(value)
            except ValueError:
                raise Refused(
                    f"--allow-host cannot use the proxy in ${name}: "
                    "give it as http://[USER:PASSWORD@]HOST[:PORT], or unset it"
                ) from None
    return None


def _parse(value: str) -> Proxy:
    url = urlsplit(value if "://" in value else f"http://{value}")
    host = hostrules.as_address(url.hostname or "") or hostrules.as_name(url.hostname or "")
    if url.scheme != "http" or not host:
        raise ValueError
    header = b""
    if url.username is not None:
        secret = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        header = b"Proxy-Authorization: Basic %b\r\n" % binascii.b2a_base64(secret, newline=False)
    return Proxy(host, url.port or 80, header)


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of no_proxy does: *, a domain, an address or a range, perhaps a port."""
    try:
        pattern, only_port = hostrules.split(entry)
        if only_port not in (None, port):
            return False
        if pattern != "*" and hostrules.as_address(host):
            return ip_address(host) in ip_network(pattern, strict=False)
    except ValueError:
        return False
    return pattern == "*" or f".{host}".endswith("." + pattern.lstrip("*.").removesuffix("."))
