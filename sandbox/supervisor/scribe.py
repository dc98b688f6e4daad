"""Keeping a live run's record up to date. A side does the writing, since a disk can hang."""

from __future__ import annotations

from sandbox.supervisor.ledger import Ledger
from sandbox.supervisor.sides import Sides
from sandbox_platform import host
from sandbox_platform.posix.channel import Channel
from sandbox_platform.posix.loop import Loop

_PAUSE = 0.1  # between two writes


class Scribe:
    def __init__(self, loop: Loop, sides: Sides, ledger: Ledger) -> None:
        self._loop = loop
        self._sides = sides
        self._ledger = ledger
        self._pid: int | None = None
        self._next_at: float | None = 0.0  # None once it has been stopped

    @property
    def is_writing(self) -> bool:
        return self._pid in self._sides.pids

    def note_change(self) -> None:
        self._loop.at(self._next_at, self._write)

    def stop(self) -> None:
        self._next_at = None
        self.note_change()

    def _write(self) -> None:
        if (state := self._ledger.state) is None:
            return
        self._next_at = host.now() + _PAUSE
        if self.is_writing:
            self.note_change()
            return

        def serve(keeper: Channel) -> None:
            try:
                state.update_live(self._ledger.site, self._ledger.report)
            except OSError:
                pass  # the last write tells of a full disk

        try:
            ours, theirs = Channel.pair()
            ours.close()
            self._pid = self._sides.spawn("scribe", serve, theirs, [state.open])
        except OSError:
            self.note_change()
