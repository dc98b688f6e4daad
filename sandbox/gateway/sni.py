"""The server name in a TLS ClientHello (RFC 8446, 4.1.2; RFC 6066, 3).

Whatever two servers might read differently, such as a second name, is malformed here.
"""

from __future__ import annotations

from sandbox.gateway.traffic import Denied, harmless
from sandbox_platform.posix import hostrules

HELLO_LIMIT = 1 << 16

_HANDSHAKE = 22
_RECORD_TYPES = range(20, 25)
_CLIENT_HELLO = 1
_SERVER_NAME = b"\0\0"


class Malformed(Exception):
    pass


class NameCheck:
    """Holds a client's first bytes back until they are known not to ask for another host."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._held = bytearray()
        self._parsed = 0  # how much of it is whole records
        self._message = bytearray()

    def feed(self, data: bytes) -> bytes | None:
        """All that was held, once it may pass; None while more is needed. Raises `Denied`."""
        self._held += data
        if self._held[0] in _RECORD_TYPES and len(self._held) < 2:
            return None
        if self._is_tls():
            try:
                if (body := self._hello()) is None:
                    return None
                self._check(server_name(body))
            except Malformed:
                raise Denied("tls_name", "its TLS handshake could not be read") from None
        return bytes(self._held)

    def _is_tls(self) -> bool:
        first = self._held[0]
        if self._port == hostrules.DEFAULT_PORT:
            # Servers forgive odd versions, and SSL 2's framing. Elsewhere those could be the
            # length field of some other protocol.
            return first in _RECORD_TYPES or first >= 0x80
        return first in _RECORD_TYPES and self._held[1] == 3

    def _hello(self) -> bytes | None:
        """The body of the first handshake message, which may span records."""
        held, message = self._held, self._message
        while len(message) < (end := 4 + int.from_bytes(message[1:4])):
            header = held[self._parsed : self._parsed + 5]
            stop = self._parsed + 5 + int.from_bytes(header[3:])
            if header[:1] not in (b"", bytes([_HANDSHAKE])) or max(stop, end) > HELLO_LIMIT:
                raise Malformed
            if len(held) < stop:
                return None
            message += held[self._parsed + 5 : stop]
            self._parsed = stop
        if message[0] != _CLIENT_HELLO or len(message) > end:
            raise Malformed
        return bytes(message[4:])

    def _check(self, name: str | None) -> None:
        if name is None:
            raise Denied("tls_name", "its TLS handshake names no host")
        if hostrules.as_name(name) != self._host:
            raise Denied("tls_name", f"its TLS handshake names {harmless(name)}")


def is_handshake(start: bytes) -> bool:
    return start[:2] == bytes([_HANDSHAKE, 3])


def server_name(body: bytes) -> str | None:
    """The name in a ClientHello's body, if it has one. Raises `Malformed`."""
    rest = body[2 + 32 :]  # after the version and the random bytes
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        _, rest = _take(rest, width)
    extensions = _whole(rest, 2) if rest else b""
    names = []
    while extensions:
        kind = extensions[:2]
        content, extensions = _take(extensions[2:], 2)
        if kind == _SERVER_NAME:
            names.append(_whole(content, 2))
    if not names:
        return None
    if len(names) > 1 or names[0][:1] != b"\0":
        raise Malformed
    return _whole(names[0][1:], 2).decode("latin-1")


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A vector whose length comes first, in `width` bytes, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise Malformed
    return data[width:end], data[end:]


def _whole(data: bytes, width: int) -> bytes:
    content, rest = _take(data, width)
    if rest:
        raise Malformed
    return content
