"""The run's output, on its way from the PTY to the real terminal."""

from __future__ import annotations

import os
import termios
from collections.abc import Callable, Sequence

from sandbox.features.streams.terminal import covering
from sandbox.features.streams.terminal.real import Modes, RealTerminal
from sandbox.features.streams.terminal.screen import Screen
from sandbox_platform import host
from sandbox_platform.posix.loop import Action, Loop

_CHUNK = 1 << 16
_MOST_LEFT_BEHIND = 1 << 18  # a process that has leaked could write for ever
_MOST_WITHHELD = 1 << 22  # while the screen is covered; the run then waits
_ECHO_PATIENCE = 1.0
_RETURN_PATIENCE = 0.05


class Echoes:
    """Keeps typed text from being shown twice.

    A line that the real terminal has echoed is echoed again by the PTY. Turning that off for a
    moment would race with the program's own change of modes, so the copy is cut out instead.
    """

    def __init__(self) -> None:
        self._expected: list[bytes] = []
        self._until = 0.0

    def expect(self, typed: bytes, modes: Modes) -> None:
        echo = bytearray()
        for byte in typed:
            if (byte < 32 or byte == 127) and byte not in b"\t\n" and modes.local & termios.ECHOCTL:
                echo += bytes([ord("^"), byte ^ 64])
            else:
                echo += b"\r\n" if byte == ord("\n") and modes.adds_returns else bytes([byte])
        self._expected.append(bytes(echo))
        self._until = host.now() + _ECHO_PATIENCE

    def cut_from(self, data: bytes) -> bytes:
        if self._expected and host.now() > self._until:
            self._expected.clear()
        kept = b""
        while self._expected and data:
            echo = self._expected.pop(0)
            before, found, data = data.partition(echo)
            if not found:  # the rest may come with the next piece
                sizes = range(min(len(echo), len(before)), 0, -1)
                size = next((n for n in sizes if before.endswith(echo[:n])), 0)
                self._expected.insert(0, echo[size:])
                before = before[: len(before) - size]
            kept += before
        return kept + data


class Display:
    """Copies the run's output to the real terminal.

    `prepare` is called before each piece is shown, and returns the PTY's modes. `guard` wraps
    whatever the loop is to call.
    """

    def __init__(
        self,
        loop: Loop,
        real: RealTerminal,
        source: int,
        prepare: Callable[[], Modes],
        guard: Callable[[Action], Action],
        may_be_covered: bool = False,
        sift: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self._loop = loop
        self._real = real
        self._source = source
        self._prepare = prepare
        self._sift = sift
        self._pending = bytearray()
        self._held = b""  # a CR that may be the first half of a line's end
        self._is_open = True
        self.echoes = Echoes()
        self.screen = Screen(keeps_drawing=may_be_covered)
        self._withheld: bytearray | None = None  # the output since the screen was covered
        self._on_source, self._on_room = guard(self._read), guard(self._write)
        self._on_pause = guard(self.catch_up)
        os.set_blocking(source, False)

    def start(self) -> None:
        self._watch()

    @property
    def is_behind(self) -> bool:
        return bool(self._pending)

    def catch_up(self) -> None:
        """Take all that the run has written so far."""
        while self._is_open and len(self._pending) < _MOST_LEFT_BEHIND and self._take():
            pass
        self._pending += self._held
        self._held = b""
        self._write()

    def cover(self, lines: Sequence[str], rows: int) -> None:
        """Show these in place of the run's screen, or of the lines before. Its output waits."""
        if self._withheld is None:
            self._withheld = bytearray()
            self._pending += self._held + covering.cover(self.screen)
            self._held = b""
        self._pending += covering.draw(lines, rows)
        self._write()

    def uncover(self) -> None:
        if (withheld := self._withheld) is not None:
            self._withheld = None
            self._pending += covering.uncover(self.screen)
            self._show(bytes(withheld), self._prepare())
            self._write()

    def finish(self, undo: bool) -> None:
        self.catch_up()
        self._is_open = False
        if undo:
            self._pending += self.screen.undo()
        self._write()

    def close(self) -> None:
        self._is_open = False
        self._pending.clear()
        self._watch()
        os.close(self._source)

    def _read(self) -> None:
        self._take()
        self._write()

    def _take(self) -> bool:
        try:
            data = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._is_open = False
            return False
        modes = self._prepare()
        data = self.echoes.cut_from(data)
        if self._sift:  # last, since any later cut could join two pieces into a sequence
            data = self._sift(data)
        if self._withheld is None:
            self._show(data, modes)
        else:
            self._withheld += data
        return True

    def _show(self, data: bytes, modes: Modes) -> None:
        self.screen.see(data)
        data, self._held = self._held + data, b""
        if modes.adds_returns and self._real.modes().adds_returns:
            data = data.replace(b"\r\n", b"\n")  # or both terminals would add one
            if data.endswith(b"\r"):
                data, self._held = data[:-1], b"\r"
        self._pending += data

    def _write(self) -> None:
        try:
            while self._pending:
                del self._pending[: self._real.write(self._pending)]
        except BlockingIOError:
            pass
        self._watch()

    def _watch(self) -> None:
        reading = (
            self._is_open and not self._pending and len(self._withheld or b"") < _MOST_WITHHELD
        )
        self._loop.on_readable(self._source, self._on_source if reading else None)
        pause_ends = host.now() + _RETURN_PATIENCE if reading and self._held else None
        self._loop.at(pause_ends, self._on_pause)
        self._loop.on_writable(self._real.fd, self._on_room if self._pending else None)
