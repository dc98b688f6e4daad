"""The DNS of a run that may reach no host: no name exists, and each one asked for is counted.

That needs no more of a query than its question. So it does without dnslib, which a gateway that
stays a fork of its keeper would have to load for every run.
"""

from __future__ import annotations

import socket
from collections.abc import Callable

from sandbox.gateway.traffic import Traffic, not_allowed
from sandbox_platform.contract.gateway import QUERY_LIMIT
from sandbox_platform.contract.messages import Network
from sandbox_platform.posix import hostrules

_PATIENCE = 10.0
_HEADER_SIZE, _LABEL_LIMIT = 12, 63
_ONE_QUESTION, _AN_ADDRESS = b"\0\1", b"\0\1\0\1"
_NOT_A_PLAIN_QUERY, _AUTHORITATIVE_REPLY, _WANTS_RECURSION, _NO_SUCH_NAME = 0xF8, 0x84, 1, 0x83


class NoNames:
    """A `NameServer` that knows no name. It is also the `Tally` of a run without a gateway."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def host_at(self, address: str) -> str:
        return address

    def answer(self, packet: bytes) -> bytes | None:
        """The reply to a query; None for what is not one."""
        packet, labels, at = packet[:QUERY_LIMIT], [], _HEADER_SIZE
        if packet[4:6] != _ONE_QUESTION or packet[2] & _NOT_A_PLAIN_QUERY:
            return None
        while at < len(packet) and 0 < packet[at] <= _LABEL_LIMIT:
            labels.append(packet[at + 1 : at + 1 + packet[at]].replace(b".", b"?"))
            at += 1 + packet[at]
        if len(packet) < at + 5 or packet[at]:
            return None
        text = b".".join(labels).decode("latin-1")
        name = hostrules.as_name(text) or text
        is_local = name.rpartition(".")[2] == hostrules.LOCALHOST
        if packet[at + 1 : at + 5] == _AN_ADDRESS and not is_local:
            self._traffic.denied(name, None, not_allowed(name, None))
        flags = bytes([_AUTHORITATIVE_REPLY | packet[2] & _WANTS_RECURSION, _NO_SUCH_NAME])
        return packet[:2] + flags + _ONE_QUESTION + bytes(6) + packet[_HEADER_SIZE : at + 5]

    def count_denial(self, host: str, port: int) -> None:
        self._traffic.denied(host, port, not_allowed(host, port))

    def account(self) -> Network:
        return self._traffic.account()

    def serve_stream(self, client: socket.socket) -> None:
        answer_stream(client, self.answer)


def answer_stream(client: socket.socket, answer: Callable[[bytes], bytes | None]) -> None:
    """DNS over TCP, where each message follows its length."""
    client.settimeout(_PATIENCE)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with client.makefile("rb") as stream:
        while 0 < (length := int.from_bytes(stream.read(2))) <= QUERY_LIMIT:
            if not (reply := answer(stream.read(length))):
                return
            client.sendall(len(reply).to_bytes(2) + reply)
