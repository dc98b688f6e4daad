"""Messages between our processes: one JSON object a line, over a Unix socket."""

from __future__ import annotations

import json
import select
import socket
from typing import Any

Message = dict[str, Any]

MESSAGE_LIMIT = 64 << 20
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_decode = json.JSONDecoder().raw_decode


class Channel:
    """One end of a conversation. Only `flush` and `wait` ever block."""

    def __init__(self, fd: int, limit: int = MESSAGE_LIMIT) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
        self._socket.setblocking(False)
        self._limit = limit
        self._incoming = bytearray()
        self.backlog = bytearray()  # sent by us, and not yet taken by the kernel
        self.fd = fd
        self.ended = False  # the other side has gone, or broke the protocol

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair()
        return cls(one.detach()), cls(other.detach())

    def send(self, event: str, **fields: Any) -> None:
        """Queue a message. One to a peer that has gone is dropped: reading tells of that."""
        self.backlog += json.dumps({"event": event, **fields}).encode() + b"\n"
        self.push()

    def push(self) -> None:
        try:
            while self.backlog:
                del self.backlog[: self._socket.send(self.backlog, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            self.backlog.clear()

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the backlog is sent, or the peer has taken nothing for `timeout`."""
        while self.backlog and self._ready(select.POLLOUT, timeout):
            self.push()

    def receive(self) -> Message | None:
        """The next message, if a whole one has arrived."""
        searched = 0
        while (end := self._incoming.find(b"\n", searched)) < 0:
            searched = len(self._incoming)
            if not self._read():
                return None
        line = self._incoming[:end]
        del self._incoming[: end + 1]
        try:
            message = _decode(line.decode())[0]
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict) and isinstance(message.get("event"), str):
            return message
        self._incoming.clear()
        self.ended = True
        return None

    def wait(self, timeout: float | None = None) -> Message | None:
        """The next message; None once the other side has gone or been silent for `timeout`."""
        self.flush(timeout)
        while (message := self.receive()) is None:
            if self.ended or not self._ready(select.POLLIN, timeout):
                return None
        return message

    def close(self) -> None:
        self.ended = True
        self._socket.close()

    def _read(self) -> bool:
        if self.ended:
            return False
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._incoming += data
        self.ended = not data or len(self._incoming) > self._limit
        return not self.ended

    def _ready(self, events: int, timeout: float | None) -> bool:
        poller = select.poll()
        poller.register(self.fd, events)
        return bool(poller.poll(None if timeout is None else timeout * 1000))
