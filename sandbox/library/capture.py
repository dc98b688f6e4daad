"""Keeping a stream of any length in bounded memory: its head and its tail."""

from __future__ import annotations

LONGEST_LINE = 1 << 20  # a longer one is handed out in pieces


def _marker(size: int) -> bytes:
    return b"\n[sandbox: %d bytes left out]\n" % size


class Capture:
    """Not thread-safe by itself: `Run` guards it."""

    def __init__(self, limit: int) -> None:
        self._head_room = limit // 2
        self._tail_room = limit - self._head_room
        self._head = bytearray()
        self._tail = bytearray()
        self.cut = 0  # bytes between the two

    def add(self, data: bytes) -> None:
        room = self._head_room - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_room) > 0:
            del self._tail[:excess]
            self.cut += excess

    def value(self) -> bytes:
        return b"".join((self._head, _marker(self.cut) if self.cut else b"", self._tail))

    def read(self, position: int, most: int) -> tuple[bytes, int]:
        """What follows that position in the stream, and the position after it."""
        tail_start = len(self._head) + self.cut
        if position < len(self._head):
            data = self._head[position : position + most]
        elif position < tail_start:
            return _marker(tail_start - position), tail_start
        else:
            data = self._tail[position - tail_start : position - tail_start + most]
        return bytes(data), position + len(data)


class LineReader:
    """One reader's place in a capture."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._position = 0
        self._partial = b""

    def take(self, at_end: bool) -> list[bytes]:
        """Some whole lines; none if there are none yet. `at_end`, also a last unfinished one."""
        while True:
            data, self._position = self._capture.read(self._position, 1 << 16)
            *whole, self._partial = (self._partial + data).split(b"\n")
            lines = [line + b"\n" for line in whole]
            if len(self._partial) >= LONGEST_LINE or (at_end and not data and self._partial):
                lines.append(self._partial)
                self._partial = b""
            if lines or not data:
                return lines
