"""The HTTP proxy front end: CONNECT, and plain requests for an http:// URL.

Only a connection's first request is read. All that follows goes to the same host, unread, so no
disagreement about where a request ends can lead anywhere else.
"""

from __future__ import annotations

import binascii
import re
import socket
from typing import TYPE_CHECKING, NamedTuple

from sandbox.gateway.pump import Tunnel
from sandbox.gateway.traffic import HEAD_LIMIT, Denied, answer, harmless, see_out
from sandbox_platform.contract.gateway import PROXY_USER, WEB_PORTS
from sandbox_platform.posix import hostrules

if TYPE_CHECKING:
    from sandbox.gateway.core import Gateway

_PATIENCE = 60.0
_HEAD_END = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z-]{1,32}) ([!-~\x80-\xff]+) (HTTP/1\.[01])")
_URL = re.compile(rb"(?i)http://([^/?#]+)([^#]*)")
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_CREDENTIALS = re.compile(rb"(?im)^proxy-authorization:[ \t]*basic +(\S+)")
_NOT_PASSED_ON = (b"proxy-", b"connection:", b"keep-alive:", b"host:")


class Asked(NamedTuple):
    host: str
    port: int
    head: bytes | None  # what to send to the host; None for a tunnel


def parse(head: bytes) -> Asked:
    """What a request's line and headers ask for. Raises `ValueError`."""
    line, *headers = head.splitlines() or [b""]
    if not (request := _REQUEST_LINE.fullmatch(line)):
        raise ValueError("this is not an HTTP/1 request")
    method, target, version = request.groups()
    if method == b"CONNECT":
        return Asked(*_host_and_port(target, hostrules.DEFAULT_PORT), None)
    if not (url := _URL.match(target)):
        raise ValueError("this is a proxy: use CONNECT, or give a whole http:// URL")
    authority, path = url.groups()
    kept = [each for each in headers if each and not each.lower().startswith(_NOT_PASSED_ON)]
    upgrades = any(each.lower().startswith(b"upgrade:") for each in kept)
    lines = [
        b"%b /%b %b" % (method, path.removeprefix(b"/"), version),
        b"Host: " + authority,
        *kept,
        # Or the client would use this connection again, for another host.
        b"Connection: upgrade, close" if upgrades else b"Connection: close",
    ]
    return Asked(*_host_and_port(authority, 80), b"\r\n".join(lines) + b"\r\n\r\n")


def _host_and_port(authority: bytes, default_port: int) -> tuple[str, int]:
    text, port = hostrules.split(authority.decode("latin-1"))
    if not (host := hostrules.as_address(text) or hostrules.as_name(text)):
        raise ValueError(f"{harmless(text)} is not a host")
    return host, port or default_port


def _gives(head: bytes, password: str) -> bool:
    wanted = binascii.b2a_base64(f"{PROXY_USER}:{password}".encode(), newline=False)
    # As a member of a set it is found by a salted hash, so the time taken tells nothing of it.
    return wanted in set(_CREDENTIALS.findall(head))


def serve(gateway: Gateway, client: socket.socket, password: str | None = None) -> None:
    client.settimeout(_PATIENCE)
    try:
        head, rest = _read_head(client)
        host, port, first = parse(head)
    except ValueError as error:
        return _answer(client, "400 Bad Request", str(error))
    if password and not _gives(head, password):
        reason = "this proxy is one run's own; give the name and password in its $https_proxy"
        challenge = 'Proxy-Authenticate: Basic realm="sandbox"'  # git gives them only when asked
        return see_out(client, answer("407 Proxy Authentication Required", reason, challenge))
    if own := gateway.own_server(host, port):
        with own:
            if first is None:
                client.sendall(_ESTABLISHED)
            return Tunnel(client, own, gateway.has_left, (first or b"") + rest).run()
    try:
        outer = gateway.dial(host, port, holds_data=lambda: bool(first or rest))
    except Denied as denial:
        if refuser := gateway.refuser_for(host):
            if first is not None:
                return see_out(client, refuser.reply(host, port, denial, first))
            # Few programs show a proxy's own words.
            if port in WEB_PORTS and not (rest or gateway.rules.ports(host)):
                client.sendall(_ESTABLISHED)
                return refuser.refuse(host, port, denial, client)
            return see_out(client, refuser.reply(host, port, denial, b""))
        return _answer(client, "403 Forbidden", f"denied {hostrules.join(host, port)}: {denial}")
    except OSError as error:
        reason = f"could not reach {hostrules.join(host, port)}: {error.strerror or error}"
        return _answer(client, "502 Bad Gateway", reason)
    with outer:
        if first is None:
            client.sendall(_ESTABLISHED)
        return gateway.carry(host, port, client, outer, (first or b"") + rest)


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    data = bytearray()
    searched = 0
    while not (end := _HEAD_END.search(data, searched)):
        searched = max(0, len(data) - 2)
        if len(data) >= HEAD_LIMIT or not (more := client.recv(HEAD_LIMIT - len(data))):
            raise ValueError(f"the request's head does not end within {HEAD_LIMIT} bytes")
        data += more
    return bytes(data[: end.end()]), bytes(data[end.end() :])


def _answer(client: socket.socket, status: str, reason: str) -> None:
    see_out(client, answer(status, reason))
